"""What autograd holds in place of a dropped tensor, and turning it back into that tensor."""

import weakref
from typing import Any

from torch import Tensor, UntypedStorage

from . import _compat, _errors, _recipes, _replay, _tensors, _tracking
from ._recipes import Value
from ._tracking import Buffer, Region


class Slot:
    """A saved view of a tracked storage."""

    __slots__ = ("__weakref__", "buffer", "geometry", "lease", "version", "witness")

    def __init__(self, buffer: Buffer, tensor: Tensor, storage: UntypedStorage, *, frozen: bool) -> None:
        """A `frozen` slot stands for the present value, as a hook's copy would, and allows later writes."""
        if buffer.fingerprint is None and tensor.is_cpu:
            buffer.fingerprint = _tensors.fingerprint(storage)
        region = buffer.region
        self.buffer = _snapshot(buffer, storage) if frozen else buffer
        self.geometry = _tensors.geometry_of(tensor)
        # Hooks switch off autograd's check for in-place changes, so we make it.
        self.witness = None if frozen else _tensors.witness_of(tensor)
        self.version = _compat.version_of(tensor)
        self.lease = region.take_lease()
        region.slots.append(weakref.ref(self))

    def unpack(self, backward: int) -> Tensor:
        buffer, witness = self.buffer, self.witness
        region = buffer.region
        if witness is not None:
            if (version := _compat.version_of(witness)) != self.version:
                raise _errors.result_modified(region.site, _tensors.describe(self.geometry), version, self.version)
            storage = _compat.revive(buffer)
            usable = storage is not None and storage.nbytes() >= buffer.nbytes
            if storage is not None and usable and (buffer.value is None or not region.verify):
                return _tensors.with_counter_of(witness, _tensors.view_of(storage, self.geometry))
        if buffer.value is None:
            raise _errors.input_freed(region.site, "a saved tensor", _tensors.describe(self.geometry))

        node = _compat.running_node()
        with region.lock:
            if backward == _compat.NO_BACKWARD:
                value = _recipes.duplicate([buffer.value]).get(buffer.value, buffer.value)
            elif _compat.retains_graph():
                value = _RetainedPass.of(backward).value_for(self, node)
            else:
                value = buffer.value
            if value.data is None:
                tracker = _tracking.this_thread()
                was_paused, tracker.paused = tracker.paused, True
                try:
                    _replay.compute(value)
                finally:
                    tracker.paused = was_paused
            tensor = _replay.view(value, self.geometry)

        if buffer.fingerprint is not None and buffer.fingerprint != _tensors.fingerprint(tensor.untyped_storage()):
            described = _tensors.describe(self.geometry)
            raise _errors.result_differs(region.site, str(value.op), described, verified=region.verify)
        if isinstance(node, _compat.CustomNode):  # its backward may overwrite what it saved
            if value.readers:
                tensor = _tensors.view_of(_tensors.copy_of(tensor.untyped_storage()), self.geometry)
            if witness is not None:
                tensor = _tensors.with_counter_of(witness, tensor)
        return tensor


def _snapshot(buffer: Buffer, storage: UntypedStorage) -> Buffer:
    assert buffer.value is not None
    buffer.value.readers += 1  # a later in-place op must not reuse the recomputed memory
    frozen = Buffer(storage)
    frozen.region, frozen.value, frozen.stored = buffer.region, buffer.value, None
    frozen.nbytes, frozen.fingerprint = buffer.nbytes, buffer.fingerprint
    return frozen


class _RetainedPass:
    """The copies of recipes that one backward pass with retain_graph=True uses up.

    Slots outlive such a pass, so the copy behind a slot is released when the pass moves on to another node.
    """

    _running: "weakref.WeakValueDictionary[int, _RetainedPass]" = weakref.WeakValueDictionary()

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

    def value_for(self, slot: Slot, node: Any) -> Value:
        if node is not self._node:
            passed, self._in_use, self._node = self._in_use, [], node
            for reference in passed:
                if (other := reference()) is not None:
                    self._values.pop(other, None)
        region = slot.buffer.region
        if region not in self._regions:
            self._regions.add(region)
            self._copy([other for reference in region.slots if (other := reference()) is not None])
        if slot not in self._values:
            self._copy([slot])
        self._in_use.append(weakref.ref(slot))
        return self._values[slot]

    def _copy(self, slots: list[Slot]) -> None:
        wanted = [(slot, value) for slot in slots if (value := slot.buffer.value) is not None]
        copies = _recipes.duplicate(value for _, value in wanted)
        for slot, value in wanted:
            self._values[slot] = twin = copies.get(value, value)
            if slot.witness is None:
                twin.readers += 1

    @_compat.hidden_from_dynamo
    def _finish(self) -> None:
        self._values.clear()
        self._node = None
