"""Freeing a result that `keep=` kept, if holding the tensors that are made from it takes no more memory.

In `softmax(q @ k)` autograd saves the softmax and not the product. If the product is kept, the softmax's recipe (the
recorded ops that recompute it) *pins* the product: holds it, where plain autograd would have freed it. Dropping the
softmax then saves nothing, and backward needs both at once. But in `h * sigmoid(h)` with `h` kept, the sigmoid is worth
dropping, because autograd saves `h` anyway.

We can tell the two cases apart only when the scope closes. Then we give up the recipes that are not worth having, which
frees the kept results that they pinned. If the program still has the dropped tensor, we store it. Otherwise we replay
its recipe, which costs no time, since backward would have run the same ops.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter

from torch import UntypedStorage

from .. import _reasons
from .._graph import replay
from .._graph.inputs import Input
from .._graph.recipes import Value, ancestors
from .._torch.tensors import revive, tensors_on
from .buffers import BufferTable

#: A search from a kept result visits at most this many tensors or ops, so that the time stays linear in a long scope.
_FARTHEST = 64


def release(kept: Iterable[weakref.ref[UntypedStorage]], saved: set[Value], table: BufferTable) -> None:
    """Stop dropping the tensors whose recomputation keeps more memory alive than dropping them frees.

    If the two amounts are equal, a tensor is still switched to being stored, provided that this takes no recomputation.

    Args:
        kept: The storages of the results that `keep=` selected and that autograd has not saved.
        saved: The `Value` of each tensor that the scope has dropped.
        table: The storages that the scope tracks.
    """
    storages = [storage for reference in kept if (storage := revive(reference)) is not None]
    if not storages:
        return
    alive = {buffer.value: (buffer, storage) for buffer, storage in table.survivors() if buffer.value is not None}
    to_store, to_compute = _Recipes(storages, saved, set(alive)).not_worth_having()
    storages.clear()  # drop our references, so that each storage is freed as soon as the replay has read it
    while to_store:
        buffer, storage = alive.pop(to_store.pop())
        buffer.store(storage, _reasons.WOULD_PIN)
    for value in to_compute:
        replay.compute(value)


class _Recipes:
    """The graph of one scope's recorded ops, with reversed edges, so that it can be walked from an input to results."""

    def __init__(self, kept: list[UntypedStorage], saved: set[Value], alive: set[Value]) -> None:
        self._saved, self._alive, self._wanted = saved, alive, saved | alive
        #: The newest result, which is most likely the scope's output. The next scope will store that anyway.
        self._last = max(self._wanted, key=attrgetter("order"), default=None)
        self._kept = {id(storage): storage for storage in kept}
        #: The recorded ops that read each tensor. The key is a `Value`, or for a kept result the id of its storage.
        self._readers: dict[Value | int, set[Value]] = defaultdict(set)
        self._inputs_on: dict[int, set[Input]] = defaultdict(set)
        #: The recorded ops that we have so far decided not to leave for backward.
        self._chosen: set[Value] = set()
        for value in ancestors(self._wanted):
            for _, source, _ in value.sources or ():
                if type(source) is Value:
                    self._readers[source].add(value)
                elif type(source) is Input and (key := id(source.storage())) in self._kept:
                    self._readers[key].add(value)
                    self._inputs_on[key].add(source)

    def not_worth_having(self) -> tuple[list[Value], list[Value]]:
        """Return two lists of tensors that should not stay dropped: those to store, and those to recompute now."""
        to_store: list[Value] = []
        to_compute: list[Value] = []
        for key in self._kept:
            nearest = self._nearest_saved(key)
            calls = self._calls_for(nearest)
            if not calls:
                continue
            unpinned, left = self._unpinned_by(calls), self._left_by(calls)
            gain = sum(self._kept[key].nbytes() for key in unpinned) - sum(value.nbytes for value in left)
            can_store = left <= self._alive and not any(self._readers[value] for value in left)
            # With no gain, we switch to storing only if the program no longer has the kept results. Otherwise autograd
            # may still save one of them later, and the switch would then cost memory.
            is_even = gain == 0 and can_store and not any(map(self._program_has, unpinned))
            if gain > 0 or (is_even and self._last not in left):
                self._chosen |= calls
                (to_store if can_store else to_compute).extend(left if can_store else nearest)
        return to_store, sorted(to_compute, key=attrgetter("order"))

    def _nearest_saved(self, key: int) -> set[Value]:
        """Walk forward from the kept result with storage id `key`, and return the first saved `Value` on each path."""
        seen: set[Value] = set()
        unvisited = list(self._readers[key])
        while unvisited and len(seen) < _FARTHEST:
            if (value := unvisited.pop()) not in seen:
                seen.add(value)
                unvisited += () if value in self._saved else self._readers[value]
        return seen & self._saved

    def _calls_for(self, values: set[Value]) -> set[Value]:
        """Return the recorded ops that are needed to compute `values` and are not yet in `_chosen`.

        Return an empty set if there are more than `_FARTHEST`, or if one of them cannot run now.
        """
        calls: set[Value] = set()
        unvisited = list(values)
        while unvisited:
            call = unvisited.pop()
            if call.data is not None or call in calls or call in self._chosen:
                continue
            if call.sources is None or len(calls) == _FARTHEST:
                return set()
            calls.add(call)
            if call.parts is not None:  # the op computes all its results at once
                unvisited += self._readers[call]
            for _, source, _ in call.sources:
                if type(source) is Value:
                    unvisited.append(source)
                elif type(source) is Input and (source.is_offloaded or not source.claim()):
                    return set()
        return calls

    def _unpinned_by(self, calls: set[Value]) -> list[int]:
        """Return the storage ids of the kept results that are freed once `calls` and the ops in `_chosen` have run."""
        read = {id(source.storage()) for call in calls for _, source, _ in call.sources or () if type(source) is Input}
        return [key for key in read if key in self._kept and not self._is_read_later(key, calls)]

    def _left_by(self, calls: set[Value]) -> set[Value]:
        """Return the results of `calls` that must stay in memory, because autograd, the program or an op needs them."""
        return {value for value in calls if value in self._wanted or self._is_read_later(value, calls)}

    def _is_read_later(self, source: Value | int, calls: set[Value]) -> bool:
        return any(call not in calls and call not in self._chosen for call in self._readers[source])

    def _program_has(self, key: int) -> bool:
        return tensors_on(self._kept[key]) > len(self._inputs_on[key])
