"""Recording each allocation and free during one run of the training step.

`Meter.mark` inserts numbered markers into the same sequence of events. `Tracer` uses them to place ops among the
allocations. A *moment* is an index into that sequence, and serves as the unit of time.
"""

import itertools
import weakref
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import Any

from torch import UntypedStorage

from .._ops import describe, tensors_in
from .._tensors import storages_of
from .._torch import profiler
from .._torch.dynamo import hidden_from_dynamo
from .._torch.modes import DispatchMode
from .allocator import Allocator
from .records import Allocation, levels_of


class Recording:
    """The allocations of one run of the training step, each counted at the largest size that it can have in any run.

    Frees of memory that was allocated before the run are ignored, because the CPU allocator does not report them.

    Args:
        handed_out: The total bytes allocated during the run according to the allocator's own statistics, or 0 if it
            keeps none.
    """

    def __init__(self, events: Iterable[profiler.Event], allocator: Allocator, handed_out: int = 0) -> None:
        events = list(events)
        self._allocator = allocator
        #: The number of points in time ("moments"): one for each event, plus one before the step and one after it.
        self.length = len(events) + 2
        self._marks: dict[int, int] = {}
        self._by_address: dict[int, list[int]] = {}
        spans: list[list[int]] = []
        alive: dict[int, list[int]] = {}
        for moment, event in enumerate(events, start=1):
            if isinstance(event, int):
                self._marks[event] = moment
                continue
            address, size, device = event
            if not allocator.serves(device):
                continue
            # This event ends any earlier allocation at the same address. Usually the event is its free. If the event is
            # a new allocation instead, another thread freed the earlier one and the profiler missed that.
            if (ended := alive.pop(address, None)) is not None:
                ended[1] = moment
            if size > 0:
                alive[address] = [moment, self.length - 1, size]
                self._by_address.setdefault(address, []).append(len(spans))
                spans.append(alive[address])
        #: All allocations of the run, in the order in which they were made.
        self.allocations = [Allocation(start, end, allocator.largest_like(size)) for start, end, size in spans]
        #: The bytes that the profiler missed, such as those of another thread. They count as always in use.
        self.unseen = max(0, handed_out - sum(size for _, _, size in spans))
        self.peak = max(levels_of(self.allocations, self.length)) + self.unseen
        #: The bytes that were allocated during the run and are still in use at its end.
        self.retained = sum(size for _, end, size in self.allocations if end == self.length - 1)

    def highest_repeat(self) -> int:
        """Return the highest `peak` that another recording of the same step can have.

        This can exceed `self.peak`. The profiler reports the padded size of an allocation, and `Allocator` infers from
        it which tensor was requested. With more padding in another run, it may infer a slightly larger tensor.
        """
        larger = [each._replace(size=self._allocator.largest_like(each.size)) for each in self.allocations]
        return max(levels_of(larger, self.length)) + self.unseen

    def moment_of(self, mark: int) -> int:
        """Return the position, in the sequence of recorded events, of a marker that `Meter.mark` returned.

        The profiler misses a marker that was set in a thread outside the step. Such a marker gets the position of the
        previous marker.
        """
        while mark >= 0 and mark not in self._marks:
            mark -= 1
        return self._marks.get(mark, 0)

    def find(self, address: int, moment: int) -> int | None:
        """Return the index in `self.allocations` of the allocation that is at `address` at the time `moment`.

        Return None if that memory was allocated before the recording began.
        """
        indices = self._by_address.get(address, [])
        found = bisect_right(indices, moment, key=lambda index: self.allocations[index].start) - 1
        return indices[found] if found >= 0 and self.allocations[indices[found]].end > moment else None


class Meter:
    """Records the allocations of one run of the training step, with torch's profiler."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self._numbers = itertools.count()
        self._is_on = False
        self._outer_range: Any = None
        self._result: Any = None
        self._handed_out_before = self._handed_out = 0

    def start(self) -> None:
        self._is_on, self._handed_out_before = True, self._allocator.total_handed_out()
        self._outer_range = profiler.start()

    def stop(self) -> None:
        """Stop recording. It is safe to call this when the meter is already stopped."""
        if self._is_on:
            outer_range, self._outer_range = self._outer_range, None
            self._result, self._is_on = profiler.stop(outer_range), False
            self._handed_out = self._allocator.total_handed_out() - self._handed_out_before

    def mark(self) -> int:
        """Insert a marker among the recorded events and return its number, which `Recording.moment_of` can look up."""
        number = next(self._numbers)
        if self._is_on:
            profiler.mark(number)
        return number

    def recording(self) -> Recording:
        if self._result is None:
            raise ValueError("the step ran a profiler, which ended the one that fit measures with. Profile outside it")
        result, self._result = self._result, None
        return Recording(profiler.events_of(result), self._allocator, self._handed_out)


class TensorMeter(Meter):
    """A `Meter` for when the user is already running torch's profiler, which cannot be started twice.

    It watches the tensors that ops return instead, so it misses the scratch memory that kernels allocate internally.
    """

    def __init__(self, allocator: Allocator) -> None:
        super().__init__(allocator)
        self._mode = _NewStorages()

    def start(self) -> None:
        self._mode.start()

    def stop(self) -> None:
        self._mode.stop()
        self._mode.watched.clear()

    def mark(self) -> int:
        number = next(self._numbers)
        self._mode.events.append(number)
        return number

    def recording(self) -> Recording:
        return Recording(self._mode.events, self._allocator)


class _NewStorages(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.events: list[profiler.Event] = []
        self.watched: dict[int, weakref.ref[UntypedStorage]] = {}

    @hidden_from_dynamo
    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        op, kwargs = describe(func), kwargs or {}
        result = op.call(*args, **kwargs)
        if not op.is_inert and not op.reshapes:
            old = {storage.data_ptr() for storage in storages_in([args, *kwargs.values()])}
            for storage in storages_in(result):
                if storage.nbytes() and storage.data_ptr() not in old and id(storage) not in self.watched:
                    self._watch(storage)
        return result

    def _watch(self, storage: UntypedStorage) -> None:
        key, address, size, device = id(storage), storage.data_ptr(), storage.nbytes(), storage.device.type

        @hidden_from_dynamo
        def freed(_: object) -> None:
            self.events.append((address, -size, device))
            self.watched.pop(key, None)

        self.events.append((address, size, device))
        self.watched[key] = weakref.ref(storage, freed)


def storages_in(nest: Any) -> list[UntypedStorage]:
    """Return the storages behind the tensors in the nested container `nest`, including sharded and sparse tensors."""
    return [storage for tensor in tensors_in(nest) for storage in storages_of(tensor)]
