"""Ends children and their descendants (a *family* each): SIGINT three times, then SIGTERM, then SIGKILL."""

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
# A process needs a moment to disappear after SIGKILL, even if the user has set that wait to zero.
_SHORTEST_KILL_WAIT = 0.5


def end_families(families: Iterable[Family], *, interrupt_orphans: bool = False, kill_at_once: bool = False) -> None:
    """Signals all the families together, and returns once they are gone or their last wait is over.

    SIGINT goes to the child alone, so that the child can shut down its own children in order. SIGTERM and SIGKILL go to
    all members. Ctrl-C during the waits skips to SIGKILL.

    Args:
        families: the families to end.
        interrupt_orphans: also send SIGINT to members whose parent is gone. Only the watchdog sets this, because a
            second SIGINT from another sender would interrupt the cleanup that the first one began.
        kill_at_once: begin with SIGKILL.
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
    """Sends SIGKILL to every member, and does not wait."""
    refresh(families)
    for family in families:
        _send("SIGKILL", family, family.members)


def wait_for_descendants(family: Family, timeout: float) -> None:
    """Waits, without sending anything, while the watchdog ends what a dead child left behind."""
    deadline = time.monotonic() + timeout
    refresh([family])
    while family.members and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL)
        if not any(map(is_alive, family.members)):
            refresh([family])


class _Ending:
    """The signals that one family has yet to get, and when the next one is due."""

    def __init__(self, family: Family, interrupt_orphans: bool, kill_at_once: bool) -> None:
        self.family = family
        self._interrupt_orphans = interrupt_orphans
        self._log = not kill_at_once  # a SIGKILL that the caller asked for needs no warning
        self._next_step_at = time.monotonic()
        waits = family.waits
        self._steps = [("SIGKILL", max(waits.sigkill, _SHORTEST_KILL_WAIT))]
        if sys.platform != "win32" and not kill_at_once:  # Windows cannot ask a single process to stop
            self._steps[:0] = [("SIGINT", waits.sigint)] * SIGINT_COUNT + [("SIGTERM", waits.sigterm)]

    def is_due(self) -> bool:
        """Whether a signal is due or all members seem to be gone. Only then are the processes listed, which is slow."""
        return not self._steps or time.monotonic() >= self._next_step_at or not any(map(is_alive, self.family.members))

    def advance(self) -> bool:
        """Sends the next signal if its time has come. Returns whether there is more to wait for."""
        family = self.family
        if not family.members:
            return False
        if time.monotonic() < self._next_step_at:
            if not self._steps:  # a member may have forked just before SIGKILL reached it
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
    # Signal the child first. If its own children died before it, it might start new ones, as a Pool does.
    for process in sorted(targets, key=lambda process: process != family.child):
        with suppress(*PSUTIL_ERRORS):
            if name == "SIGKILL":
                process.kill()
            else:
                process.send_signal(signal.Signals[name])


def _cleans_up(process: psutil.Process) -> bool:
    """Whether this is a descendant's watchdog or resource tracker, which tidies up after the others and then leaves."""
    try:
        arguments = process.cmdline()
    except PSUTIL_ERRORS:
        return False
    return WATCHDOG_ARGUMENT in arguments or any(argument.startswith(_TRACKER_PROGRAM) for argument in arguments)


def _pids(processes: Iterable[psutil.Process]) -> str:
    return ", ".join(str(pid) for pid in sorted(process.pid for process in processes))
