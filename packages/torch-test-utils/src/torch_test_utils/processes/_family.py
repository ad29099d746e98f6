"""Finds a child process's *family*: the child and all its descendants, even after the child has died.

Following parent pids is not enough, because init adopts a process whose parent has died. So each child gets a *mark*, a
random number that its descendants inherit and that we can read from outside. The mark is stored in two places:

- An environment variable. Families can be nested, so it lists all the marks that apply, with the innermost last.
- On Linux, the resource limit RLIMIT_LOCKS. Linux no longer enforces this limit, but processes still inherit it. That
  covers two cases which the variable misses: a program started with an empty environment, and a fork that never calls
  exec.

A process group or session would be simpler. But it would detach the child from the terminal (Ctrl-C, Ctrl-Z, prompts),
and any descendant could leave it.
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
# We store a family's identifying number (its mark) in RLIMIT_LOCKS. Marks are far larger than any real limit, so a
# limit that the user has set is never mistaken for one.
_LOWEST_MARK = 2**61
# On macOS, reading another process's command line or environment can fail with a plain OSError (giampaolo/psutil#2708)
# or with SystemError (giampaolo/psutil#2854), instead of psutil's own errors.
PSUTIL_ERRORS = (psutil.Error, OSError, SystemError)


@dataclass(eq=False)
class Family:
    """A child process and those of its descendants that `refresh` has found.

    They are stored as `psutil.Process` objects and not as pids, because psutil refuses to signal a pid that has been
    reused.
    """

    name: str
    waits: ShutdownWaits
    mark: int = field(default_factory=lambda: _LOWEST_MARK + secrets.randbits(60))
    child: psutil.Process | None = None
    # The child's pid, if the child leads its own POSIX session and that session may still have processes.
    session: int | None = None
    # True if the parent has called terminate() or kill() on the child.
    terminated: bool = False
    members: set[psutil.Process] = field(default_factory=set)
    # The descendants whose parent has died. This excludes the orphans of a nested family, that is, of a child that a
    # descendant started through this package. That descendant's own watchdog terminates those.
    orphans: set[psutil.Process] = field(default_factory=set)

    def set_child(self, pid: int, *, parent_pid: int) -> None:
        with suppress(*PSUTIL_ERRORS):
            process = psutil.Process(pid)
            # If the parent differs, the child has already exited and its pid has been reused.
            if process.ppid() == parent_pid:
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
    """Tell whether we may be unable to read a descendant's mark from its environment variables.

    macOS 11 and later hide the environment of some processes (giampaolo/psutil#2084).
    """
    return psutil.MACOS


def marked_environment(environment: Mapping[str, str], mark: int) -> dict[str, str]:
    """Return a copy of ``environment`` in which `MARK_VARIABLE` lists this process's own marks, followed by
    ``mark``.
    """
    marks = dict.fromkeys([*os.environ.get(MARK_VARIABLE, "").split(), str(mark)])
    return {**environment, MARK_VARIABLE: " ".join(marks)}


def mark_limit(pid: int, mark: int) -> None:
    """On Linux, store ``mark`` in the RLIMIT_LOCKS limit of the process ``pid``, so that its descendants inherit it."""
    if sys.platform == "linux":
        with suppress(*PSUTIL_ERRORS, ValueError):
            process = psutil.Process(pid)
            _, hard = process.rlimit(psutil.RLIMIT_LOCKS)
            process.rlimit(psutil.RLIMIT_LOCKS, (mark, hard))


def join_family(mark: int, parent_pid: int) -> None:
    """Tag this process with ``mark``, so that it can be found later, and make sure that SIGINT can reach it.

    A child process calls this before it runs any of the user's code.
    """
    # SIGINT may be ignored or blocked here, since both settings are inherited. For example, a shell starts background
    # jobs with SIGINT ignored.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT, signal.SIGTERM})

    os.environ.update(marked_environment({}, mark))
    mark_limit(os.getpid(), mark)
    # Exit if the parent is already dead. Its watchdog may have searched for this process before the mark was set, and
    # missed it.
    with suppress(psutil.NoSuchProcess):
        if is_alive(psutil.Process(parent_pid)):
            return
    os._exit(1)


def _marks_of(process: psutil.Process) -> list[int]:
    """Return the family marks that we can read from ``process``, with that of its innermost family last."""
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
    """Update ``members`` and ``orphans`` of each of ``families``, with a single scan of the system's processes."""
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
    """A snapshot of the system's running processes."""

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
        """Return the processes in the POSIX session that the child of ``family`` leads.

        If that session has ended, ``family.session`` is reset to None.
        """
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
                # On Windows an orphan keeps its dead parent's pid, which a newer process may have reused. A real child
                # is always younger than its parent.
                if process not in found and (sys.platform != "win32" or _is_younger(process, parent)):
                    found.add(process)
                    pending.append(process)
        return found


def _is_shared_memory_manager(process: psutil.Process) -> bool:
    """Tell whether ``process`` is torch_shm_manager, which we must never terminate.

    Unrelated processes may still be using its shared tensors, and it exits by itself after the last of them.
    """
    try:
        return process.name().startswith("torch_shm_manag")
    except PSUTIL_ERRORS:  # For a long name, psutil reads the command line, which can fail.
        return False


def _is_younger(process: psutil.Process, other: psutil.Process) -> bool:
    try:
        return process.create_time() >= other.create_time()
    except PSUTIL_ERRORS:
        return False
