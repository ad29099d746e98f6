"""Recipes: the graph of recorded ops from which dropped tensors are recomputed.

A `Value` is what a storage holds at one time, and a `Step` is the call that produced it. References point only from a
result to what it was made of. So Python's reference counts free each part, and each recomputed tensor, at the moment
when no saved tensor can need it any more.

This module is the only one that changes `Value.readers`, the count that says whether memory may be overwritten.
"""

import copy
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._chains import Link
from .._errors import Site
from .._history import Turn
from .._ops import Op
from .._tensors import Geometry, copy_of, geometry_of, view_like, view_of
from .inputs import Input
from .rng import Draw
from .settings import Settings

#: Where a tensor goes in a call: an index of `args` or a keyword. For a tensor in a list, it is a pair: the place of
#: the list, and the tensor's index in it.
Place = int | str | tuple[int | str, int]
#: One tensor argument: its place, where its storage comes from, and which view of that storage it is. A geometry of
#: None means the tensor as it comes, such as a value as its op returned it.
Source = tuple[Place, "Value | Input | Scratch", Geometry | None]

_order = itertools.count()
#: How many steps in a row may be freed by recursion before one of them holds its sources in a `Link`.
_LONGEST_STRETCH = 32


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
    """One recorded call. `args` and `kwargs` have gaps for the tensors, which `sources` fill. It can run only once."""

    __slots__ = (
        "args",
        "claim",
        "draw",
        "kwargs",
        "op",
        "settings",
        "siblings",
        "site",
        "sources",
        "stretch",
        "target",
        "turn",
    )

    def __init__(
        self,
        op: Op,
        args: list[Any],
        kwargs: Mapping[str, Any],
        sources: list[Source],
        settings: Settings,
        site: Site,
        turn: Turn | None,
        target: Place | None,
    ) -> None:
        self.op = op
        self.args = args
        self.kwargs = kwargs
        self.settings = settings
        self.site = site
        #: For an in-place op, the place of the source that it writes. That tensor is also its result.
        self.target = target
        #: The run of the scope, the op's name, and how many ops of that name came before. None for a step that the
        #: engine added and the program never called.
        self.turn = turn
        #: For a random op, the state of the generator.
        self.draw: Draw | None = None
        #: For an op with several results, the value of each that has one, by its position among the results.
        self.siblings: dict[int, weakref.ref[Value]] | None = None
        #: The `Region.epoch` in which `claim_inputs` last visited this step, and whether all the inputs behind it were
        #: intact.
        self.claim = (-1, False)
        stretch = 0
        for _, source, _ in sources:
            if type(source) is Value:
                source.readers += 1
                if source.stretch > stretch:
                    stretch = source.stretch
        #: None once a replay has taken them.
        self.sources: list[Source] | None = sources
        if stretch == _LONGEST_STRETCH:
            self.sources, stretch = Link(sources), 0
        #: The most steps, counting this one, that lie between its results and a step whose sources are a `Link`.
        self.stretch: int = stretch + 1

    def take_sources(self) -> list[Source] | None:
        """Hand the sources to the replay that runs this step. The step no longer counts in their `readers`."""
        sources, self.sources = self.sources, None
        for _, source, _ in sources or ():
            if type(source) is Value:
                source.readers -= 1
        return sources


