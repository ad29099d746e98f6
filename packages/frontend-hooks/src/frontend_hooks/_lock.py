"""The lock that is held to change hooks, and never to run them."""

import os
import threading
from collections.abc import Callable


class _Lock:
    """A re-entrant lock that can put work off until its outermost holder is done.

    A finalizer can call `handle.remove()` at any moment, even while its own thread is in the middle of another change.
    That other change may have read the old hooks already, and would then write the removed hook back.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._depth = 0
        self._postponed: list[Callable[[], None]] = []
        # Hold the lock across a fork. If another thread held it then, nothing in the child could ever release it.
        if hasattr(os, "register_at_fork"):
            release = self._lock.release
            os.register_at_fork(before=self._lock.acquire, after_in_parent=release, after_in_child=release)

    def __enter__(self) -> None:
        self._lock.acquire()
        self._depth += 1

    def __exit__(self, *exc_info: object) -> None:
        try:
            while self._depth == 1 and self._postponed:
                self._postponed.pop(0)()
        finally:
            self._depth -= 1
            self._lock.release()

    def when_free(self, change: Callable[[], None]) -> None:
        """Make a change under the lock: now, or if this thread is in the middle of another, right after that."""
        with self:
            self._postponed.append(change)


lock = _Lock()
