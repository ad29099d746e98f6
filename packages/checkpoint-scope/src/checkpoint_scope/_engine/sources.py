"""Turning a call into a step before it runs: finding out where each of its tensor arguments comes from."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .. import _reasons, _tensors
from .._errors import Site
from .._graph import settings
from .._graph.recipes import Place, Scratch, Source, Step, Value
from .._history import Turn
from .._ops import Op, describe, tensors_in
from .._torch.tensors import version_of
from . import buffers
from .buffers import Buffer
from .gaps import Gaps, fills_a_part
from .region import Region

_HOLDS_TENSORS = (Tensor, list)
_NOTHING: Mapping[Any, Source] = {}


def scratch_for(arguments: Mapping[Any, Tensor | None]) -> dict[Any, Source]:
    """Sources for arguments, given by their place, that an op only writes."""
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
        """`given` has the sources of the arguments whose present contents the op does not read, by their place."""
        sources: list[Source] = []
        gapped, gapped_kwargs = [*args], {**kwargs}
        for index, argument in enumerate(args):
            if type(argument) in _tensors.PLAIN_TYPES and not given:  # the usual case of the next branch, only faster
                sources.append(self._source(index, argument))
                gapped[index] = None
            elif isinstance(argument, _HOLDS_TENSORS):
                gapped[index] = self._take(index, argument, sources, given)
        for keyword, argument in kwargs.items():
            if isinstance(argument, _HOLDS_TENSORS):
                gapped_kwargs[keyword] = self._take(keyword, argument, sources, given)
        step = Step(op, gapped, gapped_kwargs, sources, settings.current(op.uses_libraries), self.site, target)
        step.turn = self.turn
        return step

    def for_write(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Step | None:
        """For an op that writes one tensor. None if it changes only that tensor's shape or strides."""
        (target,) = op.written(args, kwargs)
        storage = _tensors.storage_of(target)
        buffer = buffers.find(id(storage))
        if storage is None or target.is_inference() or buffer is None or buffer.table is not self._region.buffers:
            raise Unrecordable(_reasons.LATER_SCOPE if buffer else _reasons.SIDE_EFFECTS)
        place = op.place(op.writes[0], args)
        replaces = op.overwrites and _tensors.covers(target, storage) and not (target.is_conj() or target.is_neg())
        if replaces:  # unless the target is also an input: a kernel that reads it sees what it has written so far
            replaces = sum(_tensors.storage_of(t) is storage for t in tensors_in([args, *kwargs.values()])) == 1
        if buffer.value is None and not replaces and fills_a_part(op, args, target):
            step: Step | None = self._for_part(op, args, kwargs, place, buffer, target)
        elif reason := (buffer.unrecorded_change if replaces else buffer.doubt)(target, storage):
            raise Unrecordable(reason)
        else:
            buffer.gaps = None
            given = scratch_for({place: target}) if replaces else _NOTHING
            step = None if op.reshapes else self.for_call(op, args, kwargs, given, place)
        # Looking at another argument on the same storage may have found a doubt, and stored the buffer.
        if buffer.is_stored:
            raise Unrecordable(_reasons.CHANGED)
        return step

    def for_fill(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], result: Tensor) -> Step | None:
        """For an op such as `zeros_like`, once it has run. None if its result is no plain tensor."""
        storage = _tensors.storage_of(result)
        if storage is None or not _tensors.is_ordinary(result) or result.is_conj() or result.is_neg():
            return None
        fill, fill_args, fill_kwargs = op.as_fill(args, kwargs)
        sources: list[Source] = [(0, Scratch.like(result), None)]
        step = Step(fill, fill_args, fill_kwargs, sources, settings.current(fill.uses_libraries), self.site, target=0)
        step.turn = self.turn
        return step

    def _for_part(
        self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], place: Place, buffer: Buffer, target: Tensor
    ) -> Step:
        """For a write to a part of uninitialised memory. The first such write starts from a recipe that allocates."""
        if reason := buffer.unrecorded_change(target, target.untyped_storage()):
            raise Unrecordable(reason)
        if buffer.gaps is None:
            empty = describe(torch.ops.aten.empty.memory_format)
            options = {"dtype": torch.uint8, "device": target.device}
            allocate = Step(empty, [(buffer.nbytes,)], options, [], settings.current(empty.uses_libraries), self.site)
            buffer.gaps = Gaps(Value(allocate, buffer.nbytes), target.itemsize)
        if buffer.gaps.itemsize != target.itemsize or buffer.nbytes % target.itemsize:
            raise Unrecordable(_reasons.UNINITIALISED)
        return self.for_call(op, args, kwargs, {place: (place, buffer.gaps.value, _tensors.geometry_of(target))}, place)

    def _take(self, place: Any, argument: Any, sources: list[Source], given: Mapping[Any, Source]) -> Any:
        """Move the tensors of an argument to `sources`, and return what is left of it."""
        if type(argument) is list:
            return tuple(
                self._take((place, index), item, sources, _NOTHING) if isinstance(item, Tensor) else item
                for index, item in enumerate(argument)
            )
        sources.append(given.get(place) or self._source(place, argument))
        return None

    def _source(self, place: Place, tensor: Tensor) -> Source:
        storage = _tensors.storage_of(tensor)
        if storage is None:
            raise Unrecordable(_reasons.NOT_PLAIN)
        buffer, region = buffers.find(id(storage)), self._region
        if buffer is not None:
            if buffer is region.latest.buffer and tensor is region.latest.result and not version_of(tensor):
                reason, geometry = None, None
            elif tensor.is_nested or tensor.is_inference():
                raise Unrecordable(_reasons.NOT_PLAIN)
            else:
                # Storing the results of earlier scopes bounds each replay to one scope.
                reason = buffer.doubt(tensor, storage) if buffer.table is region.buffers else _reasons.LATER_SCOPE
                geometry = _tensors.geometry_of(tensor)
            if reason is None and buffer.value is not None:
                return place, buffer.value, geometry
            buffer.store(storage, reason or _reasons.CHANGED)
        return self._input(place, tensor, storage)

    def _input(self, place: Place, tensor: Tensor, storage: UntypedStorage) -> Source:
        if id(storage) in self.gathered:
            raise Unrecordable(_reasons.GATHERED)
        held = self._region.input_for(tensor, storage)
        if held is None:
            raise Unrecordable(_reasons.NOT_PLAIN)
        if place in self.to_copy:
            held.preserve(storage)
        return place, held, None
