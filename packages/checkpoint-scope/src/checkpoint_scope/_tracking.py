"""Which live storages have a recipe, and for how long."""

import functools
import threading
import weakref
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from torch import Tensor, UntypedStorage, dtype

from . import _compat, _tensors
from ._errors import Site
from ._hook_stack import HookStack
from ._inputs import Input
from ._recipes import Value, inputs_of

if TYPE_CHECKING:
    from ._ledger import Ledger

#: Why a tensor is stored. The report shows these words.
CHANGED = "changed by something that the scope did not record"
THROUGH_FUNCTION = "passed through a custom Function, which may have changed it"
UNINITIALISED = "uninitialised memory that no single op filled"


class Buffer(weakref.ref[UntypedStorage]):
    """A storage made in a scope. Saved tensors refer to this, so like autograd's own they see its last state.

    The reference is to the storage, not to a tensor: it then covers all views, and does not block swap_tensors.
    """

    __slots__ = ("fingerprint", "key", "nbytes", "no_grad", "region", "sealed", "stored", "value", "version", "witness")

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
    #: Of the present value; off the CPU only with verify=True. If `sealed`, it is also compared before each use.
    fingerprint: int | None
    sealed: bool
    #: The dtype of a result that needs no gradient, and a witness of its counter, so that its casts can be found.
    no_grad: tuple[dtype, Tensor] | None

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
        if not storage.resizable() or (self.sealed and _tensors.fingerprint(storage, self.nbytes) != self.fingerprint):
            return CHANGED
        return THROUGH_FUNCTION if _passed_through_function(tensor) else None

    def seal(self, storage: UntypedStorage) -> None:
        """Watch a CPU storage for writes that advance no version counter."""
        if storage.device.type == "cpu" and storage.nbytes() == self.nbytes:  # the program may have freed it
            if self.fingerprint is None:
                self.fingerprint = _tensors.fingerprint(storage, self.nbytes)
            self.sealed = True

    def store(self, storage: UntypedStorage, reason: str) -> None:
        """Give up the recipe. Tensors that were saved by it now keep the storage, as autograd's would."""
        self.stored, self.value, self.region.newest = storage, None, None
        self.region.note_stored(storage, reason)
        self.untrack()

    @_compat.hidden_from_dynamo
    def untrack(self) -> None:
        """From now on, treat the storage like any outside tensor."""
        region, key = self.region, self.key
        if region.buffers.get(key) is self:
            BUFFERS.pop(key, None)
            region.buffers.pop(key, None)
            if not region.is_open and not region.buffers:
                region.tracker.release(region)


def _passed_through_function(tensor: Tensor) -> bool:
    """Whether a custom Function returned its input, as fused kernels and all-reduces that work in place do."""
    root = _compat.root_of(tensor)
    if root is tensor or not tensor.requires_grad:
        return False
    try:
        last, node = root.grad_fn, _compat.node_of_view(tensor)
    except RuntimeError:  # a view that autograd will refuse; leave the error to it
        return True
    while node is not None and node is not last:
        if isinstance(node, _compat.CustomNode):
            return True
        node = node.next_functions[0][0] if node.next_functions else None
    return False


#: The tracked buffers of all threads, by the id of their storage.
BUFFERS: dict[int, Buffer] = {}


