"""Which live storages have a recipe, and for how long."""

import threading
import weakref
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from torch import Tensor, UntypedStorage

from . import _compat, _tensors
from ._errors import Site
from ._hook_stack import HookStack
from ._inputs import Input
from ._recipes import Value

if TYPE_CHECKING:
    from ._ledger import Ledger

#: Why a tensor is stored. The report shows these words.
CHANGED = "changed by something that the scope did not record"
UNINITIALISED = "uninitialised memory that no single op filled"


class Buffer(weakref.ref[UntypedStorage]):
    """A storage made in a scope. Saved tensors refer to this, so like autograd's own they see its last state.

    The reference is to the storage, not to a tensor: it then covers all views, and does not block swap_tensors.
    """

    __slots__ = ("fingerprint", "key", "nbytes", "region", "sealed", "stored", "value", "version", "witness")

    region: "Region"
    key: int
    nbytes: int
    #: None while the memory is uninitialised, and once it is stored.
    value: Value | None
    #: The storage itself, once it has been decided to store it.
    stored: UntypedStorage | None
    #: What the version counter reads after the recorded writes, and a witness of the counter that they advanced.
    version: int
    witness: Tensor | None
    #: Of the present value, on the CPU. If `sealed`, it is compared before each use and not only after a replay.
    fingerprint: int | None
    sealed: bool

    def doubt(self, tensor: Tensor, storage: UntypedStorage) -> str | None:
        """Why the recipe may not describe what `tensor`, a view of the storage, holds now."""
        if self.value is None:
            return UNINITIALISED
        version = self.version
        if _compat.version_of(tensor) != version or storage.nbytes() != self.nbytes:
            return CHANGED
        witness = self.witness
        if witness is not None:
            if _compat.version_of(witness) != version:
                return CHANGED
            # Aliases from .data or unsafe_chunk count apart, and could reach the same number by other writes.
            if version and tensor.requires_grad and not _tensors.share_counter(witness, tensor):
                return CHANGED
        # numpy() marks a storage as not resizable.
        if not storage.resizable() or (self.sealed and _tensors.fingerprint(storage) != self.fingerprint):
            return CHANGED
        return None

    def seal(self, storage: UntypedStorage) -> None:
        """Watch a CPU storage for writes that advance no version counter."""
        if storage.device.type == "cpu":
            if self.fingerprint is None:
                self.fingerprint = _tensors.fingerprint(storage)
            self.sealed = True

    def store(self, storage: UntypedStorage, reason: str) -> None:
        """Give up the recipe. Tensors that were saved by it now keep the storage, as autograd's would."""
        self.stored, self.value = storage, None
        self.region.note_stored(storage, reason)
        self.untrack()

    def untrack(self) -> None:
        """From now on, treat the storage like any outside tensor."""
        region = self.region
        if region.buffers.get(self.key) is self:
            BUFFERS.pop(self.key, None)
            region.buffers.pop(self.key, None)
            if not region.buffers and not region.is_open:
                region.tracker.release(region)


#: The tracked buffers of all threads, by the id of their storage.
BUFFERS: dict[int, Buffer] = {}


@_compat.hidden_from_dynamo
def _storage_freed(buffer: Buffer) -> None:
    buffer.untrack()


class Lease:
    """Shared by a region's saved tensors. When the last goes, surviving results stop keeping inputs alive."""

    __slots__ = ("__weakref__", "region")

    def __init__(self, region: "Region") -> None:
        self.region = region

    @_compat.hidden_from_dynamo
    def __del__(self) -> None:
        region = self.region
        if not region.is_open:
            if region.survivors():
                region.loosen_inputs(larger_than=0)
            region.tracker.settle()


