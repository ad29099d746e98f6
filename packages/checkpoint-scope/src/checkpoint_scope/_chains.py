"""Freeing a long chain of objects in a loop. Python would free it recursively, and could overflow the C stack."""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from ._torch.dynamo import never_compiled

_T = TypeVar("_T")


class _Freeing(threading.local):
    #: Returns the queue of objects that this thread is freeing in `Link.__del__`, or None. The reference is weak so
    #: that the queue disappears if Ctrl-C interrupts that loop. Otherwise later links would add to a queue that nobody
    #: empties.
    queue: Callable[[], deque[object] | None] = staticmethod(lambda: None)


class Link(list[_T]):
    """A list that frees its items in a loop, to limit the depth of recursion when a chain of objects is freed.

    The first `Link` to be freed starts a loop that frees its items. Any `Link` that is freed as a result only adds its
    items to that loop's queue. So the recursion is no deeper than the longest part of the chain that has no `Link`.
    """

    __slots__ = ()
    # A class attribute, because module globals may already be gone when the interpreter frees a `Link` at exit.
    _freeing = _Freeing()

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
