"""Starts a subprocess in such a way that it can later be terminated together with all its descendants."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ._escalation import end_families, wait_for_descendants
from ._family import Family, mark_limit, marked_environment
from ._supervisor import WATCHDOG_DELAY, supervisor
from ._waits import ShutdownWaits, total_wait


class ProcessTree:
    """A subprocess and its descendants, including orphans and processes that have moved to a new session.

    Call `start`, and later `end` or `kill`. If this process dies first, our watchdog process terminates the tree.

    Args:
        name: The name of the tree in log messages.
        waits: How long to wait after each signal.
    """

    def __init__(self, name: str, waits: ShutdownWaits | None = None) -> None:
        self._family = Family(name, waits or ShutdownWaits())
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def mark(self) -> int:
        """The unique random number that all processes in this tree inherit, and by which we find them."""
        return self._family.mark

    def start(
        self, command: Sequence[str | os.PathLike[str]], *, env: Mapping[str, str] | None = None, **options: Any
    ) -> subprocess.Popen[bytes]:
        """Start the program. The arguments are those of `subprocess.Popen`."""
        assert self._process is None, "a tree has one root"
        family = self._family
        environment = marked_environment(os.environ if env is None else env, family.mark)
        with supervisor.starting(family):
            self._process = process = subprocess.Popen(command, env=environment, **options)
            mark_limit(process.pid, family.mark)
            family.set_child(process.pid, parent_pid=os.getpid())
            if options.get("start_new_session") and sys.platform != "win32":
                family.session = process.pid
        return process

    def end(self) -> None:
        """Send SIGINT, SIGTERM and SIGKILL in turn, and return when all processes in the tree are gone."""
        if self._process is not None and self._process.poll() is not None:
            # The program has exited, so the watchdog process is already signalling its descendants. Just wait, because
            # a second SIGINT from us would interrupt their cleanup.
            wait_for_descendants(self._family, total_wait(self._family.waits) + WATCHDOG_DELAY)
        self._finish(kill_at_once=False)

    def kill(self) -> None:
        """Send SIGKILL to the whole tree, and return when it is gone."""
        self._finish(kill_at_once=True)

    def _finish(self, *, kill_at_once: bool) -> None:
        end_families([self._family], kill_at_once=kill_at_once)
        if self._process is not None:
            # If the process survived SIGKILL, end_families has already logged that.
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
        supervisor.forget(self._family)
