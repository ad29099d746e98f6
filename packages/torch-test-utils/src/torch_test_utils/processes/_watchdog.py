"""The watchdog process, which acts where a dead process cannot.

It ends a child's descendants when the child dies, and all children when their creator dies. A thread in the child
could do neither after SIGKILL or a segfault, nor while C code holds the GIL.

The creator writes a line of JSON to the watchdog's standard input before it starts a child, and one with the pid after.
"""

from __future__ import annotations

import json
import logging
import os
import queue
import signal
import sys
import threading
from contextlib import suppress

import psutil

from ._escalation import end_families, logger
from ._family import Family, is_alive
from ._waits import ShutdownWaits

_POLL_INTERVAL = 0.1


def main(creator_pid: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # The creator's logging configuration is out of reach, and its standard error is not ours to write to.
    logger.addHandler(logging.NullHandler())
    for ending in _watch(creator_pid):
        ending.join()
    os._exit(0)  # the reader may still be blocked on standard input


def _watch(creator_pid: int) -> list[threading.Thread]:
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_read, args=(lines,), daemon=True).start()
    creator = None
    with suppress(psutil.NoSuchProcess):
        creator = psutil.Process(creator_pid)
    starting: dict[int, Family] = {}
    running: list[Family] = []
    endings: list[threading.Thread] = []
    while True:
        try:
            line = lines.get(timeout=_POLL_INTERVAL)
        except queue.Empty:
            # The end of the input is not proof enough: a fork made by C code holds the pipe open.
            if creator is None or not is_alive(creator):
                break
        else:
            if not line:
                break
            message = json.loads(line)
            family = Family(message["name"], ShutdownWaits(**message["waits"]), message["mark"])
            if message["starting"]:
                starting[family.mark] = family
            else:
                starting.pop(family.mark, None)
                if message["pid"] is not None:
                    family.set_child(message["pid"], parent_pid=creator_pid)
                running.append(family)
        if bereaved := [family for family in running if not family.child_is_alive()]:
            running = [family for family in running if family not in bereaved]
            endings = [*(ending for ending in endings if ending.is_alive()), _start_ending(bereaved)]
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
