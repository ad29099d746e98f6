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
    """One thread's regions and observers.

    Invariant: once a scope has put our hooks on the thread's stack, they stay for as long as the thread has a region
    or an observer. The next `settle` after that takes them off.
    """

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.hooks = HookStack()
        #: The regions that are open or have tracked results, by their table of buffers.
        self.regions: dict[BufferTable, Region] = {}
        #: The region of the open scope.
        self.open_region: Region | None = None
        self.observers: list[Observer] = []
        #: The backward pass in which our hooks last unpacked a tensor.
        self.last_backward = NO_BACKWARD
        self._reminders: list[weakref.ref[UntypedStorage]] = []

    def begin_region(self, site: Site, verify: bool) -> Region:
        region = self.open_region = Region(self, site, verify)
        self.regions[region.buffers] = region
        return region

    def end_region(self, last_nodes: list[Any]) -> None:
        """Close the open region, if there is one."""
        if self.open_region is not None:
            self.open_region.close(last_nodes)
            self.open_region = None

    def release(self, table: BufferTable) -> None:
        """Forget the region of this table, which has no tracked results any more."""
        self.regions.pop(table, None)
        self.settle()

    @contextlib.contextmanager
    def observing(self, observer: Observer) -> Iterator[None]:
        """Tell `observer` about the scopes that this thread opens in the block."""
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
        """Take our hooks off if nothing needs them.

        That is possible only in the owning thread and outside backward. So this is called at every likely moment.
        """
        if self.hooks.installed and not self.regions and not self.observers and threading.get_ident() == self.thread:
            self.hooks.remove()
            if not self.hooks.installed:
                self._reminders.clear()

    def settle_when_freed(self, storage: UntypedStorage) -> None:
        """Try again to take our hooks off when `storage`, a result that outlives backward, is freed.

        Only this tracker's thread can take them off. If backward ran in another thread, the tracker's thread has had no
        chance to do that yet.
        """
        self._reminders.append(weakref.ref(storage, self.settle))

    def backward_began(self) -> None:
        for observer in self.observers:
            observer.backward_began()
        for region in list(self.regions.values()):
            region.backward_began()


class _ThreadEnd:
    """Takes our hooks off a thread that ends while results of its scopes are still alive.

    Otherwise C++ would free the hooks after Python has left the thread.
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
    """From now on, take our hooks off for as long as torch.func runs, instead of making it raise."""

    @hidden_from_dynamo
    def before() -> None:
        _local.tracker.hooks.step_aside()

    @hidden_from_dynamo
    def after() -> None:
        _local.tracker.hooks.come_back()
        _local.tracker.settle()

    around_disabling_hooks(before, after)
