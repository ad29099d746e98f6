"""Recipes: the graph of recorded ops from which dropped tensors are recomputed.

Each recorded call is one `Value`, which also stands for the call's result. References point only from a result to what
it was made of. So Python's reference counts free each recorded call, and each recomputed tensor, at the moment when no
saved tensor can need it any more.

This module is the only one that changes `Value.readers`, the count that says whether memory may be overwritten.
"""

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

#: The position of a tensor in a call: an index into `args`, or a keyword. For a tensor within a list argument, it is a
#: pair of the list's index or keyword and the tensor's index in the list.
Place = int | str | tuple[int | str, int]
#: Describes one tensor argument of a recorded op: its position in the call, where its data comes from, and which view
#: of that data it is. If the view (`Geometry`) is None, the data is passed as it is, without taking a view.
Source = tuple[Place, "Value | Input | Scratch", Geometry | None]

_order = itertools.count()
_order_of = attrgetter("order")
#: Python frees a chain of `Value` objects recursively, which could overflow the stack. So after this many in a row, one
#: holds its sources in a `Link`, which frees them in a loop.
_LONGEST_STRETCH = 32


class Scratch(NamedTuple):
    """Describes an argument whose contents do not matter, such as the target of a fill. A replay allocates it anew."""

    device: torch.device
    geometry: Geometry

    @classmethod
    def like(cls, tensor: Tensor) -> "Scratch":
        return cls(tensor.device, geometry_of(tensor))

    def allocate(self) -> Tensor:
        dtype, shape, strides, *_ = self.geometry
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)


