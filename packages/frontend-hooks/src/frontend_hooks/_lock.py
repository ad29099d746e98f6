"""The global lock that is held while hooks are added or removed. It is never held while hooks run."""

import os
import threading
from collections.abc import Callable


class _Lock:
    """A re-entrant lock that can defer a function until the outermost ``with lock`` block ends.

    The garbage collector can run a finalizer that calls `handle.remove()` at any moment, even while the same thread is
    in the middle of another change to the hooks. That other change may already have read the old list of hooks, and
    would then write the removed hook back. Deferring the removal prevents this.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._depth = 0
        self._postponed: list[Callable[[], None]] = []
        # Acquire the lock before a fork, and release it in both processes afterwards. If another thread held it during
        # the fork, the child could never release it.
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
        """Call `change` with the lock held. If this thread holds it already, wait until just before its release."""
        with self:
            self._postponed.append(change)


lock = _Lock()
