"""Plain data that describes one run of the training step: its allocations, and the dataflow of each submodule call.

Time is counted in two ways. A *moment* is an index into the sequence of events of the whole step. A *tick* is an index
into `Call.moments`, the few moments that matter to one submodule call.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from itertools import accumulate
from typing import NamedTuple


class Memory(NamedTuple):
    """One tensor storage that a submodule call makes or reads."""

    size: int
    #: The time at which the storage is freed if this call does not keep it for backward, as an index into
    #: `Call.moments`.
    let_go: int
    #: True if another submodule may also keep the storage for backward, as all layers do with an attention mask. Its
    #: bytes must then be counted only once.
    shared: bool


class Value(NamedTuple):
    """One version of a storage's contents. Each in-place op on the storage creates a new `Value`."""

    #: The value's storage, as an index into `Graph.memories`.
    memory: int
    #: The index in `Graph.ops` of the op that can recompute the value. It is None for an input of the submodule, and
    #: for a result that cannot be recomputed.
    maker: int | None
    #: False if a later in-place op overwrites the value. Backward can then get it only by recomputing it.
    keepable: bool


class Operation(NamedTuple):
    """One op that a checkpoint scope can recompute.

    `reads`, `makes` and `overwrites` are indices into `Graph.values`.
    """

    name: str
    #: How many ops with the same name ran before this op, in the same call of the submodule.
    occurrence: int
    reads: tuple[int, ...]
    makes: tuple[int, ...]
    #: For an in-place op, the value whose storage it writes. That value is also in `reads`.
    overwrites: int | None
    #: The peak bytes that the op allocates while it runs, counting its results and its scratch memory.
    high: int
    flops: int
    #: The bytes that the op reads and writes.
    moved: int


class Use(NamedTuple):
    """One event in the life of a tensor that was saved for backward, `Graph.values[value]`.

    Autograd unpacks the tensor from the time `tick` to the time `until`. If `until` is None, autograd instead releases
    the tensor at `tick`.
    """

    tick: int
    until: int | None
    value: int


class Graph(NamedTuple):
    """The dataflow of one call of a submodule: its ops, their tensors, and when backward uses those tensors.

    Times in a graph are *ticks*, which number the events of this one call from 0. They do not depend on where in the
    step the call happens. So identical layers have equal graphs, and a simulation of one layer can be reused for the
    others.
    """

    memories: tuple[Memory, ...]
    values: tuple[Value, ...]
    ops: tuple[Operation, ...]
    #: Each unpacking and release of a saved tensor, in order of time. There is at least one entry, and each saved
    #: tensor is released exactly once.
    uses: tuple[Use, ...]
    ticks: int

    @property
    def turn(self) -> int:
        """The time at which backward reaches this call: when it first unpacks one of the call's saved tensors."""
        return next((use.tick for use in self.uses if use.until is not None), self.uses[-1].tick)


class Allocation(NamedTuple):
    """`size` bytes that are in use from `start` until just before `end`.

    Both are positions in the step's list of events.
    """

    start: int
    end: int
    size: int


def levels_of(allocations: Iterable[Allocation], length: int) -> list[int]:
    """Return the total bytes of `allocations` that are in use at each time from 0 to `length - 1`."""
    deltas = [0] * length
    for start, end, size in allocations:
        deltas[start] += size
        deltas[end] -= size
    return list(accumulate(deltas))


@dataclass(frozen=True)
class Call:
    """One call of the submodule named `block` during the recorded training step."""

    block: str
    graph: Graph
    #: Converts the times of `graph` to those of the whole step: `moments[tick]` is a position in the step's list of
    #: events. `moments[0]` is the start of the call.
    moments: list[int]
    #: The position in the step's list of events at which the submodule's forward returns.
    returned: int
    #: For each storage in `graph.memories` that other calls may also keep alive: its index there, and its allocation.
    shared: dict[int, Allocation]

    @property
    def end(self) -> int:
        """The position in the step's list of events at which backward releases the call's last saved tensor."""
        return self.moments[self.graph.uses[-1].tick]


@dataclass(frozen=True)
class Trace:
    """The record of one whole training step.

    `Solver` uses it to predict the memory for any choice of recomputed ops.
    """

    #: The allocations that happen whichever ops are recomputed. Their lifetimes exclude any extra time for which one of
    #: `calls` keeps them for backward, because that time does depend on what is recomputed.
    base: list[Allocation]
    calls: list[Call]
    #: The length of the step's timeline. All times in `base` and `calls` are below this number.
    length: int
    #: The earliest time that is known to belong to a backward pass.
    backward: int
    #: The allocations in `base` whose tensors cannot be recomputed, each identified by its `start`.
    stored: frozenset[int]


class Role(Enum):
    """The reason why some memory is in use at the peak. `BudgetError` groups the memory by this reason."""

    #: Forward allocated the memory, and the user's code or backward still needs it.
    SAVED = auto()
    #: Backward needs the tensor, and a checkpoint scope cannot recompute it.
    UNRECOMPUTABLE = auto()
    #: A layer made the tensor, and the user's code keeps it for the rest of forward, as with a key-value cache.
    KEPT_BY_PROGRAM = auto()
    #: Backward allocated the memory, for a recomputed tensor or for a gradient.
    IN_BACKWARD = auto()


class Occupant(NamedTuple):
    """One portion of the memory that is in use at a plan's peak, with the submodule (`block`) that allocated it."""

    role: Role
    block: str | None
    size: int
    #: The allocation behind this memory, or None if `size` is a sum over several allocations.
    allocation: Allocation | None
