"""Freeing a long chain of objects in a loop. Freed by recursion, it would overflow the C stack."""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from ._torch.dynamo import never_compiled

_T = TypeVar("_T")


class _Freeing(threading.local):
    #: Returns the queue that this thread is emptying, if any. The reference is weak, so that a loop which was
    #: interrupted leaves no queue behind for others to fill.
    queue: Callable[[], deque[object] | None] = staticmethod(lambda: None)


class Link(list[_T]):
    """A list that ends the recursion when it is freed.

    The first link to be freed starts a loop that frees its items. Links that are freed as a result only add their
    items to that loop's queue. So the stack grows no deeper than the longest stretch of the chain without a link.
    """

    __slots__ = ()
    _freeing = _Freeing()  # not a global, since those may be gone when the interpreter frees a link at exit

    @never_compiled
    def __del__(self, make_queue: type[deque[object]] = deque, weakly: type = weakref.ref) -> None:
        queue = self._freeing.queue()
        if queue is not None:
            queue.extend(self)
            return
        queue = make_queue(self)
        self._freeing.queue = weakly(queue)
        self.clear()
        while queue:
            queue.pop()
