"""Turns a profile's events into allocations, and those into each device's usage.

A *line marker* is a dummy op that says which line of the user's code is running. See `_lines.py`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from ._events import Event, Location, MemoryEvent, OpEvent, pair_frees


@dataclass(slots=True, eq=False)
class Allocation:
    """One allocation of memory. `start` and `end` are indices into `DeviceUsage.levels` of its device."""

    size: int
    device: str
    op: str | None
    """The name of the outermost op or backward node that made the allocation, or None if no op was running."""
    stack: tuple[Location, ...] = field(repr=False)
    """The lines of the user's code on the call stack, outermost first. It is empty if they are not known."""
    forward_stack: tuple[Location, ...] = field(repr=False)
    """If a backward node allocated this memory, the call stack of the matching forward op, provided that it was
    measured.
    """
    start: int = field(repr=False)
    end: int | None = field(default=None, repr=False)
    """The index in `DeviceUsage.levels` at which the memory was freed. None if it outlived the measured block."""

    @property
    def location(self) -> Location | None:
        """The innermost line of the user's code that led to this allocation, or None if it is not known."""
        return self.stack[-1] if self.stack else None


@dataclass(frozen=True, repr=False)
class DeviceUsage:
    """The memory that a measured block of code allocated on one device."""

    device: str
    allocations: Sequence[Allocation] = ()
    """Every allocation, in time order."""
    levels: Sequence[int] = (0,)
    """The number of live bytes over time: 0 at the start, and then the total after each allocation or free."""

    @property
    def peak(self) -> int:
        """The most bytes that were alive at once."""
        return max(self.levels)

    @property
    def retained(self) -> int:
        """The bytes still alive when the block ended."""
        return self.levels[-1]

    @property
    def alive_at_peak(self) -> list[Allocation]:
        """The allocations that were alive when `peak` was first reached, largest first."""
        return alive_at(self, self.levels.index(self.peak))

    @property
    def alive_at_end(self) -> list[Allocation]:
        """The allocations that were still alive when the block ended, largest first."""
        return alive_at(self, len(self.levels) - 1)

    def __repr__(self) -> str:
        return f"<DeviceUsage {self.device}: peak={self.peak}, retained={self.retained}>"


def alive_at(usage: DeviceUsage, index: int) -> list[Allocation]:
    """Return the allocations that were alive at the moment of ``usage.levels[index]``, largest first."""
    alive = [a for a in usage.allocations if a.start <= index and (a.end is None or index < a.end)]
    return sorted(alive, key=lambda allocation: -allocation.size)


@dataclass(frozen=True)
class Checkpoint:
    """A point in time during a measurement. `assert_no_growth` marks one by running a dummy op named `CHECKPOINT`."""

    op_count: int  # The number of ops that had run by then.
    positions: dict[str, int]  # For each device, the index of this moment in `DeviceUsage.levels`.


@dataclass(frozen=True)
class Analysis:
    devices: dict[str, DeviceUsage]
    op_count: int
    checkpoints: list[Checkpoint]


CHECKPOINT = "torch_test_utils checkpoint"


def analyse(events: Sequence[Event], stacks: Mapping[str, tuple[Location, ...]], *, trust_last: bool) -> Analysis:
    """Work out each device's allocations and live bytes from the profiler's ``events``, which are in time order.

    ``stacks`` maps the name of each line marker (a dummy op from `_lines.py`) to its source lines. ``trust_last`` is
    false if a debugger stopped our line tracing early. Allocations after the last marker are then attributed to no
    line.
    """
    ended = pair_frees(events)
    origins = _Origins(stacks, untrusted=None if trust_last else _last_marker(events, stacks))
    allocations: dict[MemoryEvent, Allocation] = {}
    changes: dict[str, list[int]] = defaultdict(lambda: [0])
    checkpoints = []
    for event in events:
        if isinstance(event, OpEvent):
            if event.name == CHECKPOINT:
                positions = {device: len(steps) - 1 for device, steps in changes.items()}
                checkpoints.append(Checkpoint(origins.op_count, positions))
            else:
                origins.see(event)
        elif isinstance(event, MemoryEvent):
            if event in ended:
                freed = allocations[ended[event]]
                freed.end = len(changes[event.device])
                changes[event.device].append(-freed.size)
            if event.size > 0:
                allocations[event] = origins.allocation(event, start=len(changes[event.device]))
                changes[event.device].append(event.size)
    devices = {
        device: DeviceUsage(device, [a for a in allocations.values() if a.device == device], list(accumulate(steps)))
        for device, steps in sorted(changes.items())
    }
    return Analysis(devices, origins.op_count, checkpoints)


def _last_marker(events: Sequence[Event], stacks: Mapping[str, object]) -> Event | None:
    return next((event for event in reversed(events) if isinstance(event, OpEvent) and event.name in stacks), None)


class _Origins:
    """Attributes allocations to a source line and an op. Pass it every op, in time order, through `see`."""

    def __init__(self, stacks: Mapping[str, tuple[Location, ...]], untrusted: Event | None) -> None:
        self.op_count = 0
        self._stacks = stacks
        self._untrusted = untrusted
        self._stack: tuple[Location, ...] = ()
        # Maps each op that began on the current line to the outermost op around it, which is the op that the line
        # called.
        self._outermost: dict[Event | None, OpEvent] = {}
        # Maps a forward op's autograd sequence number to its thread and call stack.
        self._forward: dict[int, tuple[int, tuple[Location, ...]]] = {}

    def see(self, op: OpEvent) -> None:
        if op.name in self._stacks:
            self._stack = () if op is self._untrusted else self._stacks[op.name]
            self._outermost = {}
        elif not op.is_label:
            self.op_count += 1
            self._outermost[op] = self._outermost.get(op.parent, op)
            if op.sequence_number >= 0 and op.backward_node is None:
                # Remember this forward op's stack, because its backward node will have the same sequence number. If
                # several ops share a number, the last one created the node. Each thread has its own counter, so if two
                # threads used the same number, we cannot tell which op it was and store an empty stack.
                thread, _ = self._forward.get(op.sequence_number, (op.thread, ()))
                self._forward[op.sequence_number] = (thread, self._stack if thread == op.thread else ())

    def allocation(self, event: MemoryEvent, start: int) -> Allocation:
        op = self._outermost.get(event.parent, event.parent)
        if not isinstance(op, OpEvent):
            return Allocation(event.size, event.device, None, self._stack, (), start)
        forward = self._forward.get(op.sequence_number, (0, ()))[1] if op.backward_node else ()
        return Allocation(event.size, event.device, op.backward_node or op.name, self._stack, forward, start)
