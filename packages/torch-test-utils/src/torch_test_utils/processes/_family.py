"""Finds a child and all that descends from it, even after the child has died.

An orphan's parent is init, so parentage is not enough. The child therefore puts a mark on itself that its descendants
inherit. A process group or session would serve as well, but would cut the child off from the terminal (Ctrl-C, Ctrl-Z,
prompts), and any descendant can leave one.
"""

from __future__ import annotations

import os
import secrets
import signal
import sys
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from ._waits import ShutdownWaits

MARK_VARIABLE = "TORCH_TEST_UTILS_FAMILY"
# A mark doubles as a resource limit, so it lies far above any real one.
_LOWEST_MARK = 2**61


@dataclass(eq=False)
class Family:
    """A child and the descendants seen so far. A `psutil.Process` never signals a later owner of its pid."""

    name: str
    waits: ShutdownWaits
    mark: int = field(default_factory=lambda: _LOWEST_MARK + secrets.randbits(60))
    child: psutil.Process | None = None
    # Whether the creator has asked the child to end.
    terminated: bool = False
    members: set[psutil.Process] = field(default_factory=set)
    # The marked members whose parent is gone.
    orphans: set[psutil.Process] = field(default_factory=set)

    def set_child(self, pid: int, *, parent_pid: int) -> None:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.ppid() == parent_pid:  # or else the pid may have a new owner already
                self.child = process
                self.members.add(process)

    def child_is_alive(self) -> bool:
        return self.child is not None and is_alive(self.child)


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    except psutil.Error:
        return False


def join_family(mark: int, parent_pid: int) -> None:
    """Marks the calling process and lets SIGINT reach it. A child does this before it runs the user's code."""
    # A background job of a shell ignores SIGINT, and both ignored and blocked signals are handed down.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT, signal.SIGTERM})

    os.environ[MARK_VARIABLE] = str(mark)
    if sys.platform == "linux":
        # Linux no longer enforces this limit but still hands it down, also where the variable does not show: to a
        # fork that never calls exec, and to a program that is started with an environment of its own.
        with suppress(psutil.Error, OSError, ValueError):
            _, hard = psutil.Process().rlimit(psutil.RLIMIT_LOCKS)
            psutil.Process().rlimit(psutil.RLIMIT_LOCKS, (mark, hard))
    # If the parent died before the mark was set, its watchdog has looked for this process in vain.
    with suppress(psutil.NoSuchProcess):
        if is_alive(psutil.Process(parent_pid)):
            return
    os._exit(1)


def _mark_of(process: psutil.Process) -> int | None:
    if sys.platform == "linux":
        with suppress(psutil.Error, OSError):
            limit, _ = process.rlimit(psutil.RLIMIT_LOCKS)
            if limit >= _LOWEST_MARK:
                return limit
    with suppress(psutil.Error, OSError, KeyError, ValueError):
        return int(process.environ()[MARK_VARIABLE])
    return None


def refresh(families: Iterable[Family]) -> None:
    """Brings the members of the families up to date, in one pass over the system's processes."""
    parents: dict[psutil.Process, int] = {}
    children: defaultdict[int, list[psutil.Process]] = defaultdict(list)
    marked: defaultdict[int | None, set[psutil.Process]] = defaultdict(set)
    for pid in psutil.pids():
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            with process.oneshot():
                # torch's shared-memory manager serves the processes that received a tensor, and ends after them.
                if process.status() == psutil.STATUS_ZOMBIE or process.name().startswith("torch_shm_manag"):
                    continue
                parents[process] = process.ppid()
            children[parents[process]].append(process)
            marked[_mark_of(process)].add(process)

    for family in families:
        members = (family.members & parents.keys()) | marked[family.mark]
        pending = list(members)
        while pending:
            parent = pending.pop()
            for process in children[parent.pid]:
                # Windows keeps the pid of a dead parent, which a younger process may have taken since.
                if process not in members and (sys.platform != "win32" or _is_younger(process, parent)):
                    members.add(process)
                    pending.append(process)
        pids = {process.pid for process in members}
        family.members = members
        family.orphans = {process for process in marked[family.mark] if parents[process] not in pids}


def _is_younger(process: psutil.Process, other: psutil.Process) -> bool:
    try:
        return process.create_time() >= other.create_time()
    except psutil.Error:
        return False
