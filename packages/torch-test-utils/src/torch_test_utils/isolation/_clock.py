"""Tracks the time limits of an isolated test: one from the `isolated` marker, and one from pytest-timeout.

The test's subprocess works out which limit expires first and tells its parent, which kills it at that time.
"""

from __future__ import annotations

import faulthandler
import time
from dataclasses import dataclass
from typing import Literal

from ._channel import Sender

Source = Literal["isolated", "pytest-timeout"]


@dataclass(frozen=True)
class Limit:
    """A time limit, and the marker or plugin that has set it."""

    seconds: float
    source: Source = "isolated"


class Clock:
    def __init__(self, sender: Sender, stack_fd: int) -> None:
        self._sender = sender
        self._stack_fd = stack_fd
        self._running: dict[Source, tuple[float, Limit]] = {}
        self._in_debugger = False
        # Keep the real function now, because a test may replace time.monotonic, as freezegun does.
        self._now = time.monotonic

    def set(self, source: Source, seconds: float | None) -> None:
        """Start the limit of ``source`` anew with ``seconds``, or remove that limit if ``seconds`` is None."""
        self._running.pop(source, None)
        if seconds is not None and not self._in_debugger:
            self._running[source] = self._now() + seconds, Limit(seconds, source)
        self.arm()

    def stop_for_debugger(self) -> None:
        self._in_debugger = True
        self._running.clear()
        self.arm()

    def arm(self) -> None:
        """Tell the parent process how much time is left, and schedule a faulthandler stack dump for when it runs out.

        faulthandler can dump the stacks even while C code holds the GIL. pytest cancels the scheduled dump whenever a
        test phase fails, so call this again after a failure.
        """
        if not self._running:
            faulthandler.cancel_dump_traceback_later()
            self._sender.send("clock", (None, None))
            return
        deadline, limit = min(self._running.values(), key=lambda running: running[0])
        left = max(deadline - self._now(), 0.001)
        faulthandler.dump_traceback_later(left, file=self._stack_fd)
        self._sender.send("clock", (left, limit))
