"""The state of one thread: its regions, its observers, and whether our hooks have to be on.

A *region* is one run of an outermost scope. An *observer*, such as the report, listens to what the scopes do.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch import UntypedStorage

from .._errors import Site
from .._torch.autograd import NO_BACKWARD
from .._torch.dynamo import hidden_from_dynamo
from .._torch.saved_hooks import around_disabling_hooks
from .buffers import BufferTable
from .hook_stack import HookStack
from .observer import Observer
from .region import Region

_T = TypeVar("_T")


class Tracker:
    """Holds one thread's active scope runs (`Region`) and listeners (`Observer`), and removes our hooks after them.

    Invariant: once a scope has installed our saved-tensor hooks, they stay on for as long as the thread has a region or
    an observer. The next call of `settle` after that removes them.
    """

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.hooks = HookStack()
        #: The scope runs that are still open, or whose results are still tracked. The key is `Region.buffers`.
        self.regions: dict[BufferTable, Region] = {}
        #: The run of the outermost scope that is open now, or None outside any scope.
        self.open_region: Region | None = None
        self.observers: list[Observer] = []
        #: The id of the backward pass in which our hooks last unpacked a tensor.
        self.last_backward = NO_BACKWARD
        self._reminders: list[weakref.ref[UntypedStorage]] = []

    def begin_region(self, site: Site, verify: bool) -> Region:
        region = self.open_region = Region(self, site, verify)
        self.regions[region.buffers] = region
        return region

    def end_region(self, last_nodes: list[Any]) -> None:
        """Close `open_region`, if there is one. `last_nodes` are the autograd nodes of results that outlive it."""
        if self.open_region is not None:
            self.open_region.close(last_nodes)
            self.open_region = None

    def release(self, table: BufferTable) -> None:
        """Remove the `Region` that owns `table` from `regions`. Called when none of its results is tracked any more."""
        self.regions.pop(table, None)
        self.settle()

    @contextlib.contextmanager
    def observing(self, observer: Observer) -> Iterator[None]:
        """Send `observer` the events of all scopes that this thread opens within the `with` block."""
        try:
            self.observers.append(observer)
            yield
            self._forget(observer)
        except BaseException:  # see _interrupts.py for why this is not `finally`
            self._forget(observer)
            raise

    def _forget(self, observer: Observer) -> None:
        for observers in [self.observers, *[region.observers for region in list(self.regions.values())]]:
            observers[:] = [other for other in observers if other is not observer]
        self.settle()

    def paused(self, function: Callable[..., _T], *args: Any) -> _T:
        """Call `function` without recording the ops that it runs."""
        region = self.open_region
        if region is None or region.paused:
            return function(*args)
        try:
            region.paused = True
            return function(*args)
        finally:
            region.paused = False

    @hidden_from_dynamo
    def settle(self, _: object = None) -> None:
        """Remove our saved-tensor hooks from torch's stack if no scope or observer needs them any more.

        Removal works only in this tracker's thread and outside backward. So we try it whenever it may have become
        possible, and the call does nothing otherwise.
        """
        if self.hooks.installed and not self.regions and not self.observers and threading.get_ident() == self.thread:
            self.hooks.remove()
            if not self.hooks.installed:
                self._reminders.clear()

    def settle_when_freed(self, storage: UntypedStorage) -> None:
        """Try again to remove our saved-tensor hooks when `storage`, a result that outlives backward, is freed.

        Only this tracker's thread can remove the hooks. If backward ran in another thread, they are still on after it.
        """
        self._reminders.append(weakref.ref(storage, self.settle))

    def backward_began(self) -> None:
        for observer in self.observers:
            observer.backward_began()
        for region in list(self.regions.values()):
            region.backward_began()


class _ThreadEnd:
    """Removes our saved-tensor hooks from a thread that ends while results of its scopes are still alive.

    Otherwise torch's C++ code would free the hooks, which are Python objects, after the thread's Python state is gone.
    """

    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker

    def __del__(self) -> None:
        if self.tracker.hooks.installed and threading.get_ident() == self.tracker.thread:
            self.tracker.hooks.remove()


class _Local(threading.local):
    def __init__(self) -> None:
        self.tracker = Tracker()
        if threading.current_thread() is not threading.main_thread():
            self.end = _ThreadEnd(self.tracker)


_local = _Local()


def this_thread() -> Tracker:
    return _local.tracker


@functools.cache
def yield_to_transforms() -> None:
    """Patch torch, once, so that our saved-tensor hooks are off while torch.func runs. It would raise otherwise."""

    @hidden_from_dynamo
    def before() -> None:
        _local.tracker.hooks.step_aside()

    @hidden_from_dynamo
    def after() -> None:
        _local.tracker.hooks.come_back()
        _local.tracker.settle()

    around_disabling_hooks(before, after)
