"""wrong-check and dead-check."""

import pytest

from torch_api_check import check


def test_versions_compared_as_text_or_floats(expect):
    expect("""
        from importlib.metadata import version
        torch.__version__.split("+")[0] >= "2.5"  # wrong-check 2.10 to 2.16
        str(torch.__version__) < "2.5"  # wrong-check 2.10 to 2.16
        version("torch") >= "2.5"  # wrong-check 2.10 to 2.16
        float(torch.__version__[:3]) >= 2.5  # wrong-check 2.10 to 2.16
        torch.__version__.split(".")[:2] >= ["2", "5"]  # wrong-check 2.10 to 2.16
        int(torch.__version__[2]) >= 5  # wrong-check 2.10 to 2.16
        torch.__version__.startswith("2.1")  # wrong-check 2.10 to 2.16
    """)


def test_checks_that_are_right(expect):
    expect("""
        from packaging.version import parse
        torch.__version__ >= "2.5"
        parse(torch.__version__.split("+")[0]) >= parse("2.5")
        torch.__version__.split("+")[0] == "2.5.1"
        torch.__version__.split(".")[0] >= "2"  # dead-check
        torch.__version__.startswith("2.")
        "cu12" in torch.__version__
    """)


def test_a_check_is_wrong_only_within_the_range(expect):
    expect('str(torch.__version__) >= "2.5"', torch="<2.10")


def test_major_and_minor_compared_apart(expect):
    expect("""
        major, minor = map(int, torch.__version__.split(".")[:2])
        major >= 1 and minor >= 12  # wrong-check 2.4 to 2.11, dead-check
    """)


def test_a_wrong_helper_is_reported_where_it_is_called(expect):
    expect("""
        def torch_at_least(wanted):
            return torch.__version__.split("+")[0] >= wanted
        torch_at_least("2.5")  # wrong-check 2.10 to 2.16
    """)


def test_dead_checks(expect):
    expect("""
        torch.__version__ >= "2.0"  # dead-check 2.4 to 2.16
        torch.__version__ < "1.8"  # dead-check
        if hasattr(torch, "compile"): ...  # dead-check
        torch.__version__ >= "2.4.1"  # no dead-check
        torch.__version__ >= "2.5"  # no dead-check
        torch.__version__ >= "2.40"  # no dead-check
        torch.__version__ < "3"  # no dead-check
        if hasattr(torch, "npu"): ...  # no dead-check
        if hasattr(torch.distributed, "barrier"): ...  # no dead-check
        if torch.cuda.is_available(): ...  # no dead-check
    """)


def test_a_check_for_a_release_above_the_range_is_not_dead(expect):
    expect('torch.__version__ >= "2.8"  # no dead-check', torch=">=2.4,<2.6")


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("if {} >= '2.0': a\nelse: b", "The `else` branch never runs, and can go."),
        ("if {} >= '2.0': a", "The `if` can go: its body always runs."),
        ("if {} < '2.0' and flag: a", "The `if` branch never runs, and can go."),
        ("if {} >= '2.0' and flag: a", "Replace it with True, and simplify."),
        ("assert {} >= '2.0'", "The assertion can go."),
    ],
)
def test_a_dead_check_says_what_can_go(project, source, advice):
    project({"a.py": "import torch\n" + source.format("torch.__version__")})
    assert [finding.advice for finding in check().findings] == [advice]
