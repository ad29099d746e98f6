"""Recipes: the graph of recorded ops from which dropped tensors are recomputed.

References point only from a result to what it was made of. So Python's reference counts free each part, and each
recomputed tensor, at the moment when no saved tensor can need it any more.
"""

import copy
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._errors import Site
from ._inputs import Input
from ._ops import Op
from ._random import Draw
from ._settings import Settings
from ._tensors import Geometry, geometry_of

#: Where a tensor goes in a call: an index of `args`, a keyword, or either and an index in the list found there.
Place = int | str | tuple[int | str, int]
#: A geometry of None stands for a value as its op returned it.
Source = tuple[Place, "Value | Input | Scratch", Geometry | None]

_order = itertools.count()


class Scratch(NamedTuple):
    """A tensor whose contents do not matter to the op, such as the target of a fill."""

    device: torch.device
    geometry: Geometry

    @classmethod
    def like(cls, tensor: Tensor) -> "Scratch":
        return cls(tensor.device, geometry_of(tensor))

    def allocate(self) -> Tensor:
        dtype, shape, strides, *_ = self.geometry
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)


class Step:
    """One recorded call. `args` and `kwargs` have gaps for the tensors, which `sources` fill."""

    __slots__ = ("args", "claim", "draw", "kwargs", "op", "settings", "siblings", "site", "sources", "target")

    def __init__(
        self, op: Op, args: list[Any], kwargs: dict[str, Any], sources: list[Source], settings: Settings, site: Site
    ) -> None:
        self.op, self.args, self.kwargs, self.settings, self.site = op, args, kwargs, settings, site
        #: None once a replay has used them up.
        self.sources: list[Source] | None = sources
        self.draw: Draw | None = None
        #: The source that an in-place op writes, which is also its result.
        self.target: Place | None = None
        #: For an op with several results, each that is tracked, by its position.
        self.siblings: dict[int, weakref.ref[Value]] | None = None
        #: When the inputs of this step and of its ancestors were last claimed, and whether all were intact.
        self.claim = (-1, False)


class Value:
    """The contents of one storage between two writes."""

    __slots__ = ("__weakref__", "checksum", "data", "lent", "op", "order", "readers", "step")

    def __init__(self, step: Step) -> None:
        #: How to compute it. None once `data` is there.
        self.step: Step | None = step
        self.op = step.op
        self.order = next(_order)
        #: A tensor on the recomputed storage.
        self.data: Tensor | None = None
        #: What custom Functions were given in its place, which their backward may overwrite.
        self.lent: Tensor | None = None
        #: At least the number of uses that steps yet to run will make of it.
        self.readers = 0
        #: With verify=True, of the value in forward, and the line that made it.
        self.checksum: tuple[int, str] | None = None


def ancestors(values: Iterable[Value], skip: Callable[[Step], bool] | None = None) -> list[Value]:
    """Those of `values` and of all they are made from that have yet to be computed, in the order of forward."""
    found: set[Value] = set()
    stack = list(values)
    while stack:
        value = stack.pop()
        step = value.step
        if step is None or value in found or (skip is not None and skip(step)):
            continue
        found.add(value)
        for _, source, _ in step.sources or ():
            if type(source) is Value:
                stack.append(source)
    return sorted(found, key=attrgetter("order"))


def inputs_of(values: Iterable[Value], visited: set[Step] | None = None) -> Iterator[Input]:
    """The inputs that `values` need, other than through the `visited` steps, to which this adds."""
    visited = set() if visited is None else visited
    for ancestor in ancestors(values, visited.__contains__):
        if (step := ancestor.step) is not None:
            visited.add(step)
            yield from (source for _, source, _ in step.sources or () if type(source) is Input)


def claim_inputs(value: Value, epoch: int, on_claim: Callable[[Input], None] | None = None) -> bool:
    """Hold the inputs that `value` needs; False if one is changed or gone. Visits a step once in each epoch."""
    for ancestor in ancestors([value], lambda step: step.claim[0] == epoch):
        step = ancestor.step
        assert step is not None
        intact = step.sources is not None
        for _, source, _ in step.sources or ():
            if type(source) is Input:
                intact = intact and source.claim()
                if intact and on_claim is not None:
                    on_claim(source)
            elif type(source) is Value and source.step is not None:
                intact = intact and source.step.claim[1]
        step.claim = (epoch, intact)
    return value.step is None or value.step.claim[1]


def duplicate(values: Iterable[Value]) -> dict[Value, Value]:
    """Copy the recipes of `values`, so that a replay, which uses recipes up, leaves them for a later one."""
    copies: dict[Any, Any] = {}
    for value in ancestors(values):
        twin = copies[value] = copy.copy(value)
        twin.readers = 0
        step = value.step
        assert step is not None
        if step not in copies:
            copies[step] = _duplicate_step(step, copies)
        twin.step = copies[step]
        for position, sibling in (step.siblings or {}).items():
            if sibling() is value:
                copies[step].siblings[position] = weakref.ref(twin)
    return copies


def _duplicate_step(step: Step, copies: dict[Any, Any]) -> Step:
    twin = copy.copy(step)
    twin.siblings = None if step.siblings is None else {}
    if step.sources is not None:
        twin.sources = []
        for place, source, geometry in step.sources:
            if type(source) is Input and source not in copies:
                copies[source] = source.for_one_pass()
            source = copies.get(source, source)
            if type(source) is Value:
                source.readers += 1
            twin.sources.append((place, source, geometry))
    return twin
