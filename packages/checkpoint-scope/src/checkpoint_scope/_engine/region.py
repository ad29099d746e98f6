"""The state of one run of an outermost scope, and the rules for how long it keeps input tensors alive.

The *inputs* are the tensors from outside the scope that recomputation starts from. Holding every input for as long as
any result lives would leak memory: a logged metric would keep its whole batch alive. So we hold all inputs while the
scope is open, and afterwards follow these rules:

1. An input that is needed to recompute a saved tensor is held until that tensor has been recomputed or freed.
2. A result that outlives the scope may still be saved by a later op. We hold its inputs only if that is cheap (see
   `close`), and only while the scope's autograd graph lives (see `Lease`). Otherwise we keep weak references, so the
   result can be dropped only if the program itself keeps those inputs alive.
3. Once backward has used the scope, we forget how to recompute the results that are still alive, so they hold no inputs
   (see `end_recipes`).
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
from .._history import Turn
from .._torch.dynamo import hidden_from_dynamo
from .._torch.nodes import next_node_number
from .._torch.tensors import identity_of, is_lazy_zero, revive, root_of, stream_of
from . import pins
from .buffers import Buffer, BufferTable
from .observer import Dropped, Observer


class Owner(Protocol):
    """The part of `Tracker`, the state of a thread, that a `Region` uses."""

    observers: list[Observer]

    def release(self, table: BufferTable) -> None: ...

    def settle(self) -> None: ...

    def settle_when_freed(self, storage: UntypedStorage) -> None: ...


class Slot(Dropped, Protocol):
    """The part of `slots.Slot`, which autograd holds in place of a dropped tensor, that a `Region` uses."""

    def outlive_scope(self) -> Buffer | None: ...


class Lease:
    """Tells a `Region`, through `__del__`, that the scope's autograd graph has been freed.

    Only that graph holds this object: the `Slot` of each dropped tensor, and the nodes of results that outlive the
    scope.
    """

    __slots__ = ("__weakref__", "region")

    def __init__(self, region: "Region") -> None:
        self.region = region

    @hidden_from_dynamo
    def __del__(self) -> None:
        if hasattr(self, "region"):  # `region` is missing if Ctrl-C interrupted `__init__`
            self.region.graph_freed()


class Region:
    """The state of one run of an outermost scope. It lives until none of the run's tensors can be recomputed."""

    def __init__(self, owner: Owner, site: Site, verify: bool) -> None:
        self.site, self.verify, self._owner = site, verify, owner
        #: The observers that were registered when the scope opened, and still are.
        self.observers = list(owner.observers)
        self.buffers = BufferTable(site, self.observers, owner.release)
        #: The result of the latest op in the open scope. Only `Recorder` sets this and `latest_buffer`.
        self.latest_result: Any = None
        #: The `Buffer` of `latest_result`, for a fast path. It is set only if the latest op was `Op.is_simple` and no
        #: op has run since, not even a view. No alias of the result can exist then. So if the result's version is still
        #: 0, the check for unrecorded changes (`Buffer.doubt`) can be skipped.
        self.latest_buffer: Buffer | None = None
        #: True while this package runs ops for its own purposes, which must not be recorded. See `Tracker.paused`.
        self.paused = False
        #: The sequence number of the first autograd node that was made after the scope closed.
        self.closed_at = 0
        #: Incremented whenever an input tensor may have been changed or released. That invalidates the answers that
        #: `claim_inputs` has cached.
        self.epoch = 0
        #: Held while recomputing, because backward runs in a separate thread for each device.
        self.lock = threading.RLock()
        #: The results that `keep=` excluded from recomputation and that autograd has not saved yet, by storage id.
        self.kept: dict[int, weakref.ref[UntypedStorage]] = {}
        #: The storage ids of all tensors that the scope's recorded ops have read as inputs.
        self.input_storages: set[int] = set()
        self._inputs: dict[Hashable, weakref.ref[Input]] = {}
        #: The `Slot` that autograd holds in place of each dropped tensor. Each keeps this region's `Lease` alive.
        self.dropped: list[weakref.ref[Slot]] = []
        self.lease: Callable[[], Lease | None] = type(None)
        #: True if a result that needs a gradient outlived the scope. A later op may then still save that result.
        self._expects_consumer = False
        #: For each CUDA device, the stream on which the first dropped tensor was saved. A tensor that is saved on
        #: another stream is stored, so that backward recomputes on one stream only.
        self._streams: dict[int, int] = {}

    def input_for(
        self,
        tensor: Tensor,
        storage: UntypedStorage,
        turn: Turn | None = None,
        place: Hashable = None,
        needs_copy: bool = False,
    ) -> Input | None:
        """Return an `Input` for the current contents of `tensor`, or None if recomputation cannot use such a tensor.

        `turn` and `place` identify the op and the argument that read it. If `needs_copy` is true, the `Input` holds a
        copy of its own.
        """
        if tensor.is_nested:
            return None
        geometry = _tensors.geometry_of(tensor)
        root = root_of(tensor)
        key = (id(storage), identity_of(root), geometry)
        reference = self._inputs.get(key)
        held = None if reference is None else reference()
        if held is not None:
            if not needs_copy and held.still_is(tensor, storage):
                return held
            # Only a careful run notices such a write. Later runs would give this op the offloaded, older contents.
            if turn is not None and held.is_offloaded and held.has_unseen_write(tensor, storage):
                turn[0].input_changed(*turn[1:], place)
            # A new `Input` will replace this one. Keep the old one under another key, because `_loosen` must
            # still find it.
            self._inputs[key, id(held)] = weakref.ref(held)
        if not _tensors.is_ordinary(tensor) or tensor.is_inference() or is_lazy_zero(tensor):
            return None
        held = Input(tensor, root, storage, geometry, self.buffers.is_careful)
        self._inputs[key] = weakref.ref(held)
        self.input_storages.add(key[0])
        for observer in self.observers:
            observer.input_read(tensor, storage)
            if not observer.needs_backward:
                held.loosen()
        if needs_copy:
            held.preserve(storage)
        return held

    def saved_values(self) -> list[tuple[Dropped, Value]]:
        """Return each dropped tensor that autograd still holds and that is still recomputable, with its `Value`."""
        slots = [slot for reference in self.dropped if (slot := reference()) is not None]
        return [(slot, value) for slot in slots if (value := slot.value()) is not None]

    def is_on_first_stream(self, tensor: Tensor) -> bool:
        """Return whether the current CUDA stream is the one on which this scope first saved a tensor on that device."""
        stream = stream_of(tensor)
        return self._streams.setdefault(tensor.get_device(), stream) == stream

    def release_pins(self) -> None:
        """Free the results of `keep=` that are not worth holding (see pins.py). Call this just before `close`."""
        if self.kept:
            kept, self.kept = self.kept, {}
            pins.release(kept.values(), {value for _, value in self.saved_values()}, self.buffers)

    def close(self, last_nodes: list[Any]) -> None:
        """End the recording, and release the inputs that are not worth holding. Safe to call twice.

        `last_nodes` are the autograd nodes of the results that outlive the scope.
        """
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
            # There is no autograd graph whose end would tell us to release the inputs, so we might hold them for long.
            # Therefore hold only the inputs that are smaller than every result that is still alive.
            smallest = min(sizes)
            self._loosen(held for held in self._live_inputs() if held.nbytes >= smallest)
        else:
            # Until the autograd graph is freed, hold each input that is no larger than the memory that dropping the
            # live results could save. Also hold weights if a result may still be saved, since they stay alive anyway.
            saving, spares_weights = sum(sizes), self._expects_consumer
            large = (held for held in self._live_inputs() if held.nbytes > saving)
            self._loosen(held for held in large if not (spares_weights and held.is_weight))

    def backward_began(self) -> None:
        """Call `end_recipes` because a backward pass has begun, even if it belongs to another graph.

        If a later op may still save one of the scope's results, we wait for one more backward pass. A GAN, for example,
        runs the discriminator's backward between the generator's scope and the op that saves the generator's output.
        """
        if not self._expects_consumer:
            self.end_recipes()
        self._expects_consumer = False

    def end_recipes(self) -> None:
        """Stop tracking the scope's results, so that those that outlive the training step keep no inputs alive.

        Tensors that autograd has already saved can still be recomputed.
        """
        for _, storage in self.buffers.survivors():
            self._owner.settle_when_freed(storage)
            self.buffers.untrack(id(storage))

    def graph_freed(self) -> None:
        if not self.buffers.is_open:
            if self.buffers.survivors():
                self._loosen(self._live_inputs())
            self._owner.settle()

    def _watch_survivors(self) -> None:
        """Start checking for writes to dropped tensors that the program still has. Store any that we cannot check."""
        # A saved result always has a hash, so autograd has saved none of the results that are still alive.
        if all(buffer.fingerprint is None for buffer, _ in self.buffers.survivors()):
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
        """Keep only a weak reference to each of `candidates`, unless it is needed to recompute a saved tensor."""
        self.epoch += 1
        unneeded = set(candidates)
        if unneeded:
            unneeded.difference_update(inputs_of(value for _, value in self.saved_values()))
            for held in unneeded:
                held.loosen()
