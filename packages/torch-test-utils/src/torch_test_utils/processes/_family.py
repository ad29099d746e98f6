"""Finds a child's *family*: the child and everything that descends from it, even after the child has died.

Following parent pids is not enough, because a process whose parent has died is adopted by init. So each child gets a
*mark*, a random number that its descendants inherit and that we can read from outside. The mark is stored twice:

- in an environment variable, which lists the marks of all enclosing families, the innermost last;
- on Linux, in the resource limit RLIMIT_LOCKS. Linux no longer enforces that limit but still hands it down, even to a
  program that is started with an empty environment, and to a fork that never calls exec.

A process group or a session would be simpler, but it cuts the child off from the terminal (Ctrl-C, Ctrl-Z, prompts),
and any descendant can leave it.
"""

from __future__ import annotations

import os
import secrets
import signal
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from ._waits import ShutdownWaits

MARK_VARIABLE = "TORCH_TEST_UTILS_FAMILY"
# Marks lie far above any real resource limit, so that a limit which a user has set is never taken for one.
_LOWEST_MARK = 2**61
# On macOS, reading another process's command line or environment can fail with a plain OSError (giampaolo/psutil#2708)
# or with SystemError (giampaolo/psutil#2854), instead of psutil's own errors.
PSUTIL_ERRORS = (psutil.Error, OSError, SystemError)


@dataclass(eq=False)
class Family:
    """A child and those of its descendants that `refresh` has found.

    Processes are held as `psutil.Process` objects, which refuse to signal a pid that has since been reused.
    """

    name: str
    waits: ShutdownWaits
    mark: int = field(default_factory=lambda: _LOWEST_MARK + secrets.randbits(60))
    child: psutil.Process | None = None
    # The child's pid, if the child leads a session of its own and that session may still have members.
    session: int | None = None
    # Whether the process that started the child has called terminate() or kill() on it.
    terminated: bool = False
    members: set[psutil.Process] = field(default_factory=set)
    # The members whose parent is gone. If a member has started a family of its own, that family's orphans are left
    # out, because the member's own watchdog ends them.
    orphans: set[psutil.Process] = field(default_factory=set)

    def set_child(self, pid: int, *, parent_pid: int) -> None:
        with suppress(*PSUTIL_ERRORS):
            process = psutil.Process(pid)
            if process.ppid() == parent_pid:  # otherwise the child has ended and its pid has been reused
                self.child = process
                self.members.add(process)

    def child_is_alive(self) -> bool:
        return self.child is not None and is_alive(self.child)


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    except PSUTIL_ERRORS:
        return False


def marks_can_be_hidden() -> bool:
    """Whether a descendant may show no mark. macOS 11 and later hide some environments (giampaolo/psutil#2084)."""
    return psutil.MACOS


def marked_environment(environment: Mapping[str, str], mark: int) -> dict[str, str]:
    """Returns a copy of the environment that lists the marks of the calling process, and then `mark`."""
    marks = dict.fromkeys([*os.environ.get(MARK_VARIABLE, "").split(), str(mark)])
    return {**environment, MARK_VARIABLE: " ".join(marks)}


def mark_limit(pid: int, mark: int) -> None:
    """Stores the mark in the resource limit of a process, where the system allows it."""
    if sys.platform == "linux":
        with suppress(*PSUTIL_ERRORS, ValueError):
            process = psutil.Process(pid)
            _, hard = process.rlimit(psutil.RLIMIT_LOCKS)
            process.rlimit(psutil.RLIMIT_LOCKS, (mark, hard))


def join_family(mark: int, parent_pid: int) -> None:
    """Marks the calling process and lets SIGINT reach it. A child does this before it runs the user's code."""
    # A shell starts a background job with SIGINT ignored, and children inherit ignored and blocked signals.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT, signal.SIGTERM})

    os.environ.update(marked_environment({}, mark))
    mark_limit(os.getpid(), mark)
    # If the parent died before the mark was set, the parent's watchdog could not find this process to end it.
    with suppress(psutil.NoSuchProcess):
        if is_alive(psutil.Process(parent_pid)):
            return
    os._exit(1)


def _marks_of(process: psutil.Process) -> list[int]:
    """Returns the marks that a process shows, with that of its innermost family last."""
    marks: list[int] = []
    with suppress(*PSUTIL_ERRORS, ValueError):
        marks += map(int, process.environ().get(MARK_VARIABLE, "").split())
    if sys.platform == "linux":
        with suppress(*PSUTIL_ERRORS):
            limit, _ = process.rlimit(psutil.RLIMIT_LOCKS)
            if limit >= _LOWEST_MARK:
                marks.append(limit)
    return marks


def refresh(families: Iterable[Family]) -> None:
    """Brings the members of the families up to date, in one pass over the system's processes."""
    table = _ProcessTable()
    for family in families:
        marked = {process for process, marks in table.marks.items() if family.mark in marks}
        known = family.members & table.parent_pids.keys()
        family.members = table.with_descendants(known | marked | table.session_members(family))
        pids = {process.pid for process in family.members}
        family.orphans = {
            process
            for process in marked
            if table.marks[process][-1] == family.mark and table.parent_pids[process] not in pids
        }


class _ProcessTable:
    """The system's living processes at one moment."""

    def __init__(self) -> None:
        self.parent_pids: dict[psutil.Process, int] = {}
        self.marks: dict[psutil.Process, list[int]] = {}
        self._children: defaultdict[int, list[psutil.Process]] = defaultdict(list)
        self._sessions: defaultdict[int, set[psutil.Process]] = defaultdict(set)
        for pid in psutil.pids():
            with suppress(*PSUTIL_ERRORS):
                self._add(psutil.Process(pid))

    def _add(self, process: psutil.Process) -> None:
        with process.oneshot():
            if process.status() == psutil.STATUS_ZOMBIE or _is_shared_memory_manager(process):
                return
            self.parent_pids[process] = process.ppid()
        self._children[self.parent_pids[process]].append(process)
        self.marks[process] = _marks_of(process)
        if sys.platform != "win32":
            self._sessions[os.getsid(process.pid)].add(process)

    def session_members(self, family: Family) -> set[psutil.Process]:
        """Returns the processes in the child's own session, and makes the family forget a session that is over."""
        members = set() if family.session is None else self._sessions[family.session]
        # Once a session is empty, the system may give its number to an unrelated process's new session.
        if not members or any(process.pid == family.session and process != family.child for process in members):
            family.session = None
            return set()
        return members

    def with_descendants(self, processes: set[psutil.Process]) -> set[psutil.Process]:
        found, pending = set(processes), list(processes)
        while pending:
            parent = pending.pop()
            for process in self._children[parent.pid]:
                # On Windows an orphan keeps its dead parent's pid, which may by now belong to a younger process.
                if process not in found and (sys.platform != "win32" or _is_younger(process, parent)):
                    found.add(process)
                    pending.append(process)
        return found


def _is_shared_memory_manager(process: psutil.Process) -> bool:
    """Whether this is torch's shared-memory manager, which must not be ended with a family.

    Processes outside the family may still use its tensors, and it exits by itself after the last of them.
    """
    try:
        return process.name().startswith("torch_shm_manag")
    except PSUTIL_ERRORS:  # psutil completes a long name from the command line
        return False


def _is_younger(process: psutil.Process, other: psutil.Process) -> bool:
    try:
        return process.create_time() >= other.create_time()
    except PSUTIL_ERRORS:
        return False
