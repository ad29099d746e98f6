"""What one outermost scope has recorded, and for how long its recipes keep their inputs alive.

A *recipe* is the recorded ops that recompute a tensor, and its *inputs* are the tensors that it starts from. A *slot*
is what autograd holds in place of a dropped tensor.

Holding every input for as long as any result lives would be a leak: a logged metric would pin its batch. So an input is
held while the scope is open, and afterwards by these rules:

1. An input that the recipe of a saved tensor needs is held until that recipe has run or is freed.
2. A result that outlives the scope may yet be saved. Its other inputs are held only if that is cheap (`close`), and no
   longer than the scope's autograd graph lives (`Lease`). Otherwise they are *loose*: we refer to them only weakly, so
   they are usable only if the program keeps them.
3. Once backward has used the scope, the surviving results are no longer tracked, and so hold nothing (`end_recipes`).
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Protocol

from torch import Tensor, UntypedStorage

from .. import _reasons, _tensors
from .._errors import Site
from .._graph.inputs import Input
from .._graph.recipes import Value, inputs_of
from .._torch.dynamo import hidden_from_dynamo
from .._torch.nodes import next_node_number
from .._torch.tensors import identity_of, is_lazy_zero, revive, root_of, stream_of
from . import pins
from .buffers import Buffer, BufferTable
from .observer import Dropped, Observer


class Owner(Protocol):
    """What a region needs of its thread's `Tracker`."""

    observers: list[Observer]

    def release(self, table: BufferTable) -> None: ...

    def settle(self) -> None: ...

    def settle_when_freed(self, storage: UntypedStorage) -> None: ...


class Slot(Dropped, Protocol):
    """What a region needs of its slots."""

    def outlive_scope(self) -> Buffer | None: ...


class Lease:
    """Tells a region when its autograd graph is freed. Only the region's slots and last autograd nodes hold it."""

    __slots__ = ("__weakref__", "region")

    def __init__(self, region: "Region") -> None:
        self.region = region

    @hidden_from_dynamo
    def __del__(self) -> None:
        if hasattr(self, "region"):  # Ctrl-C may have come before `__init__` set it
            self.region.graph_freed()


