"""Plain dataclasses for profiler events, and a function that pairs each allocation with its free."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple


class Location(NamedTuple):
    """A line of source code."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(slots=True, eq=False, repr=False)
class Event:
    time_ns: int
    parent: Event | None


@dataclass(slots=True, eq=False, repr=False)
class OpEvent(Event):
    name: str
    backward_node: str | None  # If this event is the autograd engine running a backward node, this is the node's name.
    is_label: bool  # True for a `record_function` range.
    sequence_number: int  # A forward op and its backward node have the same number. It is negative if the op has none.
    thread: int
    inputs: list[Any] | None


@dataclass(slots=True, eq=False, repr=False)
class MemoryEvent(Event):
    device: str
    pointer: int
    size: int  # negative for a free
    id: int | None


@dataclass(slots=True, eq=False, repr=False)
class PythonEvent(Event):
    caller: Location
    callee: Location | None  # None for a function written in C


def pair_frees(events: Iterable[Event]) -> dict[MemoryEvent, MemoryEvent]:
    """Map each event in ``events`` that frees memory to the event that allocated that memory.

    Frees of memory that was allocated before the profile began are left out. The profiler reports those only if an
    earlier profile saw the address, so they would make the result depend on earlier tests.

    A key can also be a new allocation at an address that is still in use. In that case another thread, which the
    profiler does not see, must have freed the old allocation.
    """
    alive: dict[tuple[str, int], MemoryEvent] = {}
    ended = {}
    for event in events:
        if isinstance(event, MemoryEvent):
            address = (event.device, event.pointer)
            if (allocation := alive.pop(address, None)) is not None:
                ended[event] = allocation
            if event.size > 0:
                alive[address] = event
    return ended


@contextmanager
def collector_paused() -> Iterator[None]:
    """Disable automatic garbage collection for the duration of the ``with`` block."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