class Region:
    """What one outermost scope has recorded."""

    def __init__(self, tracker: "Tracker", site: Site, verify: bool) -> None:
        self.tracker, self.site, self.verify = tracker, site, verify
        self.ledger = tracker.ledger
        self.is_open = True
        self.buffers: dict[int, Buffer] = {}
        self.inputs: dict[Hashable, weakref.ref[Input]] = {}
        #: The saved tensors that were dropped.
        self.slots: list[weakref.ref[Any]] = []
        self.lease: weakref.ref[Lease] | None = None
        #: Advances whenever inputs have to be claimed anew.
        self.epoch = 0
        #: For each CUDA device, the one stream on which backward may recompute.
        self.streams: dict[int, int] = {}
        #: Backward has a thread for each device.
        self.lock = threading.RLock()
        tracker.regions.add(self)

    def track(self, storage: UntypedStorage, value: Value | None) -> Buffer:
        buffer = Buffer(storage, _storage_freed)
        buffer.region, buffer.value, buffer.nbytes = self, value, storage.nbytes()
        buffer.stored = buffer.witness = buffer.fingerprint = None
        buffer.version, buffer.sealed = 0, False
        buffer.key = key = id(storage)
        BUFFERS[key] = self.buffers[key] = buffer
        return buffer

    def take_lease(self) -> Lease:
        lease = None if self.lease is None else self.lease()
        if lease is None:
            lease = Lease(self)
            self.lease = weakref.ref(lease)
        return lease

    def note_stored(self, storage: UntypedStorage, reason: str) -> None:
        if self.ledger is not None:
            self.ledger.stored(self.site, storage, reason)

    def survivors(self) -> list[tuple[Buffer, UntypedStorage]]:
        """The tracked storages. Forgets those that were freed without a callback, which `revive` explains."""
        found = []
        for buffer in list(self.buffers.values()):
            if (storage := _compat.revive(buffer)) is None:
                buffer.untrack()
            else:
                found.append((buffer, storage))
        return found

    def close(self) -> None:
        """End the recording. The results that are still alive stay tracked, for consumers after the scope."""
        self.is_open = False
        self.epoch += 1
        for buffer, storage in self.survivors():
            buffer.seal(storage)
        if not self.buffers:
            self.tracker.release(self)
        elif self.lease is None or self.lease() is None:
            # Nothing is saved yet, and perhaps nothing will be: a logged metric must not pin its batch.
            self.loosen_inputs(larger_than=sum(buffer.nbytes for buffer in list(self.buffers.values())))

    def loosen_inputs(self, larger_than: int) -> None:
        self.epoch += 1
        for reference in list(self.inputs.values()):
            if (held := reference()) is not None and held.nbytes > larger_than:
                held.loosen()


class Tracker:
    """One thread's regions. Our hooks are on its stack for as long as it has any."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.hooks = HookStack()
        #: Those that are open or have tracked results.
        self.regions: set[Region] = set()
        #: The recorder of the open scope.
        self.recorder: Any = None
        #: Set while ops run on our behalf, which are not to be recorded.
        self.paused = False
        self.ledger: Ledger | None = None
        self.last_backward = _compat.NO_BACKWARD
        self._stragglers: list[weakref.ref[UntypedStorage]] = []

    def release(self, region: Region) -> None:
        self.regions.discard(region)
        self.settle()

    @_compat.hidden_from_dynamo
    def settle(self, _: object = None) -> None:
        """Take our hooks off if nothing needs them. Only the owning thread can, so all likely moments call this."""
        if self.hooks.installed and not self.regions and threading.get_ident() == self.thread:
            self.hooks.remove()
            if not self.hooks.installed:
                self._stragglers.clear()

    def end_recipes(self) -> None:
        """Stop tracking all results, so that those that outlive a training step pin nothing."""
        if self.ledger is not None:
            self.ledger.settle()
        for region in list(self.regions):
            for buffer, storage in region.survivors():
                self._stragglers.append(weakref.ref(storage, self.settle))
                buffer.untrack()


class _ThreadEnd:
    """Takes our hooks off a thread that ends while results live on. C++ would free them after Python has left it."""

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
