"""Turning a call into a step before it runs: finding out where each of its tensor arguments comes from."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, UntypedStorage

from .. import _reasons, _tensors
from .._errors import Site
from .._graph import settings
from .._graph.recipes import Place, Scratch, Source, Step
from .._ops import Op, tensors_in
from .._torch.tensors import version_of
from . import buffers
from .region import Region

_HOLDS_TENSORS = (Tensor, list)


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

    def for_call(
        self,
        op: Op,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        unread: Sequence[Any] = (),
        target: Place | None = None,
    ) -> Step:
        """`unread` has the places of the tensors whose contents the result does not depend on."""
        sources: list[Source] = []
        gapped, gapped_kwargs = [*args], {**kwargs}
        for index, argument in enumerate(args):
            if isinstance(argument, _HOLDS_TENSORS):
                gapped[index] = self._take(index, argument, sources, unread)
        for keyword, argument in kwargs.items():
            if isinstance(argument, _HOLDS_TENSORS):
                gapped_kwargs[keyword] = self._take(keyword, argument, sources, unread)
        return Step(op, gapped, gapped_kwargs, sources, settings.current(op.uses_libraries), self.site, target)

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
        if not (replaces and buffer.value is None) and (reason := buffer.doubt(target, storage)):
            raise Unrecordable(reason)
        step = None if op.reshapes else self.for_call(op, args, kwargs, (place,) if replaces else (), place)
        # Looking at another argument on the same storage may have found a doubt, and stored the buffer.
        if buffer.is_stored or not buffer.can_follow_write(target):
            raise Unrecordable(_reasons.CHANGED)
        return step

    def for_fill(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], result: Tensor) -> Step | None:
        """For an op such as `zeros_like`, once it has run. None if its result is no plain tensor."""
        storage = _tensors.storage_of(result)
        if storage is None or not _tensors.is_ordinary(result) or result.is_conj() or result.is_neg():
            return None
        fill, fill_args, fill_kwargs = op.as_fill(args, kwargs)
        sources: list[Source] = [(0, Scratch.like(result), None)]
        return Step(fill, fill_args, fill_kwargs, sources, settings.current(fill.uses_libraries), self.site, target=0)

    def _take(self, place: Any, argument: Any, sources: list[Source], unread: Sequence[Any]) -> Any:
        """Move the tensors of an argument to `sources`, and return what is left of it."""
        if type(argument) is list:
            return tuple(
                self._take((place, index), item, sources, ()) if isinstance(item, Tensor) else item
                for index, item in enumerate(argument)
            )
        sources.append((place, Scratch.like(argument), None) if place in unread else self._source(place, argument))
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
        return place, held, None
