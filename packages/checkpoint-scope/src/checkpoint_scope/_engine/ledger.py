"""Counting, while a report is open, what each scope drops, pins and stores.

A tensor is *dropped* if autograd got a recipe for recomputing it, *pinned* if only such a recipe keeps it alive, and
*stored* if it was made in a scope and is held for backward all the same.
"""

import weakref
from collections import Counter
from dataclasses import dataclass, field

from torch import Tensor, UntypedStorage

from .. import _reasons
from .._errors import Site
from .._graph.recipes import Value, inputs_of
from .._torch.nodes import saves_own_result
from .._torch.tensors import revive
from .observer import Dropped, Observer


@dataclass
class Tally:
    """The byte counts and the number of calls that the report has collected so far for one scope."""

    calls: int = 0
    dropped: int = 0
    pinned: int = 0
    referenced: int = 0
    stored: Counter[str] = field(default_factory=Counter)
    idle: str | None = None


@dataclass(eq=False)
class _Memory:
    """What the report has learnt about one storage: whether it was saved, and whether it stays in memory."""

    nbytes: int
    #: True if autograd saved the storage, and so would keep it in memory if there were no scope.
    saved: bool = False
    #: True if the storage stays in memory for backward despite the scope.
    held: bool = False
    #: True once the storage's size has been added to `Tally.dropped`, so that it is not counted twice.
    counted: bool = False
    why_stored: tuple[Site, str] | None = None


class Ledger(Observer):
    """Collects the figures for `report()`.

    Events are noted as they happen and totalled only later, in `add_up`, because a tensor that was dropped when
    autograd saved it can still end up being kept in memory.
    """

    def __init__(self) -> None:
        self.tallies: dict[Site, Tally] = {}
        self._memories: weakref.WeakKeyDictionary[UntypedStorage, _Memory] = weakref.WeakKeyDictionary()
        self._held: list[_Memory] = []
        # These are strong references, so a forward pass is reported even if the program discards its output.
        self._dropped: list[tuple[Dropped, _Memory]] = []

    def scope_opened(self, site: Site, idle: str | None) -> None:
        tally = self.tallies.setdefault(site, Tally())
        tally.calls += 1
        tally.idle = idle or tally.idle

    def stored(self, site: Site, storage: UntypedStorage, reason: str) -> None:
        memory = self._memory(storage)
        memory.why_stored = memory.why_stored or (site, reason)

    def input_read(self, tensor: Tensor, storage: UntypedStorage) -> None:
        # The op that made this input saved it for backward, perhaps before our hooks were on to see that.
        if saves_own_result(tensor):
            self.saved(storage, None)

    def saved(self, storage: UntypedStorage | None, dropped: Dropped | None) -> None:
        if storage is None:
            return
        memory = self._memory(storage)
        memory.saved = True
        if dropped is None:
            self._hold(memory)
        else:
            self._dropped.append((dropped, memory))

    def backward_began(self) -> None:
        self.add_up()

    def add_up(self) -> None:
        """Add the events so far to `tallies`. Call this before backward, which discards the ops that it replays."""
        all_dropped, self._dropped = self._dropped, []
        visited: set[Value] = set()
        for dropped, memory in all_dropped:
            if (value := dropped.value()) is None:
                self._hold(memory)
            elif value.data is not None:  # pins.py recomputed the tensor when the scope closed, so it is in memory
                memory.why_stored = dropped.site(), _reasons.WOULD_PIN
                self._hold(memory)
            else:
                self._pin_inputs(value, self.tallies[dropped.site()], visited)
        for dropped, memory in all_dropped:
            if not memory.held and not memory.counted:
                memory.counted = True
                tally = self.tallies[dropped.site()]
                tally.dropped += memory.nbytes
                if dropped.is_in_memory():
                    tally.referenced += memory.nbytes
        held, self._held = self._held, []
        for memory in held:
            if memory.why_stored is not None:
                site, reason = memory.why_stored
                self.tallies[site].stored[reason] += memory.nbytes

    def _pin_inputs(self, value: Value, tally: Tally, visited: set[Value]) -> None:
        for source in inputs_of([value], visited):
            if not source.is_weight and (storage := revive(source.storage)) is not None:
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
