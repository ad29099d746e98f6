"""Making a cast of a scope's result recomputable, when the cast is made after the scope has closed.

Under autocast, `x @ w` saves a bf16 copy of `x`, and not `x` itself. To save memory we must drop that copy. But if `x`
comes from a scope that has closed, we did not see the copy being made. The pack hook recognises it in one of two ways:

- By its autograd node. The cast's `ToCopyBackward0` node leads back to the node of `x`. So while the scope is open, we
  *mark* the node of each result: we note in the node's metadata which storage and which view that result is.
- By comparing contents, if the cast needs no gradient and so has no node. That is done only on the CPU, where reading a
  tensor does not make the host wait for a device.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .. import _ops, _tensors
from .._graph import settings
from .._graph.recipes import Scratch, Source, Value
from .._torch import nodes
from .._torch.dispatch import unobserved
from .._torch.nodes import saved_integer
from .._torch.tensors import revive, root_of, version_of
from . import buffers
from .buffers import Buffer, BufferTable
from .region import Region

_KEY = "checkpoint_scope"
_SMALL_ELEMENTS = 1 << 10
_COMPARED_AT_ONCE = 1 << 16
_INTEGERS = {dtype.itemsize: dtype for dtype in (torch.int8, torch.int16, torch.int32, torch.int64)}
#: To find the tensor from which a cast without an autograd node was made, its values are compared with those of the
#: tensors that checkpoint scopes have made most recently. This is the most tensors that are tried.
_CANDIDATES = 1 << 9
#: The view ops that may come between a result and its cast, as in `x.t().half()`. Each entry maps the name of the
#: view's autograd node to a function that takes the same view of another tensor.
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
    """Prepares the results of one open scope so that a later cast of one can be traced back to it.

    To *mark* a result is to note its storage and layout in the metadata of its autograd node. A result gets its node
    only after our dispatch mode has returned it, so the mode calls `look_at` for each result when the next op arrives.

    To *watch* a result is to keep a weak reference to it. If the tensor is still alive when the scope closes, it is
    marked then, even if it is a view, and the scope learns that a later op may still save it. Watching is cheaper than
    marking, since most results are freed within the scope. But a weak reference to a tensor blocks `swap_tensors`. So
    we watch all results only under autocast, and otherwise only the scope's last result.

    Marking takes as long as recording the op, and the results of most scopes are never cast. So we mark all results
    only in a scope's first runs (see _history.py), and in every run of a scope whose results have been cast before.
    """

    def __init__(self, table: BufferTable) -> None:
        self._table = table
        self._watched: list[weakref.ref[Tensor]] = []
        self._watches_all = self._marks_all = False
        #: True after `watch_all` or `mark_all`. While it is False, the recorder need not call `look_at`.
        self.is_looking = False
        #: True if the latest result comes from a recorded op and has not yet been passed to `mark`.
        self.is_unmarked = False

    def watch_all(self) -> None:
        self._watches_all = self.is_looking = True

    def mark_all(self) -> None:
        self._marks_all = self.is_looking = True

    def look_at(self, result: Any, next_args: Sequence[Any]) -> None:
        if self._watches_all:
            self.watch(result)
        if self._marks_all and self.is_unmarked:
            self.mark(result, next_args)

    def mark(self, result: Any, next_args: Sequence[Any] = ()) -> None:
        self.is_unmarked = False
        if next_args and next_args[0] is result and type(result) is Tensor and result.numel() < _SMALL_ELEMENTS:
            return  # a tiny result that goes straight into the next op is not worth the time of marking
        if (self._watches_all and type(result) is Tensor and result.requires_grad) or torch.is_inference_mode_enabled():
            return
        for tensor in _ops.tensors_in(result):
            if (found := self._buffer_of(tensor)) is not None and tensor.is_floating_point():
                storage, buffer = found
                with unobserved():
                    if tensor.requires_grad:
                        _mark(root_of(tensor), storage, buffer)
                    elif tensor.is_cpu and buffer.no_grad is None:
                        buffer.no_grad = tensor.dtype, _tensors.witness_of(tensor)

    def watch(self, result: Any) -> None:
        if type(result) is Tensor:
            if result.requires_grad:
                self._watched.append(weakref.ref(result))
        elif isinstance(result, (tuple, list)):
            for item in result:
                self.watch(item)

    def note_last(self, result: Any) -> None:
        """Watch and mark the scope's last result. `look_at` never gets that result, because no op follows it."""
        self.watch(result)
        # A tensor that needs a gradient is skipped here, because `mark_survivors` will mark it.
        if self.is_unmarked and not (type(result) is Tensor and result.requires_grad):
            self.mark(result)

    def mark_survivors(self) -> list[Any]:
        """Mark the tensors passed to `watch` that are still alive, and return their autograd nodes."""
        watched, self._watched, marked = self._watched, [], []
        for reference in watched:
            tensor = revive(reference)
            if tensor is not None and (found := self._buffer_of(tensor)) is not None:
                storage, buffer = found
                root = root_of(tensor)
                # If the storage was written in place, mark only the base: reading a view's `grad_fn` could then raise.
                candidates = [root] if root is tensor or buffer.version else [root, tensor]
                marked += [_mark(candidate, storage, buffer) for candidate in candidates]
        return [node for node in marked if node is not None]

    def _buffer_of(self, tensor: Tensor) -> tuple[UntypedStorage, Buffer] | None:
        storage = _tensors.storage_of(tensor)
        buffer = buffers.find(id(storage))
        if storage is None or buffer is None or buffer.table is not self._table or tensor.is_nested:
            return None
        return storage, buffer


