"""The watchdog: a small process that cleans up after processes that have died.

The process that starts children, called the *creator* here, also starts one watchdog. When a child dies, the watchdog
ends that child's descendants. When the creator dies, it ends all the children. A thread could not do this job: it dies
with its process on SIGKILL or a segfault, and cannot run while C code holds the GIL.

For each child, the creator writes two lines of JSON to the watchdog's standard input: one before it starts the child,
and one with the child's pid afterwards.
"""

from __future__ import annotations

import json
import logging
import os
import queue
import signal
import sys
import threading
import time
from contextlib import suppress

import psutil

from ._escalation import end_families, logger
from ._family import Family, is_alive, marks_can_be_hidden, refresh
from ._waits import ShutdownWaits

_POLL_INTERVAL = 0.1
_CENSUS_INTERVAL = 0.5


def main(creator_pid: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # Keep the watchdog silent. Without a handler, logging would print warnings to the stderr of the program that we
    # watch.
    logger.addHandler(logging.NullHandler())
    for ending in _watch(creator_pid):
        ending.join()
    os._exit(0)  # Skip the normal shutdown, since the reader thread may still be blocked on stdin.


def _watch(creator_pid: int) -> list[threading.Thread]:
    """Watch the children of the process ``creator_pid`` until it dies.

    Return the threads that are still killing them.
    """
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_read, args=(lines,), daemon=True).start()
    creator = None
    with suppress(psutil.NoSuchProcess):
        creator = psutil.Process(creator_pid)
    starting: dict[int, Family] = {}
    running: list[Family] = []
    endings: list[threading.Thread] = []
    next_census = 0.0
    while True:
        try:
            line = lines.get(timeout=_POLL_INTERVAL)
        except queue.Empty:
            # Check directly whether the watched process is alive. Its pipe may stay open after it dies, if a fork made
            # by C code has inherited the pipe.
            if creator is None or not is_alive(creator):
                break
        else:
            if not line:
                break
            message = json.loads(line)
            family = Family(message["name"], ShutdownWaits(**message["waits"]), message["mark"])
            family.session = message["session"]
            if message["starting"]:
                starting[family.mark] = family
            else:
                starting.pop(family.mark, None)
                if message["pid"] is not None:
                    family.set_child(message["pid"], parent_pid=creator_pid)
                running.append(family)
        if running and marks_can_be_hidden() and time.monotonic() >= next_census:
            # On macOS we may be unable to read a descendant's mark, and can then find it only while its parent is
            # alive. So scan regularly; `refresh` remembers the descendants that it has found.
            refresh(running)
            next_census = time.monotonic() + _CENSUS_INTERVAL
        if childless := [family for family in running if not family.child_is_alive()]:
            running = [family for family in running if family not in childless]
            endings = [*(ending for ending in endings if ending.is_alive()), _start_ending(childless)]
    return [*endings, _start_ending([*running, *starting.values()])]


def _read(lines: queue.SimpleQueue[bytes]) -> None:
    with suppress(OSError):
        for line in sys.stdin.buffer:
            if line.endswith(b"\n"):
                lines.put(line)
    lines.put(b"")


def _start_ending(families: list[Family]) -> threading.Thread:
    thread = threading.Thread(target=end_families, args=(families,), kwargs={"interrupt_orphans": True})
    thread.start()
    return thread
