"""Tells from a process's exit status whether it crashed, and names the crash."""

from __future__ import annotations

import re
import signal
import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class Crash:
    """A signal's name, such as "SIGSEGV", and what it stands for, such as "Segmentation fault"."""

    name: str
    meaning: str = ""

    def __str__(self) -> str:
        return f"{self.name} ({self.meaning})" if self.meaning else self.name


# Windows reports a crash as an exit status of 0xC0000000 or above. We name each after the closest POSIX signal, so that
# one `match=` pattern works for a crash on every system.
_FIRST_WINDOWS_ERROR = 0xC0000000
_WINDOWS_STATUSES = {
    0xC0000005: Crash("SIGSEGV", "access violation"),
    0xC000001D: Crash("SIGILL", "illegal instruction"),
    0xC0000094: Crash("SIGFPE", "division by zero"),
    0xC00000FD: Crash("SIGSEGV", "stack overflow"),
    0xC000013A: Crash("SIGINT", "Ctrl-C"),
    0xC0000374: Crash("SIGABRT", "heap corruption"),
    0xC0000409: Crash("SIGABRT", "fail-fast exception"),
}
# On Windows, abort() and other unhandled signals exit with status 3. But 3 is also an ordinary exit status, which
# pytest uses for an internal error. We tell the two apart by Python's "Fatal Python error" line in the output.
_WINDOWS_SIGNAL_STATUS = 3
_FATAL_ERROR = re.compile(r"Fatal Python error: ([^\r\n]*)")
_FATAL_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Illegal instruction": "SIGILL",
    "Floating point exception": "SIGFPE",
    "Floating-point exception": "SIGFPE",
}


def name_crash(status: int, output: str = "", *, platform: str = sys.platform) -> Crash | None:
    """Return the `Crash` that the exit ``status`` indicates, or None if the process exited normally.

    Args:
        status: `Popen.returncode`.
        output: what faulthandler wrote, or any text that includes it. Only Windows needs it.
        platform: the `sys.platform` on which the process ran.

    >>> str(name_crash(0xC0000005, platform="win32"))
    'SIGSEGV (access violation)'
    >>> name_crash(3, "Fatal Python error: Segmentation fault", platform="win32").name
    'SIGSEGV'
    >>> name_crash(3, platform="win32") is None
    True
    """
    if platform == "win32":
        return _name_windows_crash(status, output)
    if status >= 0:
        return None
    try:
        return Crash(signal.Signals(-status).name, signal.strsignal(-status) or "")
    except ValueError:
        return Crash(f"signal {-status}")


def _name_windows_crash(status: int, output: str) -> Crash | None:
    if status == _WINDOWS_SIGNAL_STATUS and (errors := _FATAL_ERROR.findall(output)):
        return Crash(_FATAL_SIGNALS.get(errors[-1], "SIGABRT"), errors[-1])
    if status >= _FIRST_WINDOWS_ERROR:
        return _WINDOWS_STATUSES.get(status, Crash(f"exception 0x{status:08X}"))
    return None
