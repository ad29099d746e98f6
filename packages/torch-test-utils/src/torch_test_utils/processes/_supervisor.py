"""What a process keeps about the children that it created: their families, and its watchdog."""

from __future__ import annotations

import json
import multiprocessing.spawn
import multiprocessing.util
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from types import FrameType

from ._escalation import WATCHDOG_ARGUMENT, end_families, logger
from ._family import Family
from ._waits import total_wait

_WATCHDOG_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from torch_test_utils.processes._watchdog import main; main(int(sys.argv[2]))"
)
# Time for the watchdog to start and to notice a death, on a busy machine.
WATCHDOG_DELAY = 10.0


class Supervisor:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._families: list[Family] = []
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._longest_wait = 0.0

    @contextmanager
    def starting(self, family: Family) -> Iterator[None]:
        """Watches over the child that the block starts and hands to `family.set_child`."""
        with self._lock:
            self._families = [known for known in self._families if known.child_is_alive()]
            self._longest_wait = max(self._longest_wait, total_wait(family.waits))
            if self._watchdog is None or self._watchdog.poll() is not None:
                self._start_watchdog()
            self._announce(family, starting=True)
        try:
            yield
        finally:
            with self._lock:
                self._families.append(family)
                self._announce(family, starting=False)

    def forget(self, family: Family) -> None:
        with self._lock:
            self._families = [known for known in self._families if known is not family]

    def end_children(self, *, only_terminated: bool = False) -> None:
        """For use while the interpreter exits."""
        _expect_deaths()
        families = [family for family in self._families if family.terminated or not only_terminated]
        end_families(family for family in families if family.child_is_alive())

    def _start_watchdog(self) -> None:
        self._close_pipe()
        executable = os.fsdecode(multiprocessing.spawn.get_executable())
        search_path = [os.path.abspath(entry) for entry in sys.path]
        self._watchdog = subprocess.Popen(
            [executable, "-c", _WATCHDOG_PROGRAM, WATCHDOG_ARGUMENT, str(os.getpid()), *search_path],
            cwd=os.path.abspath(os.sep),  # keeps no folder from being deleted or unmounted
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            # What is sent to the whole job must not reach it.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        # multiprocessing runs this from atexit or, in a child up to Python 3.12, before it. A plain atexit handler
        # would be too late in such a child, and elsewhere too early: a Pool still open would replace its workers.
        multiprocessing.util.Finalize(None, self._shut_down, exitpriority=0)
        for family in self._families:  # left by a watchdog that was killed
            self._announce(family, starting=False)

    def _announce(self, family: Family, *, starting: bool) -> None:
        pid = family.child.pid if family.child else None
        message = {"name": family.name, "waits": asdict(family.waits), "mark": family.mark}
        assert self._watchdog is not None and self._watchdog.stdin is not None
        try:
            self._watchdog.stdin.write(json.dumps({**message, "starting": starting, "pid": pid}).encode() + b"\n")
        except (OSError, ValueError):
            logger.warning("The watchdog is gone, so %s may outlive this process", family.name)

    def _close_pipe(self) -> None:
        if self._watchdog is not None and self._watchdog.stdin is not None:
            self._watchdog.stdin.close()

    def _shut_down(self) -> None:
        # After another Ctrl-C the children have been killed, and the rest of the exit should go on.
        with suppress(KeyboardInterrupt, subprocess.TimeoutExpired):
            self.end_children()
            self._close_pipe()
            if self._watchdog is not None:
                self._watchdog.wait(self._longest_wait + WATCHDOG_DELAY)

    def _reset_in_fork(self) -> None:
        self._close_pipe()
        if self._watchdog is not None:
            self._watchdog.returncode = 0  # not this process's child, so nothing to wait for or to warn about
        self._lock = threading.RLock()
        self._families = []
        self._watchdog = None


def _expect_deaths() -> None:
    """Disarms a DataLoader's SIGCHLD handler, which raises in the main thread, wherever it is, when a worker dies."""
    if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
        return
    handler = signal.getsignal(signal.SIGCHLD)
    if callable(handler):

        def quiet_handler(number: int, frame: FrameType | None) -> None:
            with suppress(RuntimeError):
                handler(number, frame)

        signal.signal(signal.SIGCHLD, quiet_handler)


supervisor = Supervisor()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=supervisor._reset_in_fork)
