"""What autograd holds in place of a dropped tensor, and turning it back into that tensor."""

import weakref
from typing import Any, ClassVar

import torch
from torch import Tensor, UntypedStorage

from . import _compat, _errors, _recipes, _replay, _tensors, _tracking
from ._recipes import Value
from ._tracking import Buffer, Region


class Slot:
    """A saved view of a tracked storage."""

    __slots__ = ("__weakref__", "buffer", "geometry", "is_whole", "lease", "version", "witness")

    def __init__(self, buffer: Buffer, tensor: Tensor, storage: UntypedStorage, is_whole: bool, frozen: bool) -> None:
        """`is_whole` says that the tensor is the result as its op returned it.

        A `frozen` slot stands for the present value, as a hook's copy would, and allows later writes.
        """
        region = buffer.region
        if not tensor.is_cpu:
            buffer.fingerprint = _tensors.checksum(storage) if region.verify else None
        elif buffer.fingerprint is None:
            buffer.fingerprint = _tensors.fingerprint(storage, buffer.nbytes)
        self.buffer = _snapshot(buffer, storage) if frozen else buffer
        self.geometry, self.is_whole = _tensors.geometry_of(tensor), is_whole
        # Hooks switch off autograd's check for in-place changes, so we make it.
        self.witness = None if frozen else _tensors.witness_of(tensor)
        self.version = buffer.version
        self.lease = region.take_lease()
        region.slots.append(weakref.ref(self))

    def unpack(self, backward: int) -> Tensor:
        if torch.is_inference_mode_enabled():  # a saved tensor needs a version counter
            with torch.inference_mode(False):
                return self.unpack(backward)
        buffer, witness = self.buffer, self.witness
        region, value = buffer.region, buffer.value
        if region.buffers and backward != _compat.NO_BACKWARD:
            region.end_recipes()
        if witness is not None:
            if (version := _compat.version_of(witness)) != self.version:
                raise _errors.result_modified(region.site, _tensors.describe(self.geometry), version, self.version)
            if buffer() is not None and (value is None or not region.verify):
                storage = _compat.revive(buffer)
                if storage is not None and storage.nbytes() >= buffer.nbytes:  # still in memory
                    return _tensors.with_counter_of(witness, _tensors.view_of(storage, self.geometry))
        if value is None:
            raise _errors.input_freed(region.site, "a saved tensor", _tensors.describe(self.geometry))

        node = _compat.running_node()
        if value.data is None:
            value = self._recompute(value, backward, node)
        data = value.lent
        if data is None:
            data, expected = value.data, buffer.fingerprint
            assert data is not None
            if expected is not None and expected != _hash_of(data, buffer.nbytes):
                described = _tensors.describe(self.geometry)
                raise _errors.result_differs(region.site, str(value.op), described, verified=region.verify)
        if not isinstance(node, _compat.CustomNode):
            return data if self.is_whole and not buffer.version else _tensors.view_like(data, self.geometry)

        if value.lent is None and value.readers:
            data = _tensors.view_of(_tensors.copy_of(data.untyped_storage()), _tensors.geometry_of(data))
        value.lent = data
        tensor = _tensors.view_like(data, self.geometry)
        return tensor if witness is None else _tensors.with_counter_of(witness, tensor)

    def _recompute(self, value: Value, backward: int, node: Any) -> Value:
        with self.buffer.region.lock:
            if backward == _compat.NO_BACKWARD:
                value = _recipes.duplicate([value]).get(value, value)
            elif _compat.retains_graph():
                value = _RetainedPass.of(backward).value_for(self, value, node)
            if value.data is None:
                tracker = _tracking.this_thread()
                was_paused, tracker.paused = tracker.paused, True
                try:
                    _replay.compute(value)
                finally:
                    tracker.paused = was_paused
        return value


def _hash_of(data: Tensor, nbytes: int) -> int:
    storage = data.untyped_storage()
    return _tensors.fingerprint(storage, nbytes) if data.is_cpu else _tensors.checksum(storage)


def _snapshot(buffer: Buffer, storage: UntypedStorage) -> Buffer:
    assert buffer.value is not None
    buffer.value.readers += 1  # a later in-place op must not reuse the recomputed memory
    frozen = Buffer(storage)
    frozen.region, frozen.value, frozen.stored = buffer.region, buffer.value, None
    frozen.nbytes, frozen.fingerprint, frozen.version = buffer.nbytes, buffer.fingerprint, buffer.version
    return frozen


class _RetainedPass:
    """The copies of recipes that one backward pass with retain_graph=True uses up.

    Slots outlive such a pass, so the copy behind a slot is released when the pass moves on to another node.
    """

    _running: ClassVar[weakref.WeakValueDictionary[int, "_RetainedPass"]] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self._regions: weakref.WeakSet[Region] = weakref.WeakSet()
        self._values: weakref.WeakKeyDictionary[Slot, Value] = weakref.WeakKeyDictionary()
        self._node: Any = None
        self._in_use: list[weakref.ref[Slot]] = []

    @classmethod
    def of(cls, backward: int) -> "_RetainedPass":
        found = cls._running.get(backward)
        if found is None:
            found = cls._running[backward] = cls()
            _compat.after_backward(found._finish)  # the engine holds the only reference, also if the pass fails
        return found

    def value_for(self, slot: Slot, value: Value, node: Any) -> Value:
        if node is not self._node:
            passed, self._in_use, self._node = self._in_use, [], node
            for reference in passed:
                if (other := reference()) is not None:
                    self._values.pop(other, None)
        region = slot.buffer.region
        if region not in self._regions:
            self._regions.add(region)
            self._copy(region.saved_values())
        if slot not in self._values:
            self._copy([(slot, value)])
        self._in_use.append(weakref.ref(slot))
        return self._values[slot]

    def _copy(self, wanted: list[tuple[Slot, Value]]) -> None:
        copies = _recipes.duplicate(value for _, value in wanted)
        for slot, value in wanted:
            self._values[slot] = twin = copies.get(value, value)
            if slot.witness is None:
                twin.readers += 1

    @_compat.hidden_from_dynamo
    def _finish(self) -> None:
        self._values.clear()
        self._node = None
