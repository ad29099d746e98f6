"""What `torch-compat gates` calls stale or unused, when pytest collects all tests and when it leaves some out."""

import pytest

OPTION = """
    import pytest
    def pytest_addoption(parser): parser.addoption("--dtype", default="float32")
    def pytest_generate_tests(metafunc):
        if "dtype" in metafunc.fixturenames:
            name = metafunc.config.getoption("--dtype")
            marks = [pytest.mark.upstream("marked")] if name == "float16" else []
            metafunc.parametrize("dtype", [pytest.param(name, marks=marks)])
    """


@pytest.fixture
def audit(project, torch_compat):
    """Write an entry for each selector, run the command, and return its output and its findings."""
    project(
        "tests/test_a.py", "import pytest\n@pytest.mark.parametrize('n', [1])\ndef test_n(n): pass\ntest_m = test_n"
    )
    project("tests/test_b.py", "def test_b(): pass")

    def audit(selectors, *arguments):
        entries = [f'[{name}]\ntitle = "t"\ntorch = "*"\n{keys}\n' for name, keys in selectors.items()]
        project("upstream-issues.toml", "".join(entries))
        status, out, err = torch_compat("gates", *arguments)
        found = [line.split(": ", 1)[1] for line in out.splitlines() if line.startswith("upstream-issues.toml")]
        assert (status, err) == (int(bool(found)), "")
        return out, found

    return audit


def test_each_pattern_that_matches_nothing_is_a_finding(project, audit):
    project("torch.py", "__version__ = '2.9.1'")  # no gate applies without a torch
    project("tests/test_new.py", "import torch_of_tomorrow")
    selectors = {
        "some": 'tests = ["tests/test_b.py", "tests/test_gone.py", "tests/test_a.py::test_gone", "*/test_a.py::x*"]',
        "typo": 'tests = "tests/test_a.py"\nparameters = { n = 2 }',
        "good": 'tests = "*::test_n[1]"',
        "module": 'tests = "tests/test_new.py"\nraises = "ImportError"',
    }
    assert audit(selectors)[1] == [
        "some: tests/test_gone.py matches no test; correct or remove it",
        "some: tests/test_a.py::test_gone matches no test; correct or remove it",
        "some: */test_a.py::x* matches no test; correct or remove it",
        "typo: tests/test_a.py matches no test with n=2; correct or remove it",
    ]


@pytest.mark.parametrize(
    "arguments", [["tests/test_a.py::test_n"], ["--", "--ignore=tests/test_b.py", "-k", "test_n"]], ids=["id", "ignore"]
)
def test_tests_that_the_command_line_leaves_out_still_use_their_entries(project, audit, arguments):
    project("tests/test_b.py", "import pytest\n@pytest.mark.upstream('marked')\ndef test_b(): pass")
    selectors = {"marked": "", "unused": "", "b": 'tests = ["*test_b", "tests/test_a.py::test_m"]', "c": 'tests = "c"'}
    out, found = audit(selectors, *arguments)
    assert found == [
        "unused: nothing uses this entry; remove it, or mark a test with it",
        "c: c matches no test; correct or remove it",
    ]
    assert "Note: marked is on none of the collected tests, but may be on some that were left out." in out


def test_parameters_that_a_project_s_option_leaves_out_still_use_their_entries(project, audit):
    project("conftest.py", OPTION)
    project("tests/test_b.py", "def test_b(dtype): pass")
    selectors = {
        "marked": "",
        "named": 'tests = "tests/test_b.py"\nparameters = { dtype = "float16" }',
        "spelled": 'tests = "tests/test_b.py::test_b[float16]"',
        "fixed": 'tests = "tests/test_a.py::test_n[2]"',
    }
    assert audit(selectors)[1] == ["fixed: tests/test_a.py::test_n[2] matches no test; correct or remove it"]


def test_a_source_file_past_the_limit_is_refused(project, torch_compat, audit):
    project("src/data.py", f"x = '{'a' * 300_000}/'")
    assert audit({}, "--source", "src")[1] == []
    with open("src/data.py", "wb") as file:
        file.truncate(64 * 2**20 + 1)
    status, _, err = torch_compat("gates", "--source", "src")
    assert status == 2
    assert "data.py: it is larger than 64 MiB" in err
