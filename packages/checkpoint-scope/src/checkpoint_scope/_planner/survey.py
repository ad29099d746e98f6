"""Listing the ops of the training step, in a first run that stops before backward and so needs very little memory.

In that run, checkpoint scopes are on each layer, on the layers' ancestors, and on the larger modules within the layers.
`segments.py` uses the list of ops to divide the step into recomputed segments, so that the following runs need little
memory too.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import UntypedStorage

from .. import _reasons
from .._engine.observer import Call, Dropped, Observer
from .._errors import Site
from .._ops import Op, tensors_in
from .._tensors import storage_of
from .rule import counting


class Place(NamedTuple):
    """Identifies an op within one call of the submodule `block`, as in "the third `mm`" (`occurrence` is then 2)."""

    block: str
    #: The index of the submodule's call in `Survey.calls`.
    call: int
    name: str
    occurrence: int


@dataclass(eq=False)
class Result:
    """A tensor that an op made or overwrote. `maker` and `readers` are indices into `Survey.ops`."""

    size: int
    maker: int
    readers: list[int] = field(default_factory=list)
    #: How many ops had run when autograd last saved the tensor, or 0 if it never did.
    saved_at: int = 0
    #: False if a later in-place op overwrites the tensor, so that it cannot simply be stored.
    keepable: bool = True


@dataclass(eq=False)
class Stored:
    """A tensor that a checkpoint scope cannot recompute, such as the result of a custom kernel."""

    size: int
    #: The length of `Survey.calls` when the tensor was made, and when it was last saved or read by an op that can be
    #: recomputed. `needed` is None if neither happened, so that the tensor is not kept for backward.
    made: int
    needed: int | None = None


#: The reasons for storing a tensor that also forbid computing it again by a second call of its submodule.
_NEVER_REPEATED = (_reasons.NOT_REPEATABLE, _reasons.TUNED, _reasons.UNKNOWN_DRAW, _reasons.GATHERED)


@dataclass
class Survey(Observer):
    #: For each op that can be recomputed, its `Place` in each of the nested submodules that run it, outermost first.
    ops: list[list[Place]] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    _places: list[Place] = field(default_factory=list)
    _current: dict[int, tuple[weakref.ref[UntypedStorage], Result]] = field(default_factory=dict)
    #: The names of the submodules that the step called, in order, with one entry for each call.
    calls: list[str] = field(default_factory=list)
    #: The tensors that a scope has to store, but that a second call of their submodule would make again.
    stored_results: list[Stored] = field(default_factory=list)
    _stored: weakref.WeakKeyDictionary[UntypedStorage, Stored] = field(default_factory=weakref.WeakKeyDictionary)
    #: The length of `calls` at each op that may give another result if it runs again, such as one that uses atomics.
    unrepeatable: list[int] = field(default_factory=list)
    #: False for the first run of the step, which lists the ops and stops where backward begins.
    needs_backward: bool = True

    def begin_call(self, block: str) -> Callable[[Op], bool]:
        """Start one call of the submodule named `block`, and return the function that its scope asks about each op.

        That function adds the op to this survey, and always answers "recompute".
        """
        call = len(self.calls)
        self.calls.append(block)

        def recomputes(name: str, occurrence: int) -> bool:
            self._places.append(Place(block, call, name, occurrence))
            return True

        return counting(recomputes)

    def op_ran(self, call: Call) -> None:
        places, self._places, op = self._places, [], call.op
        if call.reason in _NEVER_REPEATED or op.leaves_garbage:
            self.unrepeatable.append(len(self.calls))
        if call.reason is not None or not places:
            return
        index = len(self.ops)
        self.ops.append(sorted(places, key=lambda place: place.call))
        arguments = _storages([call.args, *call.kwargs.values()])
        for result in filter(None, map(self._result_in, arguments)):
            result.readers.append(index)
        for stored in filter(None, map(self._stored.get, arguments)):
            stored.needed = len(self.calls)
        written = _storages(op.written(call.args, call.kwargs)) if op.writes and not op.is_batch_norm else []
        for result in filter(None, map(self._result_in, written)):
            result.keepable = False
        for storage in written or [each for each in _storages(call.result) if each not in arguments]:
            self.results.append(Result(storage.nbytes(), index))
            self._current[id(storage)] = weakref.ref(storage), self.results[-1]

    def saved(self, storage: UntypedStorage | None, dropped: Dropped | None) -> None:
        if storage is not None and (result := self._result_in(storage)) is not None:
            result.saved_at = len(self.ops)
        if storage is not None and (stored := self._stored.get(storage)) is not None:
            stored.needed = len(self.calls)

    def stored(self, site: Site, storage: UntypedStorage, reason: str) -> None:
        if reason not in (*_NEVER_REPEATED, _reasons.LATER_SCOPE) and storage not in self._stored:
            result = self._result_in(storage)
            was_needed = result is not None and bool(result.saved_at or result.readers)
            self._stored[storage] = Stored(storage.nbytes(), len(self.calls), len(self.calls) if was_needed else None)
            self.stored_results.append(self._stored[storage])

    def _result_in(self, storage: UntypedStorage) -> Result | None:
        reference, result = self._current.get(id(storage), (None, None))
        return result if reference is not None and reference() is storage else None


def _storages(nest: object) -> list[UntypedStorage]:
    return [storage for storage in map(storage_of, tensors_in(nest)) if storage is not None]
