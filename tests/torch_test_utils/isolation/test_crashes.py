"""Crashes and hangs become failures that say what happened, and that markers can expect."""

import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from tests.torch_test_utils.processes.children import wait_until

needs_torch = pytest.mark.skipif(find_spec("torch") is None, reason="gates need torch")
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


def is_gone(pid_file):
    try:
        return psutil.Process(int(Path(pid_file).read_text())).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_segfault_fails_with_signal_stack_and_output_and_the_run_goes_on(run):
    result = run(
        """
        @pytest.mark.isolated
        def test_crash():
            print("on stdout \\u00e9", end="")
            os.write(2, b"on stderr \\xff")
            logging.getLogger("model").warning("in the log")
            segfault()

        def test_next():
            pass
        """
    )
    assert result.outcomes() == {"test_crash": "failed", "test_next": "passed"}
    report = result.failure("test_crash")
    assert report.longreprtext.startswith("torch_test_utils.Crashed: the interpreter was killed by SIGSEGV")
    frames = [line.split(" in ")[-1] for line in report.longreprtext.splitlines() if line.startswith("  File")]
    assert frames == ["segfault", "test_crash"]
    assert (report.capstdout, report.capstderr) == ("on stdout \u00e9", "on stderr \ufffd")
    assert "in the log" in report.caplog
    assert result.of("test_crash")[-1].capstdout == report.capstdout  # where JUnit reports read it


def test_a_crash_belongs_to_the_phase_that_it_spoils(run):
    result = run(
        """
        pytestmark = pytest.mark.isolated

        @pytest.fixture
        def crash_before():
            segfault()

        @pytest.fixture
        def crash_after():
            yield
            segfault()

        def test_setup(crash_before): pass
        def test_teardown(crash_after): pass
        def test_exit(): atexit.register(faulthandler._sigabrt)
        def test_status_0(): os._exit(0)

        @pytest.mark.xfail(raises=Crashed)
        def test_other_error_then_crash():
            atexit.register(segfault)
            import no_such_module
        """
    )
    assert result.outcomes() == {
        "test_setup": "setup failed",
        "test_teardown": "failed",
        "test_exit": "failed",
        "test_status_0": "failed",
        "test_other_error_then_crash": "failed, teardown xfailed",
    }
    assert "in crash_before" in result.failure("test_setup").longreprtext
    assert "while the test's fixtures were torn down" in result.failure("test_teardown").longreprtext
    assert "SIGABRT" in result.failure("test_exit").longreprtext
    assert "at its exit" in result.failure("test_exit").longreprtext
    assert "exit status 0 during the test" in result.failure("test_status_0").longreprtext
    assert "no_such_module" in result.failure("test_other_error_then_crash").longreprtext


@needs_torch
def test_gates_and_xfail_expect_a_crash_only_if_they_name_it(run):
    result = run(
        """
        pytestmark = pytest.mark.isolated

        def gate(**options):
            return pytest.mark.torch_xfail("*", issue="example/project#1", **options)

        @gate(raises=Crashed)
        def test_at_exit(): atexit.register(segfault)

        @gate()
        def test_not_named(): segfault()

        @gate(raises=Crashed)
        def test_fixed(): pass

        def test_marked_late(request):
            segfault()

        @pytest.fixture(autouse=True)
        def mark_late(request):
            if "late" in request.node.name:
                request.applymarker(pytest.mark.xfail(raises=Crashed, strict=True))
        """
    )
    assert result.outcomes() == {
        "test_at_exit": "xfailed",
        "test_not_named": "failed",
        "test_fixed": "failed",
        "test_marked_late": "xfailed",
    }
    assert "[XPASS(strict)] example/project#1" in result.failure("test_fixed").longreprtext


@posix
def test_a_stubborn_hang_is_ended_with_its_descendants_and_is_no_crash(run, caplog):
    caplog.set_level("INFO", "torch_test_utils.processes")
    result = run(
        """
        @pytest.mark.isolated(timeout=2, waits=QUICK)
        @pytest.mark.xfail(raises=Crashed)
        def test_hang():
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            Path("child").write_text(str(os.getpid()))
            Path("grandchild").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
            print("stuck")
            ctypes.PyDLL(None).sleep(600)  # holds the GIL
        """
    )
    report = result.failure("test_hang")
    assert report.longreprtext.startswith("torch_test_utils.Hung: the interpreter ran past the timeout of 2 s during")
    assert "in test_hang" in report.longreprtext
    assert report.capstdout == "stuck\n"
    assert [message.split()[1] for message in caplog.messages] == ["SIGINT"] * 3 + ["SIGTERM", "SIGKILL"]
    assert is_gone("child") and is_gone("grandchild")


def test_a_hang_at_exit_counts_and_a_slow_import_does_not(run, pytester):
    pytester.makeini("[pytest]\ntorch_isolated_timeout = 1")
    result = run(
        """
        if Path("collected").exists():
            time.sleep(1.2)
        Path("collected").touch()

        @pytest.mark.isolated
        @pytest.mark.xfail(raises=Hung, strict=True)
        def test_exit():
            atexit.register(time.sleep, 600)
        """
    )
    assert result.outcomes() == {"test_exit": "xfailed"}
    assert "timeout of 1 s at its exit" in result.of("test_exit")[1].longreprtext


@posix
def test_what_a_crashed_test_started_is_gone_before_the_next_test(run):
    result = run(
        """
        @pytest.mark.isolated
        def test_crash():
            Path("grandchild").write_text(str(subprocess.Popen(["sleep", "600"], start_new_session=True).pid))
            os.kill(os.getpid(), signal.SIGKILL)
        """
    )
    assert "SIGKILL" in result.failure("test_crash").longreprtext
    assert is_gone("grandchild")


def test_a_report_hook_that_needs_the_tests_fixtures_does_not_stop_the_run(run, pytester):
    pytester.makeconftest(
        """
        def pytest_runtest_makereport(item):
            item.funcargs["tmp_path"]
        """
    )
    result = run(
        """
        @pytest.mark.isolated
        @pytest.mark.xfail(raises=Crashed)
        def test_crash(tmp_path): segfault()
        """
    )
    assert result.outcomes() == {"test_crash": "xfailed"}


@posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_an_isolated_test_is_torn_down_when_pytest_is_stopped(pytester, monkeypatch, name):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makeconftest("import signal; signal.signal(signal.SIGINT, signal.default_int_handler)")
    pytester.makepyfile(
        f"""
        import os, pathlib, signal, time, pytest
        from torch_test_utils import ShutdownWaits

        @pytest.mark.isolated(waits=ShutdownWaits(sigint=60))
        def test_long(request):
            request.addfinalizer(pathlib.Path("torn-down").touch)
            pathlib.Path("child").write_text(str(os.getpid()))
            os.killpg(0, signal.SIGINT) if "{name}" == "SIGINT" else os.kill(os.getppid(), signal.SIGKILL)
            for _ in range(6000):  # one long sleep would miss a signal that arrives just as it begins
                time.sleep(0.1)
        """
    )
    command = [sys.executable, "-m", "pytest", "-p", "torch_test_utils._plugin"]
    status = subprocess.run(command, start_new_session=True, capture_output=True, timeout=300).returncode
    assert status == (pytest.ExitCode.INTERRUPTED if name == "SIGINT" else -signal.SIGKILL)
    wait_until(lambda: is_gone("child"))
    assert Path("torn-down").exists()
