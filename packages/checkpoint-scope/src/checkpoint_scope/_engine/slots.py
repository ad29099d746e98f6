"""What autograd holds in place of a dropped tensor, and turning it back into that tensor.

A `Slot` gets the tensor back by a *replay*: it runs the tensor's *recipe*, the recorded ops that made it. A *witness*
is an empty tensor that shares another tensor's version counter. A *careful* run is one of a scope's first runs, which
make extra checks (see _history.py).
"""

import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage, is_inference_mode_enabled

from .. import _errors, _hashes, _tensors
from .._errors import Site
from .._graph import recipes, replay
from .._graph.recipes import Value
from .._hashes import Fingerprint
from .._tensors import geometry_of, witness_of
from .._torch.autograd import NO_BACKWARD, PerBackward, retains_graph
from .._torch.dispatch import unobserved
from .._torch.dynamo import hidden_from_dynamo
from .._torch.functions import reading
from .._torch.nodes import running_node
from .._torch.tensors import revive, root_of, version_of
from .audit import Audit, Subject
from .buffers import Buffer
from .observer import Dropped
from .region import Region
from .tracker import this_thread
from .watches import Watch


class Slot:
    """The object that autograd holds in place of a dropped tensor. Autograd frees it once its node has run."""

    __slots__ = (
        "__weakref__",
        "_buffer",
        "_geometry",
        "_is_root",
        "_is_whole",
        "_lease",
        "_root",
        "_version",
        "_witness",
    )

    def __init__(
        self,
        region: Region,
        buffer: Buffer,
        tensor: Tensor,
        storage: UntypedStorage,
        is_whole: bool,
        frozen: bool,
    ) -> None:
        """Stand in for `tensor`, which autograd is saving.

        Args:
            is_whole: True if `tensor` is exactly what its op returned, so the recomputed result needs no view taken of
                it.
            frozen: True if backward should get the tensor's current contents, even if it is later written in place.
                That imitates an enclosing hook that copies saved tensors, such as `save_on_cpu`.
        """
        if buffer.fingerprint is None:
            buffer.take_fingerprint(storage)
        self._geometry = geometry_of(tensor)
        self._is_whole = is_whole
        self._version = version_of(tensor)
        root = tensor if is_whole else root_of(tensor)
        self._is_root = root is tensor
        #: An empty tensor that shares the saved tensor's version counter. Saved-tensor hooks switch off autograd's
        #: check for in-place changes, so `unpack` makes that check by comparing this counter with `_version`.
        self._witness: Tensor | None = None
        #: A weak reference to the saved tensor, or to its base if it is a view. It is a `Watch`, which also checks for
        #: unrecorded writes, after the scope has closed or if `table.is_careful` is set. None if `frozen` is True.
        self._root: weakref.ref[Tensor] | None = None
        self._buffer = buffer
        self._lease = region.lease() or region.take_lease()
        table = buffer.table
        reference: weakref.ref[Any] = weakref.ref(self)
        if frozen:
            self._buffer = buffer.frozen(storage)
        elif table.is_careful or not table.is_open:
            self._witness = witness_of(tensor)
            self._root = Watch.of(root, buffer, storage, self._witness)
        else:
            self._root = weakref.ref(root)
            if table.unwitnessed is None:
                self._witness = witness_of(tensor)
            else:
                table.unwitnessed.append(reference)
        region.dropped.append(reference)

    def take_witness(self) -> None:
        """Set `_witness` if `__init__` postponed that and the tensor is alive. See `BufferTable.take_witnesses`."""
        if self._root is not None and self._root() is not None and (root := revive(self._root)) is not None:
            with unobserved():
                self._witness = witness_of(root)

    def outlive_scope(self) -> Buffer | None:
        """Start checking the saved tensor for unrecorded writes with a `Watch`. Called when the scope closes.

        If the saved tensor is gone but its storage is still alive, there is no tensor to watch. Return the storage's
        `Buffer` in that case, and otherwise None.
        """
        buffer, reference = self._buffer, self._root
        if reference is None or buffer.value is None or (storage := revive(buffer)) is None:
            return None
        if (root := revive(reference)) is None:
            # The saved tensor is gone. If it was a detached alias of a tensor that is still alive, watch that tensor.
            if buffer.detached_from is None or (root := revive(buffer.detached_from)) is None:
                return buffer
            self._is_root = False
        assert self._witness is not None
        self._root = Watch.of(root, buffer, storage, self._witness)
        return None

    def site(self) -> Site:
        return self._lease.region.site

    def value(self) -> Value | None:
        return self._buffer.value

    def is_in_memory(self) -> bool:
        return revive(self._buffer) is not None

    def is_frozen(self) -> bool:
        return self._root is None

    def unpack(self, backward: int) -> Tensor:
        """Return the saved tensor, recomputing it if needed. `backward` is the running pass's id, or NO_BACKWARD."""
        if is_inference_mode_enabled():  # the result needs a version counter, which inference tensors lack
            with torch.inference_mode(False):
                return self.unpack(backward)
        region = self._lease.region
        if region.buffers.keys:
            # If the scope is still open, this slot may not have its `_witness` yet, which the check for in-place
            # writes below needs.
            region.buffers.take_witnesses()
            if backward != NO_BACKWARD:
                region.end_recipes()
        if (witness := self._witness) is not None and (version := version_of(witness)) != self._version:
            raise _errors.result_modified(region.site, _tensors.describe(self._geometry), version, self._version)
        may_be_alive = self._buffer() is not None or type(self._root) is Watch
        if may_be_alive and self._root is not None and (original := self._original(region)) is not None:
            return original
        return self._recomputed(region, backward)

    def _original(self, region: Region) -> Tensor | None:
        """Return the saved tensor without recomputation, if its memory from forward is still alive. Otherwise None."""
        buffer = self._buffer
        if self._is_root and isinstance(watch := self._root, Watch) and watch.is_replaced():
            if (replaced := revive(watch)) is None:
                raise _errors.data_replaced(region.site, _tensors.describe(self._geometry))
            return replaced
        storage = revive(buffer)
        if storage is None or storage.nbytes() < buffer.nbytes:
            return None
        # With verify=True, recompute the tensor even though it is in memory, so that the recomputation is checked.
        if region.verify and buffer.value is not None and not buffer.last_look(storage):
            return None
        tensor = _tensors.view_of(storage, self._geometry)
        return tensor if self._witness is None else _tensors.with_counter_of(self._witness, tensor)

    def _recomputed(self, region: Region, backward: int) -> Tensor:
        buffer = self._buffer
        value = buffer.value
        if value is None:
            raise _errors.input_freed(region.site, "a saved tensor", _tensors.describe(self._geometry))
        if value.data is None:
            value = self._replay(value, region, backward)
        # If a custom Function's backward already got this tensor, return the same memory. The Function may have
        # overwritten it, and plain autograd would show that change too.
        data = value.lent
        if data is None:
            data = value.data
            assert data is not None
            if not value.is_checked and (expected := buffer.fingerprint) is not None:
                found = _hashes.fingerprint(data.untyped_storage(), buffer.hashed)
                if type(found) is not int or found != expected:
                    self._check(value, expected, found, backward)
                value.is_checked = backward != NO_BACKWARD
        # The tensor is for a custom Function's `ctx.saved_tensors`, and the Function's backward may overwrite it.
        if reading.is_on and backward != NO_BACKWARD:
            tensor = _tensors.view_like(value.lend(), self._geometry)
            return tensor if self._witness is None else _tensors.with_counter_of(self._witness, tensor)
        if self._is_whole and not buffer.version:
            return data
        return value.view(self._geometry) if value.lent is None else _tensors.view_like(data, self._geometry)

    def _check(self, value: Value, expected: Fingerprint, found: Fingerprint, backward: int) -> None:
        """Raise RecomputeError if the recomputed tensor's hash, `found`, differs from `expected`, that from forward.

        Hashes on an accelerator are usually queued for comparison there, and the error then comes later (see audit.py).
        """
        region, last = self._lease.region, self._buffer.last_fingerprint
        run, name, occurrence = value.turn or (None, "", 0)
        is_careful, can_defer = region.buffers.is_careful, isinstance(found, Tensor) and backward != NO_BACKWARD
        if (is_careful or not can_defer) and _hashes.on_host(found) != _hashes.on_host(expected):
            if run is not None:
                if run.is_spoiled or (is_careful and run.result_changed(name, occurrence)):
                    return
                run.history.start_over()
            described = _tensors.describe(self._geometry)
            raise _errors.result_differs(region.site, str(value.op), described, verified=region.verify)
        # Queue the comparison on the device even if the hashes were just compared above. Later training steps allocate
        # memory for it, and the step that `fit` measures must not need less memory than they do.
        if can_defer:
            subject = Subject(region.site, value.op, None if run is None else run.history)
            for other in (expected, last):
                if isinstance(other, Tensor) and isinstance(found, Tensor):
                    Audit.of(backward).expect_equal(found, other, subject)

    def _replay(self, value: Value, region: Region, backward: int) -> Value:
        """Recompute `value`, and return the `Value` that holds the data.

        Recomputing discards the recorded ops. If they will be needed again, a copy of `value` is computed instead.
        """
        with region.lock:
            if backward == NO_BACKWARD:  # outside backward, as when the program reads `grad_fn._saved_self`
                value = recipes.duplicate([value]).get(value, value)
            elif retains_graph():
                value = _RetainedPass.of(backward).value_for(self, value, region, running_node())
            if value.data is None:
                this_thread().paused(replay.compute, value)
        return value


