"""Turning a call into a `Step`, its record, before it runs: finding out where each tensor argument comes from.

The *place* of an argument is its index or keyword in the call.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _reasons, _tensors
from .._errors import Site
from .._graph import settings
from .._graph.recipes import Place, Scratch, Source, Step, Value
from .._history import Turn
from .._ops import Op, describe, tensors_in
from .._tensors import geometry_of, storage_of
from .._torch.tensors import version_of
from .buffers import Buffer, find
from .gaps import Gaps, fills_a_part
from .region import Region

#: What a dispatch mode can get where the schema has a tensor.
_NO_TENSORS = frozenset([int, float, bool, complex, type(None)])
_NOTHING: Mapping[Any, Source] = {}


def scratch_for(arguments: Mapping[Any, Tensor | None]) -> dict[Any, Source]:
    """Return a `Scratch` source for each of these arguments, which the op writes without reading. Keys are places."""
    return {place: (place, Scratch.like(tensor), None) for place, tensor in arguments.items() if tensor is not None}


class Unrecordable(Exception):
    """Carries the reason why a call's results are stored."""


class StepMaker:
    """Makes the steps of one region. Its methods raise `Unrecordable` for a call that cannot have a step."""

    def __init__(self, region: Region) -> None:
        self._region = region
        #: The innermost open scope, which errors name.
        self.site: Site = region.site
        #: The ids of the storages that FSDP filled in this scope. It will free them, so no recipe may read them.
        self.gathered: set[int] = set()
        #: The op that is being recorded, and the places of the inputs that it needs copies of.
        self.turn: Turn | None = None
        self.to_copy: Collection[Hashable] = ()

    def for_call(
        self,
        op: Op,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        given: Mapping[Any, Source] = _NOTHING,
        target: Place | None = None,
    ) -> Step:
        """Return the step for this call.

        `given` has the sources of the arguments whose present contents the op does not read, by their place.
        """
        region, gapped = self._region, [*args]
        arguments: Any = gapped
        if op.tensor_places is not None and not given:
            sources: list[Source] = []
            places: Any = op.tensor_places[len(args)]
        else:
            gapped, kwargs, arguments = _take_tensors(args, kwargs)
            sources, places = [*given.values()], [place for place in arguments if place not in given]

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
                # Storing the results of earlier scopes bounds each replay to one scope.
                reason = buffer.doubt(tensor, storage) if buffer.table is region.buffers else _reasons.LATER_SCOPE
                if reason is None and (value := buffer.value) is not None:
                    sources.append((place, value, geometry_of(tensor)))
                    continue
                buffer.store(storage, reason or _reasons.CHANGED)
            if self.gathered and id(storage) in self.gathered:
                raise Unrecordable(_reasons.GATHERED)
            held = region.input_for(tensor, storage)
            if held is None:
                raise Unrecordable(_reasons.NOT_PLAIN)
            if place in self.to_copy:
                held.preserve(storage)
            sources.append((place, held, None))
        return Step(op, gapped, kwargs, sources, settings.current(op.flags), self.site, self.turn, target)

    def for_write(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Step | None:
        """Return the step for an op that writes one tensor, or None if it changes only the shape or strides."""
        (target,) = op.written(args, kwargs)
        storage = _tensors.storage_of(target)
        buffer = find(id(storage))
        if storage is None or target.is_inference() or buffer is None or buffer.table is not self._region.buffers:
            raise Unrecordable(_reasons.LATER_SCOPE if buffer else _reasons.SIDE_EFFECTS)
        place = op.place(op.writes[0], args)
        replaces = op.overwrites and _tensors.covers(target, storage) and not (target.is_conj() or target.is_neg())
        if replaces:  # unless the target is also an input: a kernel that reads it sees what it has written so far
            replaces = sum(_tensors.storage_of(t) is storage for t in tensors_in([args, *kwargs.values()])) == 1
        if buffer.value is None and not replaces and fills_a_part(op, args, target):
            step: Step | None = self._for_part(op, args, kwargs, place, buffer, target)
        elif reason := buffer.doubt(target, storage, needs_value=not replaces):
            raise Unrecordable(reason)
        else:
            buffer.gaps = None
            given = scratch_for({place: target}) if replaces else _NOTHING
            step = None if op.reshapes else self.for_call(op, args, kwargs, given, place)
        # Looking at another argument on the same storage may have found an unrecorded change, and stored the buffer.
        if buffer.is_stored:
            raise Unrecordable(_reasons.CHANGED)
        return step

    def for_fill(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], result: Tensor) -> Step | None:
        """Return the step for an op such as `zeros_like`, once it has run. None if its result is no plain tensor."""
        storage = _tensors.storage_of(result)
        if storage is None or not _tensors.is_ordinary(result) or result.is_conj() or result.is_neg():
            return None
        fill, fill_args, fill_kwargs = op.as_fill(args, kwargs)
        sources: list[Source] = [(0, Scratch.like(result), None)]
        now = settings.current(fill.flags)
        return Step(fill, fill_args, fill_kwargs, sources, now, self.site, self.turn, target=0)

    def _for_part(
        self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], place: Place, buffer: Buffer, target: Tensor
    ) -> Step:
        """Return the step for a write to a part of uninitialised memory. The first one reads a step that allocates."""
        if reason := buffer.doubt(target, target.untyped_storage(), needs_value=False):
            raise Unrecordable(reason)
        if buffer.gaps is None:
            empty = describe(torch.ops.aten.empty.memory_format)
            options = {"dtype": torch.uint8, "device": target.device}
            now = settings.current(empty.flags)
            allocate = Step(empty, [(buffer.nbytes,)], options, [], now, self.site, None, None)
            buffer.gaps = Gaps(Value(allocate, buffer.nbytes), target.itemsize)
        if buffer.gaps.itemsize != target.itemsize or buffer.nbytes % target.itemsize:
            raise Unrecordable(_reasons.UNINITIALISED)
        return self.for_call(op, args, kwargs, {place: (place, buffer.gaps.value, _tensors.geometry_of(target))}, place)


def _take_tensors(
    args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any], dict[Any, Tensor]]:
    """Return the arguments with None in place of their tensors, and those tensors by their place."""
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
