"""What a profiler saw, as plain records, and the pairing of allocations with frees."""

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
    backward_node: str | None  # the node's name, if this event is the autograd engine running a backward node
    is_label: bool  # a `record_function` range
    sequence_number: int  # shared by a forward op and its backward node; negative if there is none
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
    """Map each event that ends an allocation's life to that allocation.

    Frees of memory from before the profile are left out. The profiler reports those only if an earlier profile has
    seen the address, so they would make the result depend on earlier tests.

    The ending event is usually a free. It can also be a new allocation at the same address: then another thread, which
    the profiler does not see, must have freed the old one.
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
    """Keep the cycle collector from starting by itself."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
