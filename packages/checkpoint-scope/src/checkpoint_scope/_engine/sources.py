"""Building the `Value` that records a call of an op, by finding out where each tensor argument comes from.

The *place* of an argument is its index or keyword in the call.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor

from .. import _reasons, _tensors
from .._errors import Site
from .._graph.recipes import Place, Scratch, Source, Value
from .._graph.settings import current
from .._history import Turn
from .._ops import Op, describe, tensors_in
from .._tensors import geometry_of, storage_of
from .._torch.tensors import version_of
from .buffers import Buffer, find
from .gaps import Gaps, fills_a_part
from .region import Region

#: The types of non-tensor values that a dispatch mode can receive for an argument whose schema type is Tensor.
_NO_TENSORS = frozenset([int, float, bool, complex, type(None)])
_NOTHING: Mapping[Any, Source] = {}


def scratch_for(arguments: Mapping[Any, Tensor | None]) -> dict[Any, Source]:
    """Describe tensor arguments that the op writes without reading, so that a replay allocates empty ones for them.

    Both `arguments` and the returned dict are keyed by the argument's index or keyword.
    """
    return {place: (place, Scratch.like(tensor), None) for place, tensor in arguments.items() if tensor is not None}


class Unrecordable(Exception):
    """Raised when a call cannot be recorded, so its results must be stored. The argument is the reason."""


class ValueMaker:
    """Builds the `Value` that records each call in a scope. Its methods raise `Unrecordable` if that is impossible."""

    def __init__(self, region: Region) -> None:
        self._region = region
        #: The name and source location of the innermost open scope, for error messages.
        self.site: Site = region.site
        #: The ids of the storages into which FSDP gathered weights in this scope. FSDP will free them before backward,
        #: so an op that reads one is not recorded.
        self.gathered: set[int] = set()
        #: `turn` identifies the op that is being recorded. `to_copy` has the indices or keywords of its arguments that
        #: must be copied, because earlier runs of the scope saw them change before backward.
        self.turn: Turn | None = None
        self.to_copy: Collection[Hashable] = ()

    def for_call(
        self,
        op: Op,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        given: Mapping[Any, Source] = _NOTHING,
        target: Place | None = None,
    ) -> Value:
        """Return the `Value` that records this call of `op`.

        `given` supplies ready-made sources, by index or keyword, for arguments that should not be looked up, such as
        the target of a fill. `target` is the index or keyword of the argument that an in-place op writes.
        """
        region = self._region
        arguments: Any
        if op.tensor_places is not None and not given:
            arguments = gapped = [*args]
            sources: list[Source] = []
            places: Any = op.tensor_places[len(args)]
        else:
            gapped, kwargs, arguments = _take_tensors(args, kwargs)
            sources, places = [*given.values()], filterfalse(given.__contains__, arguments)

        for place in places:
            tensor = arguments[place]
            storage = storage_of(tensor)
            if storage is None:
                if type(tensor) in _NO_TENSORS:
                    continue
                raise Unrecordable(_reasons.NOT_PLAIN)
            arguments[place] = None
            buffer = find(id(storage))
            if buffer is not None:
                if buffer is region.latest_buffer and tensor is region.latest_result and not version_of(tensor):
                    assert buffer.value is not None
                    sources.append((place, buffer.value, None))
                    continue
                if tensor.is_nested or tensor.is_inference():
                    raise Unrecordable(_reasons.NOT_PLAIN)
                # If the argument is a result of an earlier scope, store it. Recomputation then never reaches back
                # further than one scope.
                reason = buffer.doubt(tensor, storage) if buffer.table is region.buffers else _reasons.LATER_SCOPE
                if reason is None and (value := buffer.value) is not None:
                    sources.append((place, value, geometry_of(tensor)))
                    continue
                buffer.store(storage, reason or _reasons.CHANGED)
            if self.gathered and id(storage) in self.gathered:
                raise Unrecordable(_reasons.GATHERED)
            held = region.input_for(tensor, storage, self.turn, place, place in self.to_copy)
            if held is None:
                raise Unrecordable(_reasons.NOT_PLAIN)
            sources.append((place, held, None))
        return Value(op, gapped, kwargs, sources, current(op.flags), self.site, self.turn, target)

    def for_write(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Value | None:
        """Return the `Value` for an op that writes one tensor, or None if the op changes only the shape or strides."""
        (target,) = op.written(args, kwargs)
        storage = _tensors.storage_of(target)
        buffer = find(id(storage))
        if storage is None or target.is_inference() or buffer is None or buffer.table is not self._region.buffers:
            raise Unrecordable(_reasons.LATER_SCOPE if buffer else _reasons.SIDE_EFFECTS)
        place = op.place(op.writes[0], args)
        replaces = op.overwrites and _tensors.covers(target, storage) and not (target.is_conj() or target.is_neg())
        # The old contents still matter if the target shares its storage with another argument, which the op reads.
        if replaces:
            replaces = sum(_tensors.storage_of(t) is storage for t in tensors_in([args, *kwargs.values()])) == 1
        if buffer.value is None and not replaces and fills_a_part(op, args, target):
            written: Value | None = self._for_part(op, args, kwargs, place, buffer, target)
        elif reason := buffer.doubt(target, storage, needs_value=not replaces):
            raise Unrecordable(reason)
        else:
            buffer.gaps = None
            given = scratch_for({place: target}) if replaces else _NOTHING
            written = None if op.reshapes else self.for_call(op, args, kwargs, given, place)
        # `for_call` may have found an unrecorded change through another argument on the target's storage. The target is
        # then stored, and the write must not be recorded.
        if buffer.is_stored:
            raise Unrecordable(_reasons.CHANGED)
        return written

    def for_fill(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], result: Tensor) -> Value | None:
        """Return the `Value` for an op such as `zeros_like` that has just run, or None if `result` is not plain."""
        storage = _tensors.storage_of(result)
        if storage is None or not _tensors.is_ordinary(result) or result.is_conj() or result.is_neg():
            return None
        fill, fill_args, fill_kwargs = op.as_fill(args, kwargs)
        sources: list[Source] = [(0, Scratch.like(result), None)]
        now = current(fill.flags)
        return Value(fill, fill_args, fill_kwargs, sources, now, self.site, self.turn, target=0)

    def _for_part(
        self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], place: Place, buffer: Buffer, target: Tensor
    ) -> Value:
        """Return the `Value` for an op that writes part of an uninitialised storage.

        For the first such write, also record a `torch.empty` call that allocates the storage during recomputation.
        """
        if reason := buffer.doubt(target, target.untyped_storage(), needs_value=False):
            raise Unrecordable(reason)
        if buffer.gaps is None:
            empty = describe(torch.ops.aten.empty.memory_format)
            options = {"dtype": torch.uint8, "device": target.device}
            now = current(empty.flags)
            allocate = Value(empty, [(buffer.nbytes,)], options, [], now, self.site, None, None)
            allocate.nbytes = buffer.nbytes
            buffer.gaps = Gaps(allocate, target.itemsize)
        if buffer.gaps.itemsize != target.itemsize or buffer.nbytes % target.itemsize:
            raise Unrecordable(_reasons.UNINITIALISED)
        return self.for_call(op, args, kwargs, {place: (place, buffer.gaps.value, _tensors.geometry_of(target))}, place)


def _take_tensors(
    args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any], dict[Any, Tensor]]:
    """Return `args` and `kwargs` with each tensor replaced by None, and a dict of those tensors by their `Place`."""
    tensors: dict[Any, Tensor] = {}

    def take(place: Any, argument: Any) -> Any:
        if isinstance(argument, Tensor):
            tensors[place] = argument
            return None
        return argument

    def take_all(key: int | str, argument: Any) -> Any:
        if type(argument) is list:
            return tuple([take((key, index), item) for index, item in enumerate(argument)])
        return take(key, argument)

    gapped = [take_all(index, argument) for index, argument in enumerate(args)]
    return gapped, {keyword: take_all(keyword, argument) for keyword, argument in kwargs.items()}, tensors
