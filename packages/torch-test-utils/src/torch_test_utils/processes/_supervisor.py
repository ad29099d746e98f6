"""Keeps track of this process's children, reports each to the watchdog process, and terminates them at exit."""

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
# The extra seconds that we allow for the watchdog process to start and notice a death, on a busy machine.
WATCHDOG_DELAY = 10.0


class Supervisor:
    """Holds the pipe to the watchdog, and a `Family` (a child and its descendants) for each child of this process.

    Each process has one supervisor.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._families: list[Family] = []
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._longest_wait = 0.0

    @contextmanager
    def starting(self, family: Family) -> Iterator[None]:
        """Return a context manager to wrap around the code that starts a child and calls `family.set_child`.

        The watchdog is told the family's mark (the number that identifies its processes) before the child exists. So it
        can find the child even if this process dies inside the ``with`` block.
        """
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
        """Terminate the children that are still alive. Call this only while the interpreter is exiting."""
        _expect_deaths()
        families = [family for family in self._families if family.terminated or not only_terminated]
        end_families(family for family in families if family.child_is_alive())

    def _start_watchdog(self) -> None:
        self._close_pipe()
        executable = os.fsdecode(multiprocessing.spawn.get_executable())
        search_path = [os.path.abspath(entry) for entry in sys.path]
        self._watchdog = subprocess.Popen(
            [executable, "-c", _WATCHDOG_PROGRAM, WATCHDOG_ARGUMENT, str(os.getpid()), *search_path],
            # Run in the root folder, so that the watchdog never keeps a folder from being deleted or unmounted.
            cwd=os.path.abspath(os.sep),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            # Signals for our whole process group, such as Ctrl-C, must not reach the watchdog.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        # Use a multiprocessing finalizer, which runs after open pools are closed and before children are joined. A
        # plain atexit handler guarantees neither. It could run while a Pool is still replacing the workers that we
        # terminate. And up to Python 3.12, a spawned process joins its children before any atexit handler runs
        # (python/cpython#114220).
        multiprocessing.util.Finalize(None, self._shut_down, exitpriority=0)
        # If an earlier watchdog was killed, tell the new one about the existing children.
        for family in self._families:
            self._announce(family, starting=False)

    def _announce(self, family: Family, *, starting: bool) -> None:
        pid = family.child.pid if family.child else None
        message = {"name": family.name, "waits": asdict(family.waits), "mark": family.mark, "session": family.session}
        assert self._watchdog is not None and self._watchdog.stdin is not None
        try:
            self._watchdog.stdin.write(json.dumps({**message, "starting": starting, "pid": pid}).encode() + b"\n")
        except (OSError, ValueError):
            logger.warning("The watchdog is gone, so %s may outlive this process", family.name)

    def _close_pipe(self) -> None:
        if self._watchdog is not None and self._watchdog.stdin is not None:
            self._watchdog.stdin.close()

    def _shut_down(self) -> None:
        # On Ctrl-C, `end_children` kills the children at once and raises KeyboardInterrupt again. Suppress that, so
        # that Python goes on with its other exit handlers.
        with suppress(KeyboardInterrupt, subprocess.TimeoutExpired):
            self.end_children()
            self._close_pipe()
            if self._watchdog is not None:
                self._watchdog.wait(self._longest_wait + WATCHDOG_DELAY)

    def _reset_in_fork(self) -> None:
        self._close_pipe()
        if self._watchdog is not None:
            # The watchdog is not a child of this forked process. Mark it as exited, so that Popen does not wait or
            # warn.
            self._watchdog.returncode = 0
        self._lock = threading.RLock()
        self._families = []
        self._watchdog = None


def _expect_deaths() -> None:
    """Silence DataLoader's SIGCHLD handler, which would raise RuntimeError in our code when we terminate its
    workers.
    """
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
