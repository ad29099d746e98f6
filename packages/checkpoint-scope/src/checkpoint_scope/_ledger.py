"""Counting, while a report is open, what each scope drops, pins and stores."""

import weakref
from collections import Counter
from dataclasses import dataclass, field

from torch import UntypedStorage

from . import _compat, _recipes
from ._errors import Site
from ._slots import Slot


@dataclass
class Tally:
    """The running totals of one scope."""

    calls: int = 0
    dropped: int = 0
    pinned: int = 0
    referenced: int = 0
    stored: Counter[str] = field(default_factory=Counter)
    idle: str | None = None


@dataclass(eq=False)
class _Memory:
    """What became of one storage."""

    nbytes: int
    #: Autograd would keep it without the scope.
    saved: bool = False
    #: It is kept despite the scope.
    held: bool = False
    counted: bool = False
    why_stored: tuple[Site, str] | None = None


class Ledger:
    """Notes events as they happen and adds them up later, since a dropped tensor can still come to be stored."""

    def __init__(self) -> None:
        self.tallies: dict[Site, Tally] = {}
        self.is_open = True
        self._memories: weakref.WeakKeyDictionary[UntypedStorage, _Memory] = weakref.WeakKeyDictionary()
        self._held: list[_Memory] = []
        # Held strongly, so that a forward pass whose output is thrown away is reported like any other.
        self._slots: list[tuple[Slot, _Memory]] = []

    def opened(self, site: Site, idle: str | None) -> None:
        tally = self.tallies.setdefault(site, Tally())
        tally.calls += 1
        tally.idle = idle or tally.idle

    def stored(self, site: Site, storage: UntypedStorage, reason: str) -> None:
        memory = self._memory(storage)
        memory.why_stored = memory.why_stored or (site, reason)

    def saved(self, storage: UntypedStorage) -> None:
        memory = self._memory(storage)
        memory.saved = True
        self._hold(memory)

    def dropped(self, slot: Slot, storage: UntypedStorage) -> None:
        if self.is_open:
            memory = self._memory(storage)
            memory.saved = True
            self._slots.append((slot, memory))

    def settle(self) -> None:
        """Add up the forward pass so far, before backward uses its recipes up."""
        slots, self._slots = self._slots, []
        visited: set[_recipes.Step] = set()
        for slot, memory in slots:
            if slot.buffer.value is None:
                self._hold(memory)
            else:
                self._pin_inputs(slot.buffer.value, self.tallies[slot.buffer.region.site], visited)
        for slot, memory in slots:
            if not memory.held and not memory.counted:
                memory.counted = True
                tally = self.tallies[slot.buffer.region.site]
                tally.dropped += memory.nbytes
                if _compat.revive(slot.buffer) is not None:
                    tally.referenced += memory.nbytes
        held, self._held = self._held, []
        for memory in held:
            if memory.why_stored is not None:
                site, reason = memory.why_stored
                self.tallies[site].stored[reason] += memory.nbytes

    def _pin_inputs(self, value: _recipes.Value, tally: Tally, visited: set[_recipes.Step]) -> None:
        for source in _recipes.inputs_of([value], visited):
            if not source.is_weight and (storage := _compat.revive(source.storage)) is not None:
                memory = self._memory(storage)
                if not memory.saved and not memory.held:
                    tally.pinned += memory.nbytes
                self._hold(memory)

    def _hold(self, memory: _Memory) -> None:
        if not memory.held:
            memory.held = True
            self._held.append(memory)

    def _memory(self, storage: UntypedStorage) -> _Memory:
        memory = self._memories.get(storage)
        if memory is None:
            memory = self._memories[storage] = _Memory(storage.nbytes())
        return memory
