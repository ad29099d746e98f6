"""Making a cast of a scope's result recomputable, when the cast is made after the scope has closed.

Under autocast, `x @ w` saves a bf16 copy of `x`, and not `x` itself. If `x` comes from a closed scope, no recorder has
seen that copy being made, yet it is the tensor to drop. The pack hook recognises it in one of two ways:

- By its node. The cast's `ToCopyBackward0` node leads back to the node of `x`. So while the scope is open, we *mark*
  the node of each result: we note in the node's metadata which storage and which view that result is.
- By its contents, if it needs no gradient and so has no node. That is done only on the CPU, where reading a tensor
  waits for nothing.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .. import _ops, _tensors
from .._graph import settings
from .._graph.recipes import Scratch, Source, Step, Value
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
    """Marks the results of one open scope: notes on their nodes which storage they are, so that casts can be traced.

    A result gets its node only after the recorder has returned it. So the recorder calls `look_at` for each
    result when the next op arrives.

    Marking covers a result as its op returned it. A tensor can also be *watched*, by weak reference. If it is still
    alive when the scope closes, it is marked as it is then, views included, and the region learns that a later op may
    still save it. Watching is cheaper than marking, since most results die in the scope. But a weak reference to a
    tensor blocks swap_tensors. So we watch all results only under autocast, and otherwise only the scope's last.

    Marking takes as long as recording, and most scopes never have a result cast. So results other than the last are
    marked only in a scope's first, *careful* runs (see _history.py), and in all runs of a scope that has had a cast.
    """

    def __init__(self, table: BufferTable) -> None:
        self._table = table
        self._watched: list[weakref.ref[Tensor]] = []
        self._watches_all = self._marks_all = False
        #: Whether `look_at` has anything to do.
        self.is_looking = False
        #: Whether the latest result comes from a recorded op, and `mark` has yet to see it.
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
            return  # a link in a chain of tiny ops is not worth the time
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
        """Watch and mark the scope's last result, for which no next op will call `look_at`."""
        self.watch(result)
        if self.is_unmarked and not (type(result) is Tensor and result.requires_grad):  # left to `mark_survivors`
            self.mark(result)

    def mark_survivors(self) -> list[Any]:
        """Mark the watched tensors that are still alive, and return their nodes."""
        watched, self._watched, marked = self._watched, [], []
        for reference in watched:
            tensor = revive(reference)
            if tensor is not None and (found := self._buffer_of(tensor)) is not None:
                storage, buffer = found
                root = root_of(tensor)
                # Asking a view for its node after a write to its base can raise.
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


#: A tracked buffer, and the view of its storage that was cast.
_Origin = tuple[Buffer, Tensor]
_Regions = Mapping[BufferTable, Region]


def track_cast(tensor: Tensor, storage: UntypedStorage, regions: _Regions) -> Buffer | None:
    """If `tensor` is an unchanged cast of a result of these closed regions, or a view of one, track its storage too."""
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
    step = Step(copy, [None, None], {}, sources, settings.current(copy.flags), buffer.table.site, None, target=0)
    return buffer.table.track(storage, storage.nbytes(), Value(step, storage.nbytes()))


def _find_by_contents(cast: Tensor, regions: _Regions) -> _Origin | None:
    """Find a result that gives the same bits when its storage is cast element by element. Any such result will do."""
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
    """Follow the cast's node back through views to a marked node, and take the same views of the marked result."""
    node = cast_node = nodes.node_of(cast)
    views: list[Any] = []
    while True:
        node, output = nodes.first_input_of(node)
        origin = None if node is None else node.metadata.get(_KEY, {}).get(output)
        if origin is not None:
            break
        name = type(node).__name__
        # A reshape does not save its new shape, so it can be followed only where the cast has that shape.
        if name not in _VIEWS and not (name == "ViewBackward0" and not views):
            return None
        views.append(node)

    reference, geometry, witness = origin
    storage = revive(reference)
    buffer = buffers.find(id(storage))
    if storage is None or buffer is None or buffer.table not in regions or storage.device != cast.device:
        return None
    if nodes.number_of(cast_node) < regions[buffer.table].closed_at:  # cast in the scope, maybe before a write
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
    if cast.is_cpu or buffer.table.is_careful:  # assigning to `.data` gives a tensor other contents and leaves its node
        with unobserved():
            if not torch.equal(_as_integers(source.to(cast.dtype)), _as_integers(cast)):
                return None
    return buffer, source


def _as_integers(tensor: Tensor) -> Tensor:
    """The bits of a tensor. `torch.equal` refuses some dtypes, and finds a NaN unequal to itself."""
    tensor = tensor.resolve_conj().resolve_neg()
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.view(_INTEGERS[real.itemsize])