class Value:
    """The contents of one storage between two writes.

    Invariant: exactly one of `step` and `data` is set. A replay sets `data` and clears `step`.
    """

    __slots__ = (
        "__weakref__",
        "checksum",
        "data",
        "is_checked",
        "lent",
        "nbytes",
        "op",
        "order",
        "readers",
        "step",
        "stretch",
        "turn",
        "viewed",
    )

    def __init__(self, step: Step, nbytes: int) -> None:
        self.step: Step | None = step
        self.nbytes = nbytes
        #: A tensor on the recomputed storage.
        self.data: Tensor | None = None
        #: The geometry that `view` was last asked for, and its answer.
        self.viewed: tuple[Geometry, Tensor] | None = None
        self.stretch = step.stretch
        self.op = step.op
        self.turn = step.turn
        #: Values are recomputed in this order, which is that of forward.
        self.order = next(_order)
        #: How many uses of it are still to come: one for each argument of a step that has not run, and one for each
        #: call of `freeze`. The count may be too high, as when a step is freed unused. It is never too low.
        self.readers = 0
        #: Whether `data` has been compared with the hash from forward, so that the next unpacking can skip that.
        self.is_checked = False
        #: The tensor that `lend` handed out.
        self.lent: Tensor | None = None
        #: With verify=True: the checksum of the value in forward, and the line of the program that made it.
        self.checksum: tuple[int, str] | None = None

    def view(self, geometry: Geometry) -> Tensor:
        """Return this view of the recomputed data. The latest view is reused, since most values are read in one way."""
        viewed = self.viewed
        if viewed is None or viewed[0] != geometry:
            assert self.data is not None
            viewed = self.viewed = geometry, view_like(self.data, geometry)
        return viewed[1]

    def freeze(self) -> None:
        """Forbid, for good, that the recomputed memory is overwritten."""
        self.readers += 1

    def writable(self) -> Tensor:
        """The recomputed data, for someone who will overwrite it: a copy, unless nobody else is going to read it."""
        data = self.data
        assert data is not None
        return view_of(copy_of(data.untyped_storage()), geometry_of(data)) if self.readers else data

    def lend(self) -> Tensor:
        """The recomputed data, for a custom Function. Its backward may overwrite what it saved, unseen by torch."""
        if self.lent is None:
            self.lent = self.writable()
        return self.lent


def ancestors(values: Iterable[Value], skip: Callable[[Step], bool] | None = None) -> list[Value]:
    """Return `values` and all values that they are made from, in the order of forward. Computed ones are left out."""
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
    """The inputs that `values` need. Steps in `visited` are passed over, and the others are added to it."""
    visited = set() if visited is None else visited
    for ancestor in ancestors(values, visited.__contains__):
        if (step := ancestor.step) is not None:
            visited.add(step)
            yield from (source for _, source, _ in step.sources or () if type(source) is Input)


def claim_inputs(value: Value, epoch: int, on_claim: Callable[[Input], None] | None = None) -> bool:
    """Hold the inputs that `value` needs. Returns False if one of them is changed or gone.

    Each step remembers the answer for as long as `epoch` stays the same, so that saving many results of one long
    recipe does not walk the recipe many times.
    """
    for ancestor in ancestors([value], lambda step: step.claim[0] == epoch):
        step = ancestor.step
        assert step is not None
        intact = step.sources is not None
        for place, source, _ in step.sources or ():
            if type(source) is Input:
                # What `on_claim` copies is not compared in a replay, so look for an unseen change now.
                if on_claim is not None and source.differs_from_spare() and step.turn is not None:
                    step.turn[0].input_changed(*step.turn[1:], place)
                    intact = False
                intact = intact and source.claim()
                if intact and on_claim is not None:
                    on_claim(source)
            elif type(source) is Value and source.step is not None:
                intact = intact and source.step.claim[1]
        step.claim = (epoch, intact)
    return value.step is None or value.step.claim[1]


def duplicate(values: Iterable[Value]) -> dict[Value, Value]:
    """Copy the recipes of `values`, and map each value to its copy.

    A replay uses a recipe up. When the recipe will be needed again, as with retain_graph=True, it runs a copy.
    """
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
    if step.sources is None:  # its replay failed, and so will that of the copy
        twin = copy.copy(step)
    else:
        for _, source, _ in step.sources:
            if type(source) is Input and source not in copies:
                copies[source] = source.for_one_pass()
        sources = [(place, copies.get(source, source), geometry) for place, source, geometry in step.sources]
        twin = Step(step.op, step.args, step.kwargs, sources, step.settings, step.site, step.turn, step.target)
        twin.draw = step.draw
    twin.siblings = None if step.siblings is None else {}
    return twin