class Region:
    """One run of an outermost scope, from its opening until the last of its recipes is gone."""

    def __init__(self, owner: Owner, site: Site, verify: bool) -> None:
        self.site, self.verify, self._owner = site, verify, owner
        #: The observers that were observing when the region opened, and still are.
        self.observers = list(owner.observers)
        self.buffers = BufferTable(site, self.observers, owner.release)
        #: The result of the latest op of the open scope. Only the recorder changes it and `latest_buffer`.
        self.latest_result: Any = None
        #: The buffer of `latest_result`. It is set only if that result covers the whole storage, as a simple op
        #: returned it, and no op has run since, not even a view. No alias of the result can exist then, so if its
        #: version is still 0, the check for unrecorded changes (`Buffer.doubt`) can be skipped.
        self.latest_buffer: Buffer | None = None
        #: Set, by `Tracker.paused`, while ops run on our own behalf. Those are not recorded.
        self.paused = False
        #: The number of the first autograd node that was made after the scope closed.
        self.closed_at = 0
        #: Advances whenever an input may have changed or become loose, so that `claim_inputs` looks at them again.
        self.epoch = 0
        #: Held during a replay, since backward has a thread for each device.
        self.lock = threading.RLock()
        #: The results that `keep=` has stored and autograd has not saved so far, by the id of their storage.
        self.kept: dict[int, weakref.ref[UntypedStorage]] = {}
        #: The ids of all storages that inputs have been on.
        self.input_storages: set[int] = set()
        self._inputs: dict[Hashable, weakref.ref[Input]] = {}
        #: The slots of the dropped tensors. Each holds the region's `Lease`.
        self.dropped: list[weakref.ref[Slot]] = []
        self.lease: Callable[[], Lease | None] = type(None)
        #: Set if a result that needs a gradient outlived the scope, so that an op which saves it may still follow.
        self._expects_consumer = False
        #: For each CUDA device, the one stream on which backward may recompute.
        self._streams: dict[int, int] = {}

    def input_for(self, tensor: Tensor, storage: UntypedStorage) -> Input | None:
        """The input that stands for the present value of `tensor`. None if a recipe cannot start from such a tensor."""
        if tensor.is_nested:
            return None
        geometry = _tensors.geometry_of(tensor)
        root = root_of(tensor)
        key = (id(storage), identity_of(root), geometry)
        reference = self._inputs.get(key)
        held = None if reference is None else reference()
        if held is not None:
            if held.still_is(tensor, storage):
                return held
            self._inputs[key, id(held)] = weakref.ref(held)  # `_loosen` must still find the input for the older value
        if not _tensors.is_ordinary(tensor) or tensor.is_inference() or is_lazy_zero(tensor):
            return None
        held = Input(tensor, root, storage, geometry, self.buffers.is_careful)
        self._inputs[key] = weakref.ref(held)
        self.input_storages.add(key[0])
        for observer in self.observers:
            observer.input_read(tensor, storage)
            if not observer.needs_backward:
                held.loosen()
        return held

    def saved_values(self) -> list[tuple[Dropped, Value]]:
        """Each live slot that has a recipe, and the value that it stands for."""
        slots = [slot for reference in self.dropped if (slot := reference()) is not None]
        return [(slot, value) for slot in slots if (value := slot.value()) is not None]

    def is_on_first_stream(self, tensor: Tensor) -> bool:
        """Whether a CUDA tensor is saved on the same stream as the first that this region saved on its device."""
        stream = stream_of(tensor)
        return self._streams.setdefault(tensor.get_device(), stream) == stream

    def release_pins(self) -> None:
        """Just before closing: free the kept results that cost as much to hold as the tensors made from them."""
        if self.kept:
            kept, self.kept = self.kept, {}
            pins.release(kept.values(), {value for _, value in self.saved_values()}, self.buffers)

    def close(self, last_nodes: list[Any]) -> None:
        """End the recording. `last_nodes` are autograd nodes of results that outlive the scope. Safe to repeat."""
        self.closed_at = next_node_number()
        self._expects_consumer |= bool(last_nodes)
        self.epoch += 1
        self.buffers.stop_putting_off_witnesses()
        self._watch_survivors()
        sizes = self.buffers.close()
        for node in last_nodes:
            node.metadata[Lease] = self.take_lease()
        if not sizes:
            return
        if self.lease() is None:
            # No graph will tell us when to let go. Hold only inputs that are smaller than every surviving result.
            smallest = min(sizes)
            self._loosen(held for held in self._live_inputs() if held.nbytes >= smallest)
        else:
            # Until the graph goes, hold what is no larger than the possible saving, and weights, which cost nothing.
            saving, spares_weights = sum(sizes), self._expects_consumer
            large = (held for held in self._live_inputs() if held.nbytes > saving)
            self._loosen(held for held in large if not (spares_weights and held.is_weight))

    def backward_began(self) -> None:
        """End the recipes because a backward pass has begun, perhaps that of another graph.

        If a later op may still save one of its results, the region keeps its recipes through one such pass. A GAN, for
        example, runs the discriminator's backward between the generator's scope and the op that saves the generator's
        output.
        """
        if not self._expects_consumer:
            self.end_recipes()
        self._expects_consumer = False

    def end_recipes(self) -> None:
        """Stop tracking the results, so that those that outlive a training step hold no inputs. Slots keep recipes."""
        for _, storage in self.buffers.survivors():
            self._owner.settle_when_freed(storage)
            self.buffers.untrack(id(storage))

    def graph_freed(self) -> None:
        if not self.buffers.is_open:
            if self.buffers.survivors():
                self._loosen(self._live_inputs())
            self._owner.settle()

    def _watch_survivors(self) -> None:
        """Put a `Watch` on each dropped tensor that the program still has, and store those that cannot be watched."""
        if all(buffer.fingerprint is None for buffer, _ in self.buffers.survivors()):  # autograd has saved none
            return
        slots = [slot for reference in self.dropped if (slot := reference()) is not None]
        for buffer in [slot.outlive_scope() for slot in slots]:
            if buffer is not None and not buffer.is_watched and (storage := revive(buffer)) is not None:
                buffer.store(storage, _reasons.UNWATCHED)

    def take_lease(self) -> Lease:
        lease = self.lease()
        if lease is None:
            lease = Lease(self)
            self.lease = weakref.ref(lease)
        return lease

    def _live_inputs(self) -> list[Input]:
        return [held for reference in list(self._inputs.values()) if (held := reference()) is not None]

    def _loosen(self, candidates: Iterable[Input]) -> None:
        """Keep only a weak reference to each of these inputs, unless a saved tensor needs it."""
        self.epoch += 1
        unneeded = set(candidates)
        if unneeded:
            unneeded.difference_update(inputs_of(value for _, value in self.saved_values()))
            for held in unneeded:
                held.loosen()
