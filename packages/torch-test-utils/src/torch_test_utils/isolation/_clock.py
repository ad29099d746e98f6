"""The time limits of an isolated test: the marker's and pytest-timeout's.

The child works out which limit runs out first and tells the parent, which ends the child at that time.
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
        """Restarts the limit that `source` has set. With None for `seconds`, removes that limit."""
        self._running.pop(source, None)
        if seconds is not None and not self._in_debugger:
            self._running[source] = self._now() + seconds, Limit(seconds, source)
        self.arm()

    def stop_for_debugger(self) -> None:
        self._in_debugger = True
        self._running.clear()
        self.arm()

    def arm(self) -> None:
        """Tells the parent how much time is left, and has faulthandler write the stacks when it is up.

        faulthandler can do that even while C code holds the GIL. pytest cancels the request at each failure, so it has
        to be repeated then.
        """
        if not self._running:
            faulthandler.cancel_dump_traceback_later()
            self._sender.send("clock", (None, None))
            return
        deadline, limit = min(self._running.values(), key=lambda running: running[0])
        left = max(deadline - self._now(), 0.001)
        faulthandler.dump_traceback_later(left, file=self._stack_fd)
        self._sender.send("clock", (left, limit))
