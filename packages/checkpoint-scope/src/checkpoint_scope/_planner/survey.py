"""The first trial, which runs only the forward pass and so needs next to no memory.

It has a scope on each block, on each module around the blocks, and on the larger modules within them. Its result is one
list of the step's ops, from which `segments.py` works out how to cut the step so that the next trials need little
memory too.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import UntypedStorage

from .._engine.observer import Call, Dropped, Observer
from .._ops import Op, tensors_in
from .._tensors import storage_of
from .rule import counting


class Place(NamedTuple):
    """Identifies an op within one call of a block, by its name and by how many ops of that name came before it."""

    block: str
    #: The number of the block's call, among the calls of all blocks.
    call: int
    name: str
    occurrence: int


@dataclass(eq=False)
class Result:
    """The contents that an op gave to a storage. Ops are given by their index in `Survey.ops`."""

    size: int
    maker: int
    readers: list[int] = field(default_factory=list)
    is_saved: bool = False
    #: False if a later op overwrites it.
    keepable: bool = True


@dataclass
class Survey(Observer):
    #: For each op that can be recomputed, its place in each block that is running, outermost first.
    ops: list[list[Place]] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    _places: list[Place] = field(default_factory=list)
    _current: dict[int, tuple[weakref.ref[UntypedStorage], Result]] = field(default_factory=dict)
    #: The name of the block of each call.
    calls: list[str] = field(default_factory=list)

    def begin_call(self, block: str) -> Callable[[Op], bool]:
        """Called in place of the block's `Rule`. Returns a function that lists each op and has it recomputed."""
        call = len(self.calls)
        self.calls.append(block)

        def recomputes(name: str, occurrence: int) -> bool:
            self._places.append(Place(block, call, name, occurrence))
            return True

        return counting(recomputes)

    def op_ran(self, call: Call) -> None:
        places, self._places, op = self._places, [], call.op
        if call.reason is not None or not places:
            return
        index = len(self.ops)
        self.ops.append(sorted(places, key=lambda place: place.call))
        arguments = _storages([call.args, *call.kwargs.values()])
        for result in filter(None, map(self._result_in, arguments)):
            result.readers.append(index)
        written = _storages(op.written(call.args, call.kwargs)) if op.writes and not op.is_batch_norm else []
        for result in filter(None, map(self._result_in, written)):
            result.keepable = False
        for storage in written or [each for each in _storages(call.result) if each not in arguments]:
            self.results.append(Result(storage.nbytes(), index))
            self._current[id(storage)] = weakref.ref(storage), self.results[-1]

    def saved(self, storage: UntypedStorage | None, dropped: Dropped | None) -> None:
        if storage is not None and (result := self._result_in(storage)) is not None:
            result.is_saved = True

    def _result_in(self, storage: UntypedStorage) -> Result | None:
        reference, result = self._current.get(id(storage), (None, None))
        return result if reference is not None and reference() is storage else None


def _storages(nest: object) -> list[UntypedStorage]:
    return [storage for storage in map(storage_of, tensors_in(nest)) if storage is not None]
