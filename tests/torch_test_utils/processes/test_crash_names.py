import subprocess
import sys

import pytest

from torch_test_utils.processes._crashes import name_crash


@pytest.mark.parametrize(("function", "name"), [("_sigsegv", "SIGSEGV"), ("_sigabrt", "SIGABRT")])
def test_a_real_crash_has_the_same_name_here_and_with_the_status_that_windows_gives(function, name):
    program = f"import faulthandler; faulthandler.enable(); faulthandler.{function}()"
    done = subprocess.run([sys.executable, "-S", "-c", program], capture_output=True, text=True)
    assert name_crash(done.returncode, done.stderr).name == name
    assert name_crash(3, done.stderr, platform="win32").name == name


@pytest.mark.parametrize(
    ("platform", "status", "output", "expected"),
    [
        ("linux", 0, "", "None"),
        ("linux", 3, "Fatal Python error: Aborted", "None"),
        ("linux", -99, "", "signal 99"),
        ("win32", 1, "Fatal Python error: Aborted", "None"),
        ("win32", 3, "INTERNALERROR> Traceback", "None"),
        ("win32", 3, "..Fatal Python error: out of luck\r\n", "SIGABRT (out of luck)"),
        ("win32", 0xC00000FD, "", "SIGSEGV (stack overflow)"),
        ("win32", 0xC0000135, "", "exception 0xC0000135"),
    ],
)
def test_statuses(platform, status, output, expected):
    assert str(name_crash(status, output, platform=platform)) == expected
