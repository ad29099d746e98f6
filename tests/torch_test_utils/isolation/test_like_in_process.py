"""Apart from surviving crashes, an isolated test behaves as it would in the main process."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import pytest

needs_torch = pytest.mark.skipif(find_spec("torch") is None, reason="gates need torch")

ORDINARY = """
class Unpicklable(KeyError):
    def __init__(self, first, second):
        super().__init__(first)
        self.function = lambda: second

@pytest.fixture
def noisy():
    print("in setup")
    yield
    print("in teardown")
    raise OSError("teardown")

def test_fails(noisy, record_property):
    record_property("loss", 0.5)
    print("in call", file=sys.stderr)
    logging.warning("logged")
    warnings.warn("careful", FutureWarning)
    assert [1, 2] == [1, 3]

@pytest.mark.parametrize("n", [pytest.param(0, marks=pytest.mark.xfail(raises=e)) for e in (LookupError, TypeError)])
def test_raises(n):
    raise Unpicklable(1, 2)

def test_skips_itself(capfd, monkeypatch):
    monkeypatch.setattr(Path, "open", None)
    os.write(1, b"mine")
    pytest.skip(capfd.readouterr().out)
"""


def test_reports_are_those_of_a_run_in_process(run):
    def summary(result):
        fields = ("nodeid", "when", "outcome", "wasxfail", "user_properties", "longreprtext")
        reports = [([getattr(each, name, None) for name in fields], sorted(each.sections)) for each in result.reports]
        return reports, [(each.category, str(each.message), each.lineno) for each in result.warnings]

    options = ("--tb=short", "-W", "default::FutureWarning")
    isolated = run(ORDINARY + "pytestmark = pytest.mark.isolated", *options)
    assert list(isolated.outcomes().values()) == ["failed, teardown failed", "xfailed", "failed", "skipped"]
    assert summary(isolated) == summary(run(ORDINARY, *options))


@pytest.mark.skipif(not hasattr(pytest, "Subtests"), reason="needs pytest 9")
def test_a_failed_subtest_fails_its_test(run):
    result = run(
        """
        @pytest.mark.isolated
        def test_parts(subtests):
            for number in (0, 1):
                with subtests.test(number=number):
                    assert number
        """
    )
    assert result.outcomes() == {"test_parts": "failed, passed, failed"}


def test_the_interpreter_is_fresh_and_has_the_runs_options(run, pytester):
    (pytester.path / "kept").mkdir()
    pytester.makeconftest("def pytest_addoption(parser): parser.addoption('--flavour')")
    result = run(
        """
        import unittest
        STATE = []

        def test_pollutes(tmp_path):
            STATE.append(1)
            os.environ["POLLUTED"] = "1"
            (tmp_path / "file").touch()
            os.chdir("kept")

        @pytest.mark.isolated
        class TestFresh(unittest.TestCase):
            @pytest.fixture(autouse=True)
            def _config(self, pytestconfig, tmp_path):
                self.flavour = pytestconfig.getoption("flavour")

            def test_fresh(self):
                assert (STATE, os.environ.get("POLLUTED"), self.flavour) == ([], None, "sweet and sour")
                assert Path("kept").is_dir() and "torch" not in sys.modules

        def test_back(tmp_path):
            del os.environ["POLLUTED"]
            assert (tmp_path.parent / "test_pollutes0" / "file").exists()
        """,
        *("--flavour", "sweet and sour", "--basetemp=base", "-k", "test_", "--lf", "--", "test_sample.py"),
    )
    assert result.outcomes() == dict.fromkeys(["test_pollutes", "TestFresh::test_fresh", "test_back"], "passed")


def test_each_parameter_runs_once_whatever_its_id(run):
    result = run(
        """
        @pytest.mark.parametrize(
            "value",
            [
                pytest.param("odd", id="a::b [c] -k é", marks=pytest.mark.isolated),
                pytest.param("changing", id=str(os.getpid()), marks=pytest.mark.isolated),
                "here",
            ],
        )
        def test_value(value):
            with open("values", "a") as file:
                print(value, os.getpid(), file=file)
        """
    )
    assert list(result.outcomes().values()) == ["passed"] * 3
    runs = [line.split() for line in Path("values").read_text().splitlines()]
    assert [(value, int(pid) == os.getpid()) for value, pid in runs] == [
        ("odd", False),
        ("changing", False),
        ("here", True),
    ]


def test_wider_fixtures_are_set_up_and_torn_down_in_each_process_that_needs_them(run, pytester):
    pytester.makepyfile(test_z="def test_later(): open('log', 'a').write('later\\n')")
    result = run(
        f"""
        def log(text):
            with open("log", "a") as file:
                print(text, "here" if os.getpid() == {os.getpid()} else "there", file=file)

        @pytest.fixture(scope="module", autouse=True)
        def shared():
            log("setup")
            yield
            log("teardown")

        def test_first(): pass

        @pytest.mark.isolated
        def test_last(): pass
        """
    )
    assert result.status == 0
    assert Path("log").read_text().splitlines() == [
        "setup here",
        "setup there",
        "teardown there",
        "teardown here",
        "later",
    ]


@needs_torch
def test_a_skipped_test_starts_no_interpreter(run):
    result = run(
        """
        with open("imports", "a") as file:
            file.write("x")
        pytestmark = pytest.mark.isolated

        @pytest.mark.skipif(True, reason="no")
        def test_skipif(): pass

        @pytest.mark.torch_skip("*", reason="no")
        def test_gate(): pass

        @pytest.mark.xfail(run=False)
        def test_not_run(): pass
        """
    )
    assert list(result.outcomes().values()) == ["setup skipped", "setup skipped", "setup xfailed"]
    assert Path("imports").read_text() == "x"


def test_pytest_exit_stops_the_run(run):
    result = run(
        """
        @pytest.mark.isolated
        def test_exit(): pytest.exit("enough", 7)
        def test_never(): pass
        """
    )
    assert (result.status, result.outcomes()) == (7, {})


def test_without_capture_only_the_tests_own_output_is_added(run, capfd):
    run("@pytest.mark.isolated\ndef test_print(): print('live')", "-s")
    output = capfd.readouterr().out
    assert (output.count("live"), output.count("test session starts"), output.count("1 passed")) == (1, 1, 1)


@pytest.mark.skipif(find_spec("xdist") is None, reason="needs pytest-xdist")
def test_under_xdist_with_every_installed_plugin(pytester):
    pytester.makepyfile(
        """
        import faulthandler, pytest
        pytestmark = [pytest.mark.isolated, pytest.mark.xdist_group("one")]

        def test_crash():
            faulthandler._sigsegv()

        def test_options(worker_id, pytestconfig):
            assert (worker_id, pytestconfig.getoption("torch_device")) == ("gw0", "cpu")
        """
    )
    options = ("-n1", "--dist=loadgroup", "--device", "cpu", "-Werror", "--junitxml=junit.xml")
    result = pytester.runpytest_subprocess(*options)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*Crashed: the interpreter was killed by SIGSEGV*"])
    assert len(ElementTree.parse("junit.xml").findall(".//testcase")) == 2


def test_the_post_mortem_debugger_opens_in_the_child(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile("import pytest\n@pytest.mark.isolated\ndef test_fails(number=41): assert not number")
    command = [sys.executable, "-m", "pytest", "-p", "torch_test_utils._plugin", "--pdb"]
    result = pytester.run(*command, stdin=b"p number + 1000\ncontinue\n")
    result.stdout.fnmatch_lines(["(Pdb) 1041", "*1 failed*"])
