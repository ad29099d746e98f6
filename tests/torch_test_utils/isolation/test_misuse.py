"""A test that cannot be isolated fails with the reason, and no marker hides that."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("timeot=1", "unexpected keyword argument 'timeot'. It takes isolated(timeout=None, *, waits=None)"),
        ("timeout='10s'", "must be a number of seconds, or 0 for no limit, not '10s'"),
        ("-1", "not -1"),
        ("timeout=float('nan')", "not nan"),
        ("waits=1", "must be a ShutdownWaits, not 1"),
    ],
)
def test_bad_arguments(run, arguments, message):
    result = run(f"@pytest.mark.xfail\n@pytest.mark.isolated({arguments})\ndef test_bad(): pass")
    assert result.outcomes() == {"test_bad": "setup failed"}
    assert message in result.failure("test_bad").longreprtext


@pytest.mark.parametrize("value", ["soon", "-5", "1,5"])
def test_a_bad_default_timeout_stops_the_run(run, capsys, value):
    assert run("", "-o", f"torch_isolated_timeout={value}").status == pytest.ExitCode.USAGE_ERROR
    assert "torch_isolated_timeout must be a number of seconds" in capsys.readouterr().err


def test_a_file_that_the_child_cannot_import(run):
    result = run(
        """
        Path("only-once").touch(exist_ok=False)

        @pytest.mark.isolated
        @pytest.mark.xfail
        def test_lost(): pass
        """
    )
    assert result.outcomes() == {"test_lost": "setup failed"}
    text = result.failure("test_lost").longreprtext
    assert "did not run the test" in text and "FileExistsError" in text


def test_a_crash_at_import_is_not_the_crash_that_a_gate_expects(run):
    result = run(
        """
        if Path("collected").exists():
            segfault()
        Path("collected").touch()

        @pytest.mark.isolated
        @pytest.mark.xfail(raises=Crashed, strict=True)
        def test_fixed(): pass
        """
    )
    assert result.outcomes() == {"test_fixed": "setup failed"}
    assert "SIGSEGV" in result.failure("test_fixed").longreprtext


@pytest.mark.parametrize(("here", "there"), [(["broken"], ["good"]), ([1, 2], [2, 3]), ([1, 2], [3])])
def test_another_parameter_is_never_run_in_place_of_a_missing_one(run, here, there):
    result = run(
        f"""
        names = {there} if Path("collected").exists() else {here}
        Path("collected").touch()

        @pytest.mark.isolated
        @pytest.mark.parametrize("name", names)
        def test_it(name): pass
        """,
        f"test_sample.py::test_it[{here[0]}]",
    )
    assert result.outcomes() == {f"test_it[{here[0]}]": "setup failed"}


def test_a_breakpoint_asks_for_the_terminal(run):
    result = run("@pytest.mark.isolated\ndef test_debug(): pytest.set_trace()")
    assert "Run an isolated test with -s or --pdb" in result.failure("test_debug").longreprtext


def test_importing_the_childs_plugin_does_nothing():
    program = "import faulthandler, torch_test_utils.isolation._child; assert not faulthandler.is_enabled()"
    subprocess.run([sys.executable, "-E", "-c", program], check=True)


def test_an_error_of_pytest_itself_in_the_child_is_shown(run, pytester):
    pytester.makeconftest(
        """
        import pathlib

        def pytest_addoption():
            pathlib.Path("only-once").touch(exist_ok=False)
        """
    )
    result = run("@pytest.mark.isolated\n@pytest.mark.xfail\ndef test_lost(): pass")
    assert result.outcomes() == {"test_lost": "setup failed"}
    assert "FileExistsError" in result.failure("test_lost").longreprtext