class Value:
    """The contents that one storage had between two writes, and the recorded call of an op that recomputes them.

    `args` and `kwargs` have None in place of each tensor, and `sources` says where to get those tensors. The call can
    be replayed only once, which clears `sources` and sets `data`.

    A call with several results, such as `topk`, is a `Value` that never gets `data`. `add_part` makes a further `Value`
    for each result, such as the indices. Replaying the call sets the `data` of those.
    """

    __slots__ = (
        "__weakref__",
        "args",
        "checksum",
        "claim",
        "data",
        "draw",
        "is_checked",
        "kwargs",
        "lent",
        "nbytes",
        "op",
        "order",
        "parts",
        "readers",
        "settings",
        "site",
        "sources",
        "stretch",
        "target",
        "turn",
        "viewed",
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
        #: For an in-place op, the index or keyword of the argument that it writes and returns. Otherwise None.
        self.target = target
        #: Identifies the call in the scope's history: the run of the scope, the op's name, and how many ops of that
        #: name came before it. None for a call that we added ourselves and that the program never made.
        self.turn = turn
        #: For a random op, the state that the random generator had before the call. Otherwise None.
        self.draw: Draw | None = None
        #: For an op with several results, maps the position of each recomputable result to its `Value`.
        self.parts: dict[int, weakref.ref[Value]] | None = None
        #: The cached answer of `claim_inputs`: the `Region.epoch` at its last visit, and whether all inputs that this
        #: call depends on were still alive and unchanged.
        self.claim = (-1, False)
        #: A sequence number from forward. Recomputation follows the same order.
        self.order = next(_order)
        #: The size of the storage. It is set once the op has run.
        self.nbytes = 0
        #: The recomputed tensor, or None if it has not been recomputed yet.
        self.data: Tensor | None = None
        #: A cache for `view`: the layout that it was last asked for, and the tensor that it returned.
        self.viewed: tuple[Geometry, Tensor] | None = None
        #: How many uses of these contents are still to come. Each argument of a recorded call that has not been
        #: replayed counts one, and so does each call of `freeze`. The count may be too high, as when a recorded call is
        #: freed without running. It is never too low.
        self.readers = 0
        #: True once the hash of `data` has been compared with the hash from forward, so that it is not done twice.
        self.is_checked = False
        #: The tensor that `lend` gave to a custom Function's backward, which may have overwritten it.
        self.lent: Tensor | None = None
        #: Set only with verify=True: the checksum of the contents in forward, and the source line that made them.
        self.checksum: tuple[int, str] | None = None
        stretch = 0
        for _, source, _ in sources:
            if type(source) is Value:
                source.readers += 1
                if source.stretch > stretch:
                    stretch = source.stretch
        #: Where each tensor argument comes from. None once a replay has called `take_sources`.
        self.sources: list[Source] | None = sources
        if stretch == _LONGEST_STRETCH:
            self.sources, stretch = Link(sources), 0
        #: The length of the longest chain of values, ending in this one, that Python would free recursively.
        self.stretch: int = stretch + 1

    def add_part(self, position: int) -> "Value":
        """Return a new `Value` for the result at `position` of this call. Its only source is this call."""
        part = Value(self.op, [], {}, [(0, self, None)], self.settings, self.site, self.turn, None)
        assert self.parts is not None
        self.parts[position] = weakref.ref(part)
        return part

    def take_sources(self) -> list[Source] | None:
        """Remove and return `sources`, for the replay of this call, and decrement the `readers` count of each."""
        sources, self.sources = self.sources, None
        for _, source, _ in sources or ():
            if type(source) is Value:
                source.readers -= 1
        return sources

    def view(self, geometry: Geometry) -> Tensor:
        """Return the view of `data` that has this `geometry`. The last view is cached, as most requests repeat it."""
        viewed = self.viewed
        if viewed is None or viewed[0] != geometry:
            assert self.data is not None
            viewed = self.viewed = geometry, view_like(self.data, geometry)
        return viewed[1]

    def freeze(self) -> None:
        """Protect the recomputed data from ever being overwritten: `writable` will always return a copy."""
        self.readers += 1

    def writable(self) -> Tensor:
        """Return the recomputed data for a caller that will overwrite it. It is a copy if others still need it."""
        data = self.data
        assert data is not None
        return view_of(copy_of(data.untyped_storage()), geometry_of(data)) if self.readers else data

    def lend(self) -> Tensor:
        """Return the recomputed data for a custom Function's backward, which may overwrite it unseen by torch."""
        if self.lent is None:
            self.lent = self.writable()
        return self.lent


def ancestors(values: Iterable[Value], skip: Callable[[Value], bool] | None = None) -> list[Value]:
    """Return `values` and every `Value` that they depend on, in forward order, except those already recomputed."""
    found: set[Value] = set()
    unvisited = list(values)
    for value in unvisited:  # the list grows during the loop
        if value not in found and value.data is None and (skip is None or not skip(value)):
            found.add(value)
            for _, source, _ in value.sources or ():
                if type(source) is Value:
                    unvisited.append(source)
    return sorted(found, key=_order_of)


def inputs_of(values: Iterable[Value], visited: set[Value] | None = None) -> Iterator[Input]:
    """Yield each `Input` that is needed to recompute `values`. Skip the calls in `visited`, and add the rest to it."""
    visited = set() if visited is None else visited
    for ancestor in ancestors(values, visited.__contains__):
        visited.add(ancestor)
        yield from (source for _, source, _ in ancestor.sources or () if type(source) is Input)


def claim_inputs(value: Value, epoch: int, on_claim: Callable[[Input], None] | None = None) -> bool:
    """Keep alive all inputs that are needed to recompute `value`. Return False if one was changed or freed.

    Each `Value` caches the answer for as long as `epoch` stays the same. Otherwise, saving many results of one long
    chain of ops would walk that chain many times.
    """
    for ancestor in ancestors([value], lambda other: other.claim[0] == epoch):
        intact = ancestor.sources is not None
        for place, source, _ in ancestor.sources or ():
            if type(source) is Input:
                # `on_claim` hands the input to another hook, which may copy it. Recomputation does not check such a
                # copy against our hash, so check now whether the input has changed.
                if on_claim is not None and source.differs_from_spare() and (turn := ancestor.turn) is not None:
                    turn[0].input_changed(*turn[1:], place)
                    intact = False
                intact = intact and source.claim()
                if intact and on_claim is not None:
                    on_claim(source)
            elif type(source) is Value and source.data is None:
                intact = intact and source.claim[1]
        ancestor.claim = (epoch, intact)
    return value.data is not None or value.claim[1]


def duplicate(values: Iterable[Value]) -> dict[Value, Value]:
    """Copy the recorded ops that recompute `values`, and return a dict from each `Value` to its copy.

    Replaying an op discards its record. If the ops will be needed again, as with retain_graph=True, we replay a copy.
    """
    copies: dict[Any, Any] = {}
    originals = ancestors(values)
    for value in originals:
        for _, source, _ in value.sources or ():
            if type(source) is Input and source not in copies:
                copies[source] = source.for_one_pass()
        sources = [(place, copies.get(source, source), geometry) for place, source, geometry in value.sources or ()]
        twin = Value(value.op, value.args, value.kwargs, sources, value.settings, value.site, value.turn, value.target)
        twin.draw, twin.nbytes, twin.checksum, twin.order = value.draw, value.nbytes, value.checksum, value.order
        if value.sources is None:  # replaying this call failed earlier, so the copy must fail too
            twin.sources = None
        copies[value] = twin
    for value in originals:
        if value.parts is not None:
            parts = {position: copies.get(reference()) for position, reference in value.parts.items()}
            copies[value].parts = {position: weakref.ref(part) for position, part in parts.items() if part is not None}
    return copies
