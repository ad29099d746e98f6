"""`torch-compat gates` on a small project."""

import pytest

from torch_test_utils.compat._audit.findings import declared_support


@pytest.fixture(autouse=True)
def files(project):
    project(
        "upstream-issues.toml",
        """
        ["pytorch/pytorch#1"]
        title = "Crashes"
        torch = "<=2.4"
        fixed_by = "pytorch/pytorch#11"

        ["pytorch/pytorch#2"]
        title = "Two behaviours"
        cases.early = { torch = "<2.7", raises = "KeyError" }
        cases.late = { torch = ">=2.16", action = "skip", device = "cuda" }

        ["pytorch/pytorch#3"]
        title = "Only worked around"
        """,
    )
    project(
        "tests/test_a.py",
        """
        from pytest import mark, param
        class Own(Exception): pass

        @mark.upstream("pytorch/pytorch#1")
        class TestCrash:
            def test_one(self): pass
            def test_two(self): pass

        @mark.parametrize("x", [param(1, marks=mark.upstream("pytorch/pytorch#2", case="early")), 2])
        def test_early(x): pass

        @mark.torch_xfail("==2.5.1", issue="TRACK-9", raises=Own)
        @mark.parametrize("x", range(6))
        def test_inline(x): pass
        """,
    )
    project(
        "tests/test_b.py",
        """
        from pytest import mark
        @mark.upstream("pytorch/pytorch#2", case="late")
        def test_late(): pass
        """,
    )
    project("src/fix.py", "# pytorch/pytorch#3, other/project#5\n# https://github.com/pytorch/pytorch/pull/11")
    project("src/env/pyvenv.cfg", "")
    project("src/env/theirs.py", "# pytorch/pytorch#404")


def test_it_lists_each_gate_with_its_issue_and_tests(torch_compat):
    status, out, _ = torch_compat("gates", "--supported", ">=2.3,<=2.16", "--source", "src", "--", "-k", "early")
    assert out == (
        "TRACK-9\n"
        "  xfail on torch ==2.5.1, with Own (tests/test_a.py:12)\n"
        "    tests/test_a.py::test_inline (6 cases)\n"
        "\n"
        "pytorch/pytorch#1  Crashes\n"
        "  https://github.com/pytorch/pytorch/issues/1\n"
        "  xfail on torch <=2.4, with AssertionError or RuntimeError (upstream-issues.toml:3)\n"
        "    tests/test_a.py::TestCrash::test_one\n"
        "    tests/test_a.py::TestCrash::test_two\n"
        "  cited at src/fix.py:2\n"
        "\n"
        "pytorch/pytorch#2  Two behaviours\n"
        "  https://github.com/pytorch/pytorch/issues/2\n"
        "  [early] xfail on torch <2.7, with KeyError (upstream-issues.toml:8)\n"
        "    tests/test_a.py::test_early[1]\n"
        "  [late] skip on torch >=2.16 on cuda (upstream-issues.toml:9)\n"
        "    tests/test_b.py::test_late\n"
        "\n"
        "pytorch/pytorch#3  Only worked around\n"
        "  https://github.com/pytorch/pytorch/issues/3\n"
        "  cited at src/fix.py:1\n"
        "\n"
        "4 gates on 10 tests, against torch >=2.3,<=2.16: no findings.\n"
    )
    assert status == 0


def test_it_flags_what_no_supported_torch_can_hit(project, torch_compat):
    project("pyproject.toml", '[project]\ndependencies = ["torchvision", "torch>=2.6,<2.16"]')
    project("src/new.py", "\n\nx = 1  # pytorch/pytorch#77")
    status, out, _ = torch_compat("gates", "--source", "src")
    assert status == 1
    assert out.partition("5 findings:\n")[2].splitlines() == [
        "upstream-issues.toml:3: pytorch/pytorch#1: no supported torch (>=2.6,<2.16) matches <=2.4; remove it",
        "upstream-issues.toml:9: pytorch/pytorch#2 (late): no supported torch (>=2.6,<2.16) matches >=2.16; remove it",
        "tests/test_a.py:12: TRACK-9: no supported torch (>=2.6,<2.16) matches ==2.5.1; remove it",
        "src/fix.py:2: pytorch/pytorch#1 affects no supported torch, so this workaround can go",
        "src/new.py:1: pytorch/pytorch#77 is not in upstream-issues.toml; add it",
    ]


def test_it_flags_entries_and_cases_that_nothing_uses(project, torch_compat):
    project("tests/test_b.py", "def test_late(): pass")
    status, out, _ = torch_compat("gates")
    assert status == 1
    assert "Note: give --supported" in out
    assert out.partition("2 findings:\n")[2].splitlines() == [
        "upstream-issues.toml:9: pytorch/pytorch#2 (late): no test uses this gate; remove it",
        "upstream-issues.toml:11: pytorch/pytorch#3: nothing uses this entry; remove it, or mark a test with it",
    ]


def test_an_entry_that_a_skipped_module_names_is_in_use(project, torch_compat):
    project("tests/test_c.py", "import pytest\npytest.importorskip('nothing')\nmark = 'pytorch/pytorch#3'")
    status, out, _ = torch_compat("gates")
    assert status == 0
    assert "tests/test_c.py was skipped while it was imported" in out


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        ("import no_such_module", [], "No module named 'no_such_module'"),
        ("import pytest\n@pytest.mark.upstream('a/b#9')\ndef test_it(): pass", [], "unknown issue a/b#9"),
        ("", ["--supported", "2.3"], "bad torch specifier '2.3'"),
        ("", ["--supported", ">=2.10,<2.3"], "no version matches"),
        ("", ["src"], "there are no tests here"),
        ("import no_such_module", ["tests/test_c.py"], "No module named 'no_such_module'"),
        ("", ["--source", "gone"], "there is no gone"),
    ],
)
def test_an_incomplete_picture_is_an_error_and_not_a_finding(project, torch_compat, source, arguments, message):
    project("tests/test_c.py", source)
    status, out, err = torch_compat("gates", *arguments)
    assert (status, out) == (2, "")
    assert message in err


@pytest.mark.parametrize(
    ("dependency", "supported"),
    [
        ("torch>2.3", ">2.3.0"),
        ("torch==2.4.*", "==2.4"),
        ("Torch>=2.5.0a0,<=2.7", ">=2.5.0,<=2.7.0"),
        ("torch", "None"),
    ],
)
def test_a_dependency_keeps_the_meaning_it_has_for_pip(tmp_path, dependency, supported):
    (tmp_path / "pyproject.toml").write_text(f'[project]\ndependencies = ["{dependency}"]')
    assert str(declared_support(tmp_path)) == supported