class _RetainedPass(PerBackward):
    """Holds the copies of the recorded ops that one backward pass with retain_graph=True runs and discards.

    In such a pass autograd never frees a `Slot`, so the recomputed tensors would pile up. To prevent that, we release
    the copy that belongs to a slot when the pass moves on to another autograd node.
    """

    def __init__(self) -> None:
        self._copied_regions: weakref.WeakSet[Region] = weakref.WeakSet()
        self._copies: weakref.WeakKeyDictionary[Dropped, Value] = weakref.WeakKeyDictionary()
        self._node: Any = None
        #: The `Slot` objects that the current autograd node, `_node`, has unpacked.
        self._in_use: list[weakref.ref[Slot]] = []

    def value_for(self, slot: Slot, value: Value, region: Region, node: Any) -> Value:
        if node is not self._node:
            passed, self._in_use, self._node = self._in_use, [], node
            for reference in passed:
                if (other := reference()) is not None:
                    self._copies.pop(other, None)
        # Copy the ops for all of the scope's saved tensors together, so that an op which several need runs only once.
        if region not in self._copied_regions:
            self._copied_regions.add(region)
            self._copy(region.saved_values())
        if slot not in self._copies:
            self._copy([(slot, value)])
        self._in_use.append(weakref.ref(slot))
        return self._copies[slot]

    def _copy(self, wanted: list[tuple[Dropped, Value]]) -> None:
        copies = recipes.duplicate(value for _, value in wanted)
        for slot, value in wanted:
            self._copies[slot] = twin = copies.get(value, value)
            if slot.is_frozen():
                twin.freeze()

    @hidden_from_dynamo
    def finish(self) -> None:
        self._copies.clear()
        self._node = None
