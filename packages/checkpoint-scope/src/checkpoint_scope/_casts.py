"""Giving a recipe to the cast that autocast makes of a result after the scope.

No mode sees that cast. But its autograd node leads back to the node of the result, so when a scope closes, it notes
in the metadata of each surviving result's node which storage and view that result is.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from . import _compat, _ops, _settings, _tensors
from ._compat import saved_integer
from ._recipes import Scratch, Source, Step, Value
from ._tracking import BUFFERS, Buffer, Region

_KEY = "checkpoint_scope"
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
    """The tensors of an open scope that may be cast after it: the last, and under autocast all."""

    def __init__(self) -> None:
        #: A weak reference to a tensor blocks swap_tensors, so there are as few as possible.
        self.watch_all = False
        self._watched: list[weakref.ref[Tensor]] = []

    def watch(self, result: Any) -> None:
        """Call this once autograd has seen the result."""
        for tensor in _ops.tensors_in(result):
            if type(tensor) is Tensor and tensor.requires_grad:
                self._watched.append(weakref.ref(tensor))

    def mark_survivors(self, region: Region) -> list[Any]:
        """Returns the nodes that were marked."""
        self.watch(region.last)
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
    if type(node).__name__ != "ToCopyBackward0" or _compat.version_of(cast) or cast.untyped_storage() is not storage:
        return None
    found = _find_source(node, cast)
    if found is None or not _tensors.covers(cast, storage):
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


def _find_source(node: Any, cast: Tensor) -> tuple[Buffer, Tensor] | None:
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
    if _compat.version_of(witness) != buffer.version or storage.nbytes() != buffer.nbytes:
        return None
    source = _tensors.with_counter_of(witness, _tensors.view_of(storage, geometry))
    with _compat.unobserved():
        for view in reversed(views):
            name = type(view).__name__
            source = _VIEWS[name](view, source) if name in _VIEWS else source.view(cast.shape)
    if source.shape != cast.shape or buffer.doubt(source, storage):
        return None
    return buffer, source