def _mark(tensor: Tensor, storage: UntypedStorage, buffer: Buffer) -> Any:
    if version_of(tensor) != buffer.version or tensor.untyped_storage() is not storage:
        return None
    node = nodes.node_of(tensor)
    if node is not None and (root_of(tensor) is tensor or not isinstance(node, nodes.CustomNode)):
        origin = (weakref.ref(storage), _tensors.geometry_of(tensor), _tensors.witness_of(tensor))
        node.metadata.setdefault(_KEY, {})[tensor.output_nr] = origin
    return node


#: What a cast was made from: the `Buffer` of a tracked storage, and the view of that storage that was cast.
_Origin = tuple[Buffer, Tensor]
_Regions = Mapping[BufferTable, Region]


def track_cast(tensor: Tensor, storage: UntypedStorage, regions: _Regions) -> Buffer | None:
    """If `tensor` is a cast of a result of one of the closed scopes in `regions`, make it recomputable too.

    `tensor` may also be a view of such a cast. Return the new `Buffer` for its storage, or None if it is no such cast
    or was changed since.
    """
    cast = root_of(tensor)
    if type(nodes.node_of(cast)).__name__ == "ToCopyBackward0":
        find: Callable[[Tensor, _Regions], _Origin | None] = _find_by_node
    elif cast.dtype in (torch.bfloat16, torch.float16) and cast.is_cpu and not cast.requires_grad:
        find = _find_by_contents
    else:
        return None
    if type(cast) is not Tensor or cast.is_nested or version_of(cast) or cast.untyped_storage() is not storage:
        return None
    found = find(cast, regions) if _tensors.covers(cast, storage) else None
    if found is None:
        return None
    buffer, source = found
    assert buffer.value is not None
    if buffer.value.turn is not None:
        buffer.value.turn[0].history.has_casts = True
    copy = _ops.describe(torch.ops.aten.copy_.default)
    sources: list[Source] = [(0, Scratch.like(cast), None), (1, buffer.value, _tensors.geometry_of(source))]
    value = Value(copy, [None, None], {}, sources, settings.current(copy.flags), buffer.table.site, None, target=0)
    return buffer.table.track(storage, storage.nbytes(), value)


def _find_by_contents(cast: Tensor, regions: _Regions) -> _Origin | None:
    """Find a tracked result that gives the same bits as `cast` when it is converted to the dtype of `cast`.

    The result need not be the tensor that was really cast, since any match recomputes the same bits.
    """
    count = cast.numel()
    for buffer in buffers.latest_buffers(_CANDIDATES):
        if buffer.no_grad is None or buffer.table not in regions:
            continue
        dtype, witness = buffer.no_grad
        if dtype == cast.dtype or buffer.nbytes != count * dtype.itemsize or cast.is_neg():
            continue
        storage = revive(buffer)
        if storage is None or storage.nbytes() != buffer.nbytes:
            continue
        flat = torch.Size([count]), (1,), 0, False, False
        values, bits = (
            _tensors.view_of(storage, (dtype, *flat)),
            _tensors.view_of(cast.untyped_storage(), (torch.int16, *flat)),
        )
        with unobserved():
            pairs = zip(values.split(_COMPARED_AT_ONCE), bits.split(_COMPARED_AT_ONCE), strict=True)
            same = all(torch.equal(part.to(cast.dtype).view(torch.int16), wanted) for part, wanted in pairs)
        if same:
            source = _tensors.view_of(storage, (dtype, cast.shape, cast.stride(), 0, False, False))
            if not buffer.doubt(_tensors.with_counter_of(witness, source), storage):
                return buffer, source
    return None


def _find_by_node(cast: Tensor, regions: _Regions) -> _Origin | None:
    """Find the tracked result that `cast` was made from, by walking back through the autograd graph.

    The walk passes through view ops until it reaches a node that `_mark` has noted. The same views are then applied to
    that node's result.
    """
    node = cast_node = nodes.node_of(cast)
    views: list[Any] = []
    while True:
        node, output = nodes.first_input_of(node)
        origin = None if node is None else node.metadata.get(_KEY, {}).get(output)
        if origin is not None:
            break
        name = type(node).__name__
        # The node of `view()` does not record the new shape. So we can repeat a `view()` only if it comes directly
        # before the cast, where its shape is that of `cast`.
        if name not in _VIEWS and not (name == "ViewBackward0" and not views):
            return None
        views.append(node)

    reference, geometry, witness = origin
    storage = revive(reference)
    buffer = buffers.find(id(storage))
    if storage is None or buffer is None or buffer.table not in regions or storage.device != cast.device:
        return None
    # A cast that was made before the scope closed may hold the contents from before an in-place write.
    if nodes.number_of(cast_node) < regions[buffer.table].closed_at:
        return None
    if version_of(witness) != buffer.version or storage.nbytes() != buffer.nbytes:
        return None
    source = _tensors.with_counter_of(witness, _tensors.view_of(storage, geometry))
    with unobserved():
        for view in reversed(views):
            name = type(view).__name__
            source = _VIEWS[name](view, source) if name in _VIEWS else source.view(cast.shape)
    if source.shape != cast.shape or buffer.doubt(source, storage):
        return None
    # Compare the contents too, where waiting for the device is acceptable. Assigning to `.data` changes a tensor's
    # contents without changing its autograd node.
    if cast.is_cpu or buffer.table.is_careful:
        with unobserved():
            if not torch.equal(_as_integers(source.to(cast.dtype)), _as_integers(cast)):
                return None
    return buffer, source


def _as_integers(tensor: Tensor) -> Tensor:
    """View `tensor` as integers, to compare bits. `torch.equal` rejects some dtypes, and finds NaN unequal to NaN."""
    tensor = tensor.resolve_conj().resolve_neg()
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.view(_INTEGERS[real.itemsize])
