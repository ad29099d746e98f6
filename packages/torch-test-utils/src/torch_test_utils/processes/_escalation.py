"""Terminates child processes and their descendants, by sending SIGINT three times, then SIGTERM, then SIGKILL."""

from __future__ import annotations

import logging
import signal
import sys
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

from ._family import PSUTIL_ERRORS, Family, is_alive, refresh
from ._waits import SIGINT_COUNT

logger = logging.getLogger("torch_test_utils.processes")

WATCHDOG_ARGUMENT = "--torch-test-utils-watchdog"
_TRACKER_PROGRAM = "from multiprocessing.resource_tracker import main"
_POLL_INTERVAL = 0.02
# Wait at least this long after SIGKILL, even if the user set that wait to zero: a process takes a moment to disappear.
_SHORTEST_KILL_WAIT = 0.5


def end_families(families: Iterable[Family], *, interrupt_orphans: bool = False, kill_at_once: bool = False) -> None:
    """Terminate ``families`` in parallel. Return when they are gone, or when the wait after SIGKILL has expired.

    A family is a child process with its descendants. SIGINT goes only to the child, so that it can shut down its own
    children cleanly. SIGTERM and SIGKILL go to the whole family. If the user presses Ctrl-C while we wait, SIGKILL is
    sent at once.

    Args:
        families: The families to terminate.
        interrupt_orphans: Also send SIGINT to descendants whose parent has died. Only the watchdog process sets this.
            If two processes both sent SIGINT, the second would interrupt the cleanup that the first had started.
        kill_at_once: Skip SIGINT and SIGTERM.
    """
    endings = [_Ending(family, interrupt_orphans, kill_at_once) for family in families]
    while endings:
        try:
            due = [ending for ending in endings if ending.is_due()]
            if due:
                refresh(ending.family for ending in due)
            endings = [ending for ending in endings if ending not in due or ending.advance()]
            if endings:
                time.sleep(_POLL_INTERVAL)
        except KeyboardInterrupt:
            kill_families([ending.family for ending in endings])
            raise


def kill_families(families: list[Family]) -> None:
    """Send SIGKILL to every process in ``families``, without waiting for them to exit."""
    refresh(families)
    for family in families:
        _send("SIGKILL", family, family.members)


def wait_for_descendants(family: Family, timeout: float) -> None:
    """Wait up to ``timeout`` seconds for the descendants of a dead child to exit.

    This function sends no signals, because the watchdog process is already terminating them.
    """
    deadline = time.monotonic() + timeout
    refresh([family])
    while family.members and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL)
        if not any(map(is_alive, family.members)):
            refresh([family])


class _Ending:
    """Tracks the termination of one `Family`: which signals remain to be sent, and when the next is due."""

    def __init__(self, family: Family, interrupt_orphans: bool, kill_at_once: bool) -> None:
        self.family = family
        self._interrupt_orphans = interrupt_orphans
        self._log = not kill_at_once  # Do not log a warning for a SIGKILL that the caller asked for.
        self._next_step_at = time.monotonic()
        waits = family.waits
        self._steps = [("SIGKILL", max(waits.sigkill, _SHORTEST_KILL_WAIT))]
        # Windows has no way to ask a single process to stop, so there we only kill.
        if sys.platform != "win32" and not kill_at_once:
            self._steps[:0] = [("SIGINT", waits.sigint)] * SIGINT_COUNT + [("SIGTERM", waits.sigterm)]

    def is_due(self) -> bool:
        """Tell whether it is time for the next signal, or all known processes of the family have exited.

        The caller rescans the system's processes only then, because that scan is slow.
        """
        return not self._steps or time.monotonic() >= self._next_step_at or not any(map(is_alive, self.family.members))

    def advance(self) -> bool:
        """Send the next signal if it is due. Return False once the family is gone or we have given up on it."""
        family = self.family
        if not family.members:
            return False
        if time.monotonic() < self._next_step_at:
            if not self._steps:  # Repeat SIGKILL, since a process may have forked just before the last one reached it.
                _send("SIGKILL", family, family.members, log=False)
            return True
        if not self._steps:
            logger.error("Gave up waiting for %s (pid %s)", family.name, _pids(family.members))
            return False
        name, wait = self._steps.pop(0)
        self._next_step_at = time.monotonic() + wait
        if name != "SIGINT":
            _send(name, family, family.members, log=self._log)
        else:
            targets = {family.child} if family.child else set()
            _send(name, family, targets | family.orphans if self._interrupt_orphans else targets)
        return True


def _send(name: str, family: Family, processes: set[psutil.Process], *, log: bool = True) -> None:
    targets = [process for process in processes if is_alive(process) and not _cleans_up(process)]
    if targets and log:
        level = logging.INFO if name == "SIGINT" else logging.WARNING
        logger.log(level, "Sending %s to %s (pid %s)", name, family.name, _pids(targets))
    # Signal the child before its descendants. If they died first, the child might start replacements, as a Pool does.
    for process in sorted(targets, key=lambda process: process != family.child):
        with suppress(*PSUTIL_ERRORS):
            if name == "SIGKILL":
                process.kill()
            else:
                process.send_signal(signal.Signals[name])


def _cleans_up(process: psutil.Process) -> bool:
    """Tell whether ``process`` is one of our watchdogs or multiprocessing's resource tracker.

    We never signal those: they clean up after the other processes, and then exit by themselves.
    """
    try:
        arguments = process.cmdline()
    except PSUTIL_ERRORS:
        return False
    return WATCHDOG_ARGUMENT in arguments or any(argument.startswith(_TRACKER_PROGRAM) for argument in arguments)


def _pids(processes: Iterable[psutil.Process]) -> str:
    return ", ".join(str(pid) for pid in sorted(process.pid for process in processes))