class Lease:
    """Held by a region's autograd graph. When that goes, surviving results stop keeping inputs alive."""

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
        #: The number of the first autograd node made after it closed.
        self.closed_at = 0
        self.buffers: dict[int, Buffer] = {}
        self.inputs: dict[Hashable, weakref.ref[Input]] = {}
        #: The saved tensors that were dropped.
        self.slots: list[weakref.ref[Any]] = []
        self.lease: weakref.ref[Lease] | None = None
        #: The result of the latest op, and its buffer if nothing can have happened to that yet.
        self.last: Any = None
        self.newest: Buffer | None = None
        #: Whether a result is known to be waiting for its consumer, which spares it one unrelated backward pass.
        self.awaited = False
        #: Advances whenever inputs have to be claimed anew.
        self.epoch = 0
        #: For each CUDA device, the one stream on which backward may recompute.
        self.streams: dict[int, int] = {}
        #: Backward has a thread for each device.
        self.lock = threading.RLock()
        tracker.regions.add(self)

    def track(self, storage: UntypedStorage, nbytes: int, value: Value | None) -> Buffer:
        buffer = Buffer(storage, Buffer.untrack)
        buffer.region, buffer.value, buffer.nbytes = self, value, nbytes
        buffer.stored = buffer.witness = buffer.fingerprint = buffer.no_grad = None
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

    def close(self, awaited: list[Any]) -> None:
        """End the recording. Live results stay tracked for later consumers; `awaited` has the nodes of some."""
        self.is_open, self.awaited = False, bool(awaited)
        self.closed_at = _compat.next_node_number()
        self.epoch += 1
        sizes = []
        for buffer, storage in self.survivors():
            buffer.seal(storage)
            sizes.append(buffer.nbytes)
        if not sizes:
            self.tracker.release(self)
        else:  # they may never be saved: a logged metric must not pin its batch
            has_graph = awaited or (self.lease is not None and self.lease() is not None)  # its end loosens the rest
            self.loosen_inputs(larger_than=sum(sizes) if has_graph else min(sizes) - 1)
        for node in awaited:
            node.metadata[Lease] = self.take_lease()

    def end_recipes(self) -> None:
        """Stop tracking the results, so that those that outlive a training step pin nothing."""
        for buffer, storage in self.survivors():
            self.tracker.stragglers.append(weakref.ref(storage, self.tracker.settle))
            buffer.untrack()

    def loosen_inputs(self, larger_than: int) -> None:
        """Stop keeping alive the large inputs that no saved tensor needs so far."""
        self.epoch += 1
        inputs = (reference() for reference in list(self.inputs.values()))
        large = {held for held in inputs if held is not None and held.nbytes > larger_than}
        if self.awaited and larger_than:  # the graph keeps them anyway
            large = {held for held in large if not held.is_weight}
        if large:
            large.difference_update(inputs_of(value for _, value in self.saved_values()))
            for held in large:
                held.loosen()

    def saved_values(self) -> list[tuple[Any, Value]]:
        """Each live slot that has a recipe, and the value that it stands for."""
        slots = (reference() for reference in self.slots)
        return [(slot, slot.buffer.value) for slot in slots if slot is not None and slot.buffer.value is not None]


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
        #: Results that outlived backward. Their end is one more chance to settle on the owning thread.
        self.stragglers: list[weakref.ref[UntypedStorage]] = []

    def release(self, region: Region) -> None:
        self.regions.discard(region)
        self.settle()

    @_compat.hidden_from_dynamo
    def settle(self, _: object = None) -> None:
        """Take our hooks off if nothing needs them. Only the owning thread can, so all likely moments call this."""
        needed = self.regions or self.ledger is not None
        if self.hooks.installed and not needed and threading.get_ident() == self.thread:
            self.hooks.remove()
            if not self.hooks.installed:
                self.stragglers.clear()

    def backward_began(self) -> None:
        if self.ledger is not None:
            self.ledger.settle()
        for region in list(self.regions):
            if not region.awaited:
                region.end_recipes()
            region.awaited = False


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


@functools.cache
def yield_to_transforms() -> None:
    """From now on, take our hooks off for as long as torch.func runs, instead of making it raise."""

    @_compat.hidden_from_dynamo
    def before() -> None:
        _local.tracker.hooks.step_aside()

    @_compat.hidden_from_dynamo
    def after() -> None:
        _local.tracker.hooks.come_back()
        _local.tracker.settle()

    _compat.around_disabling_hooks(before, after)
