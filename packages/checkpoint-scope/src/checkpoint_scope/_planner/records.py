"""What a trial showed, as plain data."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from itertools import accumulate
from typing import NamedTuple


class Memory(NamedTuple):
    """One storage that a block makes or reads."""

    size: int
    #: The tick (see `Graph`) at which the storage is freed, unless this block's backward needs it.
    let_go: int
    #: Whether another block may hold it too, as all layers do with an attention mask. It must then be counted once.
    shared: bool


class Value(NamedTuple):
    """The contents of a storage between two writes."""

    #: An index of `Graph.memories`.
    memory: int
    #: The index of the op that can recompute it. None for an input of the block, and for what the engine must store.
    maker: int | None
    #: False if a later op overwrites it. Backward can then get it only by recomputing it.
    keepable: bool


class Operation(NamedTuple):
    """One op that the engine is able to recompute. `reads`, `makes` and `overwrites` are indices of `Graph.values`."""

    name: str
    #: How many ops of this name the block ran before this one.
    occurrence: int
    reads: tuple[int, ...]
    makes: tuple[int, ...]
    #: For an in-place op, the value whose storage it writes. That value is also in `reads`.
    overwrites: int | None
    #: The most that the op has allocated at once, counting its results and its workspace.
    high: int
    flops: int
    #: The bytes that it reads and writes.
    moved: int


class Use(NamedTuple):
    """One use of a saved value: autograd unpacks it from `tick` to `until` or, if `until` is None, releases it."""

    tick: int
    until: int | None
    value: int


class Graph(NamedTuple):
    """The dataflow of one call of a block.

    Its times are *ticks*: the moments that concern this call, numbered from 0. So identical layers have equal graphs,
    and what is worked out for one serves them all.
    """

    memories: tuple[Memory, ...]
    values: tuple[Value, ...]
    ops: tuple[Operation, ...]
    #: In order of time, and never empty. Each saved tensor is released exactly once.
    uses: tuple[Use, ...]
    ticks: int

    @property
    def turn(self) -> int:
        """The tick at which backward reaches the call."""
        return next((use.tick for use in self.uses if use.until is not None), self.uses[-1].tick)


class Allocation(NamedTuple):
    """Bytes that are in use from the moment `start` until just before the moment `end`."""

    start: int
    end: int
    size: int


def levels_of(allocations: Iterable[Allocation], length: int) -> list[int]:
    """The bytes in use at each moment."""
    deltas = [0] * length
    for start, end, size in allocations:
        deltas[start] += size
        deltas[end] -= size
    return list(accumulate(deltas))


@dataclass(frozen=True)
class Call:
    """One call of a block in the traced step."""

    block: str
    graph: Graph
    #: The moment of each tick. The first is the start of the call.
    moments: list[int]
    #: The moment at which its forward returns.
    returned: int
    #: The allocation behind each shared memory of the graph, by the memory's index.
    shared: dict[int, Allocation]

    @property
    def end(self) -> int:
        """The moment at which backward is done with the call."""
        return self.moments[self.graph.uses[-1].tick]


@dataclass(frozen=True)
class Trace:
    """The record of one whole step, from which the memory of any plan is predicted."""

    #: The allocations that happen under every plan. Their lifetimes leave out any time for which the backward of
    #: `calls` holds them, since that depends on the plan.
    base: list[Allocation]
    calls: list[Call]
    #: The number of moments.
    length: int
    #: The first moment that is known to belong to a backward pass.
    backward: int
    #: The starts of the allocations in `base` that no scope can recompute.
    stored: frozenset[int]


class Role(Enum):
    """Why some memory is in use."""

    #: Forward made it, and the program or backward is about to need it.
    SAVED = auto()
    #: Backward needs it, and no scope can recompute it.
    UNRECOMPUTABLE = auto()
    #: A block (a submodule that a plan may recompute) made it, and the program keeps it for the rest of forward.
    KEPT_BY_PROGRAM = auto()
    #: Backward made it, by recomputing or as a gradient.
    IN_BACKWARD = auto()


class Occupant(NamedTuple):
    """Some of the memory at a plan's peak."""

    role: Role
    block: str | None
    size: int
    #: None if `size` is a sum over several allocations.
    allocation: Allocation | None
