"""Converting what `Tracer` and the profiler recorded in one run of the step into a `Trace`, the input of `Solver`.

`Trace.base` lists the allocations that happen whichever ops are recomputed. The recorded run recomputed every op, so
two effects of recomputation are removed from its allocations to get that list: the memory that recomputing allocated,
and the extra time for which the inputs of recomputed ops were kept alive.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from itertools import accumulate
from typing import NamedTuple

from .meter import Recording
from .records import Allocation, Call, Graph, Memory, Operation, Trace, Use, Value
from .trace import SeenCall, SeenOp, SeenRerun, SeenSave, SeenStorage, SeenValue, Tracer


def digest(tracer: Tracer, recording: Recording) -> Trace:
    return _Digest(tracer, recording).trace()


class _Slot(NamedTuple):
    """A tensor that autograd saved for backward, and that could be freed in forward and recomputed later."""

    value: SeenValue
    save: SeenSave


class _Digest:
    def __init__(self, tracer: Tracer, recording: Recording) -> None:
        self.tracer, self.recording, self.at = tracer, recording, recording.moment_of
        #: The future `Trace.base`: the allocations that happen whichever ops are recomputed, keyed by their index in
        #: `recording.allocations`. It starts with all allocations, and those due to recomputation are then removed.
        self.base = dict(enumerate(recording.allocations))
        self.starts = [allocation.start for allocation in recording.allocations]
        found = ((storage, recording.find(storage.address, self.at(storage.alive_at))) for storage in tracer.storages)
        #: For each storage that the step allocated on the measured device, its index in `recording.allocations`.
        self.index = {storage: index for storage, index in found if index is not None}
        self.slots: dict[SeenCall, list[_Slot]] = defaultdict(list)
        #: For each storage, the submodule calls that may keep it alive until backward, depending on what they
        #: recompute.
        self.holders: dict[SeenStorage, set[SeenCall]] = defaultdict(set)

    def trace(self) -> Trace:
        always_held = self._sort_saves()
        ends = {call: max(self._released(slot.save) for slot in slots) for call, slots in self.slots.items()}
        pinned = set()
        for call in self.tracer.calls:
            for read in (read for op in call.ops for read in op.reads):
                storage = _storage(read)
                self.holders[storage].add(call)
                if read is storage or storage.is_split or storage.is_stored:
                    pinned.add(storage)
        for storage, index in self.index.items():
            start, end, size = self.recording.allocations[index]
            if storage in pinned or storage.is_split:
                # The recorded run may have kept this storage alive only to recompute from it. So end its lifetime where
                # the user's code last referred to it. The exception is a storage that was freed well after backward had
                # finished with the calls in `holders`: the user's code must have held that storage, so its recorded
                # lifetime stands.
                last = max((ends.get(call, self._returned(call)) for call in self.holders[storage]), default=0)
                if bisect_right(self.starts, last) >= bisect_left(self.starts, end):
                    end = min(end, self.at(storage.wanted_until))
            self.base[index] = Allocation(start, max(end, always_held.get(storage, 0), start + 1), size)
        calls = [self._call(call, ends[call]) for call in self.tracer.calls if call in ends]
        for marks in (marks for call in self.tracer.calls for op in call.ops for marks in op.copies):
            # Remove the remaining copies made for in-place ops. They belong to calls that have nothing to drop, so no
            # plan gives those calls a scope.
            self.take_copies(marks)
        reruns = [rerun for rerun in self.tracer.reruns if rerun.repeats and rerun.ended != rerun.began]
        calls = sorted([*calls, *map(self._whole_call, reruns)], key=lambda call: call.moments[0])
        in_backward = [
            mark for mark in (self.tracer.backward, *(rerun.repeats[0][0] for rerun in reruns)) if mark is not None
        ]
        backward = self.at(min(in_backward)) if in_backward else self.recording.length
        stored = frozenset(self.starts[index] for storage, index in self.index.items() if storage.is_opaque)
        base = [*self.base.values(), Allocation(0, self.recording.length - 1, self.recording.unseen)]
        return Trace(base, calls, self.recording.length, backward, stored)

    def _whole_call(self, rerun: SeenRerun) -> Call:
        """Describe a submodule's call as a graph of one op, whose result stands for all its saved tensors.

        Backward recomputes this submodule by calling it a second time. The allocations of that second call stay in
        `Trace.base`. If the submodule is not recomputed, the same bytes are also in use earlier: from the end of the
        first call until the second call would begin. The graph has a second value of size 0, which only marks when
        backward is done with the submodule.
        """
        began, returned, rerun_began, rerun_ended = map(self.at, (rerun.began, rerun.ended, *rerun.repeats[-1]))
        count = len(rerun.repeats)
        made = [self.recording.allocations[index] for index in self.made_between(rerun_began, rerun_ended)]
        saved = [allocation for allocation in made if allocation.end > rerun_ended]
        size, done = sum(each.size for each in saved), max((each.end for each in saved), default=rerun_ended)
        graph = Graph(
            (Memory(size, let_go=1, shared=False), Memory(0, let_go=1, shared=False)),
            (Value(0, maker=0, keepable=True), Value(1, maker=None, keepable=True)),
            (Operation(rerun.op_name, 0, (), (0,), None, high=0, flops=count * rerun.flops, moved=2 * count * size),),
            (Use(2, 2, value=0), Use(2, None, value=0), Use(3, None, value=1)),
            ticks=4,
        )
        return Call(rerun.block, graph, [began, returned, rerun_began, done], returned, {})

    def _sort_saves(self) -> dict[SeenStorage, int]:
        """Add each saved tensor that could be recomputed to `self.slots`.

        Also remove from `self.base` the allocations that were made while backward recomputed saved tensors.

        Returns:
            For the storage of each saved tensor that cannot be recomputed, the time at which autograd releases it.
        """
        always_held: dict[SeenStorage, int] = {}
        for storage in self.tracer.storages:
            for save in storage.saves:
                for began, ended in save.unpacks:
                    for index in self.made_between(self.at(began), self.at(ended)):
                        self.base.pop(index, None)
                if storage.value is not None and not storage.is_stored and (save.dropped or storage.is_split):
                    self.slots[storage.value.call].append(_Slot(storage.value, save))
                    self.holders[storage].add(storage.value.call)
                else:
                    always_held[storage] = max(always_held.get(storage, 0), self._released(save))
        return always_held

    def take_copies(self, marks: tuple[int, int]) -> int:
        """Remove from `self.base` the backup copies that a scope made before an in-place op, and return their bytes.

        `marks` are the times just before and after the op. The copies are the allocations that were made between those
        times and outlive the op.
        """
        began, ended = map(self.at, marks)
        outliving = [
            index for index in self.made_between(began, ended) if self.recording.allocations[index].end > ended
        ]
        return sum(self.base.pop(index).size for index in outliving if index in self.base)

    def made_between(self, first: int, last: int) -> range:
        return range(bisect_right(self.starts, first), bisect_left(self.starts, last))

    def _released(self, save: SeenSave) -> int:
        return self.recording.length - 1 if save.released is None else self.at(save.released)

    def _returned(self, call: SeenCall) -> int:
        return self.at(call.ops[-1].ended)

    def _call(self, call: SeenCall, end: int) -> Call:
        builder = _GraphBuilder(self, call, end)
        ops = tuple(builder.operation(op) for op in call.ops)
        uses: list[tuple[int, int | None, int]] = []
        for value, save in self.slots[call]:
            uses += [(self.at(began), self.at(ended), builder.values[value]) for began, ended in save.unpacks]
            uses.append((self._released(save), None, builder.values[value]))
        uses.sort(key=lambda use: use[0])
        used = (moment for use in uses for moment in use[:2] if moment is not None)
        moments = sorted({self.at(call.began), *used, *(memory.let_go for memory in builder.memories)})
        tick = {moment: number for number, moment in enumerate(moments)}
        graph = Graph(
            tuple(Memory(size, tick[let_go], shared) for size, let_go, shared in builder.memories),
            tuple(builder.records),
            ops,
            tuple(Use(tick[moment], None if until is None else tick[until], value) for moment, until, value in uses),
            len(moments),
        )
        return Call(call.block, graph, moments, self._returned(call), builder.shared)


class _GraphBuilder:
    """Builds the `Graph` of one call of a submodule.

    In this class, `Memory.let_go` is still a time on the whole step's timeline. `_Digest._call` later converts it to an
    index into the call's own list of times, as `Graph` requires.
    """

    def __init__(self, source: _Digest, call: SeenCall, end: int) -> None:
        self.source, self.call, self.began, self.end = source, call, source.at(call.began), end
        self.memories: list[Memory] = []
        self.shared: dict[int, Allocation] = {}
        self.records: list[Value] = []
        self.values: dict[SeenValue | SeenStorage, int] = {}
        self._places: dict[SeenStorage, int] = {}
        self._copies: dict[tuple[int, int], int] = {}

    def operation(self, op: SeenOp) -> Operation:
        source = self.source
        reads = [self._value(read) for read in op.reads if isinstance(read, SeenValue) or self._may_be_held(read)]
        reads += map(self._copy, op.copies)
        makes = tuple(self._value(made) for made in op.makes if isinstance(made, SeenValue))
        results = {source.index.get(_storage(made)) for made in op.makes}
        ended, changes = source.at(op.ended), []
        for index in source.made_between(source.at(op.began), ended):
            start, end, size = source.recording.allocations[index]
            if index not in results and ended < end < source.recording.length - 1:
                # This allocation outlives the op but is not one of its results, so the scope made it to be able to
                # recompute the op. It is the state of a random generator, or a copy of a buffer that the op changed.
                source.base.pop(index, None)
                reads.append(self._owned_by_recipes(size, ended))
            else:
                changes += [(start, size), (end, -size)]
        high = max(accumulate(change for _, change in sorted(changes)), default=0)
        overwrites = None if op.overwrites is None else self.values[op.overwrites]
        return Operation(
            op.name, op.occurrence, tuple(dict.fromkeys(reads)), makes, overwrites, high, op.flops, op.moved
        )

    def _copy(self, marks: tuple[int, int]) -> int:
        if marks not in self._copies:
            made = self.source.take_copies(marks)
            self._copies[marks] = self._owned_by_recipes(made, self.source.at(marks[1]))
        return self._copies[marks]

    def _owned_by_recipes(self, size: int, made: int) -> int:
        """Add a value that takes `size` bytes only if an op that reads it is recomputed. Return its index."""
        self.memories.append(Memory(size, made, shared=False))
        self.records.append(Value(len(self.memories) - 1, None, keepable=True))
        return len(self.records) - 1

    def _allocation(self, storage: SeenStorage) -> Allocation | None:
        index = self.source.index.get(storage)
        return None if index is None else self.source.base.get(index)

    def _may_be_held(self, storage: SeenStorage) -> bool:
        """Return whether recomputing this call could keep the input `storage` alive for longer than it lives anyway.

        The answer is False for a weight, for example, which outlives the call's backward in any case.
        """
        allocation = self._allocation(storage)
        return allocation is not None and allocation.end < self.end

    def _value(self, seen: SeenValue | SeenStorage) -> int:
        if seen not in self.values:
            place = self._place(_storage(seen))
            self.values[seen] = len(self.records)
            maker, keepable = (seen.maker, seen.keepable) if isinstance(seen, SeenValue) else (None, True)
            self.records.append(Value(place, maker, keepable))
        return self.values[seen]

    def _place(self, storage: SeenStorage) -> int:
        if storage not in self._places:
            place = self._places[storage] = len(self.memories)
            allocation, holders = self._allocation(storage), self.source.holders[storage]
            if allocation is None or self.call not in holders:  # this call never extends the storage's lifetime
                self.memories.append(Memory(0 if allocation is None else allocation.size, self.began, shared=False))
            else:
                self.memories.append(Memory(allocation.size, max(allocation.end, self.began), len(holders) > 1))
                if len(holders) > 1:
                    self.shared[place] = allocation._replace(end=self.memories[place].let_go)
        return self._places[storage]


def _storage(seen: SeenValue | SeenStorage) -> SeenStorage:
    return seen.storage if isinstance(seen, SeenValue) else seen
