"""Giving a recipe to the cast that autocast makes of a result after the scope.

No mode sees that cast. But its autograd node leads back to the node of the result, so a scope notes in the metadata
of a result's node which storage and view that result is. A cast that needs no gradient has no node. It is recognised
by its contents, and so only on the CPU, where reading them waits for nothing.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from . import _compat, _ops, _settings, _tensors
from ._compat import saved_integer
from ._recipes import Scratch, Source, Step, Value
from ._tracking import BUFFERS, Buffer, Region

_KEY = "checkpoint_scope"
_SMALL_ELEMENTS = 1 << 10
_COMPARED_AT_ONCE = 1 << 16
#: How many of the latest results a cast without a node is compared with.
_CANDIDATES = 1 << 9
#: Views that may lie between a result and its cast, by the name of their node.
_VIEWS: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "AliasBackward0": lambda node, t: t,
    "TBackward0": lambda node, t: t.t(),
    "TransposeBackward0": lambda node, t: t.transpose(saved_integer(node, "dim0"), saved_integer(node, "dim1")),
    "PermuteBackward0": lambda node, t: t.permute(saved_integer(node, "dims")),
    "UnsqueezeBackward0": lambda node, t: t.unsqueeze(saved_integer(node, "dim")),
    "SelectBackward0": lambda node, t: t.select(saved_integer(node, "dim"), saved_integer(node, "index")),
    "SliceBackward0": lambda node, t: torch.ops.aten.slice(
        t, *(saved_integer(node, name) for name in ("dim", "start", "end", "step"))
    ),
}


class Results:
    """The tensors of an open scope that may be cast after it.

    Each is marked as it is made. The last, and under autocast all, are also watched, to be marked as they are at the
    end, with their views, and to tell that the scope's consumer is yet to come.
    """

    def __init__(self) -> None:
        #: A weak reference to a tensor blocks swap_tensors, so there are as few as possible.
        self.watch_all = False
        self._watched: list[weakref.ref[Tensor]] = []
        #: Whether `region.last` comes from a recorded op and `mark_last` has yet to see it.
        self.is_unmarked = False

    def mark_last(self, region: Region, next_args: Sequence[Any] = ()) -> None:
        """Call this once autograd has seen the result."""
        self.is_unmarked, last = False, region.last
        if next_args and next_args[0] is last and type(last) is Tensor and last.numel() < _SMALL_ELEMENTS:
            return  # a link in a chain of tiny ops is not worth the time
        if torch.is_inference_mode_enabled():
            return
        for tensor in _ops.tensors_in(last):
            storage = _tensors.storage_of(tensor)
            buffer = region.buffers.get(id(storage))
            if storage is None or buffer is None or tensor.is_nested or not tensor.is_floating_point():
                continue
            with _compat.unobserved():
                if tensor.requires_grad:
                    _mark(_compat.root_of(tensor), storage, buffer)
                elif tensor.is_cpu and buffer.no_grad is None:
                    buffer.no_grad = tensor.dtype, _tensors.witness_of(tensor)

    def watch(self, result: Any) -> None:
        """Call this once autograd has seen the result."""
        for tensor in _ops.tensors_in(result):
            if type(tensor) is Tensor and tensor.requires_grad:
                self._watched.append(weakref.ref(tensor))

    def mark_survivors(self, region: Region) -> list[Any]:
        """Returns the nodes that were marked."""
        self.watch(region.last)
        if self.is_unmarked:
            self.mark_last(region)
        region.last = region.newest = None
        watched, self._watched, nodes = self._watched, [], []
        for reference in watched:
            tensor = _compat.revive(reference)
            if tensor is not None and (storage := _tensors.storage_of(tensor)) is not None:
                buffer = region.buffers.get(id(storage))
                if buffer is not None and not tensor.is_nested:
                    root = _compat.root_of(tensor)
                    # Asking a view for its node after a write to its base can raise.
                    candidates = [root] if root is tensor or buffer.version else [root, tensor]
                    nodes += [_mark(candidate, storage, buffer) for candidate in candidates]
        return [node for node in nodes if node is not None]


def _mark(tensor: Tensor, storage: UntypedStorage, buffer: Buffer) -> Any:
    if _compat.version_of(tensor) != buffer.version or tensor.untyped_storage() is not storage:
        return None
    node: Any = tensor.grad_fn
    if node is not None and (_compat.root_of(tensor) is tensor or not isinstance(node, _compat.CustomNode)):
        origin = (weakref.ref(storage), _tensors.geometry_of(tensor), _tensors.witness_of(tensor))
        node.metadata.setdefault(_KEY, {})[tensor.output_nr] = origin
    return node


def track_cast(tensor: Tensor, storage: UntypedStorage) -> Buffer | None:
    """If `tensor` is an unchanged cast of a tracked result, or a view of one, track its storage too."""
    cast = _compat.root_of(tensor)
    node: Any = cast.grad_fn
    if type(node).__name__ == "ToCopyBackward0":
        find: Callable[[Tensor], tuple[Buffer, Tensor] | None] = _find_by_node
    elif cast.dtype in (torch.bfloat16, torch.float16) and cast.is_cpu and not cast.requires_grad:
        find = _find_by_contents
    else:
        return None
    if type(cast) is not Tensor or cast.is_nested or _compat.version_of(cast) or cast.untyped_storage() is not storage:
        return None
    found = find(cast) if _tensors.covers(cast, storage) else None
    if found is None:
        return None
    buffer, source = found
    assert buffer.value is not None
    buffer.value.readers += 1
    copy = _ops.describe(torch.ops.aten.copy_.default)
    sources: list[Source] = [
        (0, Scratch.like(cast), None),
        (1, buffer.value, _tensors.geometry_of(source)),
    ]
    step = Step(copy, [None, None], {}, sources, _settings.current(copy.uses_libraries), buffer.region.site)
    step.target = 0
    return buffer.region.track(storage, storage.nbytes(), Value(step))


def _find_by_contents(cast: Tensor) -> tuple[Buffer, Tensor] | None:
    """A result whose cast has the same bits, element for element of the storage, has a recipe that serves."""
    count = cast.numel()
    for buffer in list(BUFFERS.values())[: -_CANDIDATES - 1 : -1]:
        if buffer.no_grad is None or buffer.region.is_open:
            continue
        dtype, witness = buffer.no_grad
        if dtype == cast.dtype or buffer.nbytes != count * dtype.itemsize or cast.is_neg():
            continue
        storage = _compat.revive(buffer)
        if storage is None or storage.nbytes() != buffer.nbytes:
            continue
        flat = torch.Size([count]), (1,), 0, False, False
        values, bits = (
            _tensors.view_of(storage, (dtype, *flat)),
            _tensors.view_of(cast.untyped_storage(), (torch.int16, *flat)),
        )
        with _compat.unobserved():
            pairs = zip(values.split(_COMPARED_AT_ONCE), bits.split(_COMPARED_AT_ONCE), strict=True)
            same = all(torch.equal(part.to(cast.dtype).view(torch.int16), wanted) for part, wanted in pairs)
        if same:
            source = _tensors.view_of(storage, (dtype, cast.shape, cast.stride(), 0, False, False))
            if not buffer.doubt(_tensors.with_counter_of(witness, source), storage):
                return buffer, source
    return None


def _find_by_node(cast: Tensor) -> tuple[Buffer, Tensor] | None:
    node: Any = cast.grad_fn
    views: list[Any] = []
    while True:
        node, output = node.next_functions[0]
        origin = None if node is None else node.metadata.get(_KEY, {}).get(output)
        if origin is not None:
            break
        name = type(node).__name__
        # A reshape does not save its new shape, so it can be followed only where the cast has that shape.
        if name not in _VIEWS and not (name == "ViewBackward0" and not views):
            return None
        views.append(node)

    reference, geometry, witness = origin
    storage = _compat.revive(reference)
    buffer = BUFFERS.get(id(storage))
    if storage is None or buffer is None or buffer.region.is_open or storage.device != cast.device:
        return None
    if _compat.number_of(cast.grad_fn) < buffer.region.closed_at:  # made in the scope, maybe of an earlier value
        return None
    if _compat.version_of(witness) != buffer.version or storage.nbytes() != buffer.nbytes:
        return None
    source = _tensors.with_counter_of(witness, _tensors.view_of(storage, geometry))
    with _compat.unobserved():
        for view in reversed(views):
            name = type(view).__name__
            source = _VIEWS[name](view, source) if name in _VIEWS else source.view(cast.shape)
    if source.shape != cast.shape or buffer.doubt(source, storage):
        return None
    if cast.is_cpu:  # assigning to `.data` gives a tensor other contents and leaves its node
        with _compat.unobserved():
            if not torch.equal(source.to(cast.dtype), cast):
                return None
    return buffer, source
