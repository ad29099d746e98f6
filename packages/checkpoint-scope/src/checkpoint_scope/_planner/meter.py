"""Recording each allocation and free of a trial, in order with the *marks* that the tracer sets to time its events."""

import itertools
import weakref
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import Any

from torch import UntypedStorage

from .._ops import describe, tensors_in
from .._torch import profiler
from .._torch.dispatch import no_torch_function
from .._torch.dynamo import hidden_from_dynamo
from .._torch.modes import DispatchMode
from .._torch.tensors import dense_parts
from .allocator import Allocator
from .records import Allocation, levels_of


class Recording:
    """What one trial got from the allocator, with each block at the largest that it can be in another run.

    Frees of memory that is older than the trial are left out, since the CPU allocator does not report them.

    Args:
        handed_out: The bytes of all the trial's blocks by the allocator's own count, or 0 if that is not known.
    """

    def __init__(self, events: Iterable[profiler.Event], allocator: Allocator, handed_out: int = 0) -> None:
        events = list(events)
        self._allocator = allocator
        #: Moment 0 lies before the step, and the last moment after it.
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
            # An allocation at an address that seems to be in use means that a thread outside the step freed it.
            if (ended := alive.pop(address, None)) is not None:
                ended[1] = moment
            if size > 0:
                alive[address] = [moment, self.length - 1, size]
                self._by_address.setdefault(address, []).append(len(spans))
                spans.append(alive[address])
        #: In the order in which they were made.
        self.allocations = [Allocation(start, end, allocator.largest_like(size)) for start, end, size in spans]
        #: The bytes that the profiler missed, such as those of another thread. They count as always in use.
        self.unseen = max(0, handed_out - sum(size for _, _, size in spans))
        self.peak = max(levels_of(self.allocations, self.length)) + self.unseen
        #: The bytes that outlive the trial.
        self.retained = sum(size for _, end, size in self.allocations if end == self.length - 1)

    def highest_repeat(self) -> int:
        """The highest `peak` that another recording of the same step can have.

        This can exceed `peak`. The profiler reports blocks and not requests, so in another run an oversized block may
        be mistaken for the block of a slightly larger tensor.
        """
        larger = [each._replace(size=self._allocator.largest_like(each.size)) for each in self.allocations]
        return max(levels_of(larger, self.length)) + self.unseen

    def moment_of(self, mark: int) -> int:
        """The moment at which `mark` was set.

        The profiler misses a mark that was set in a thread outside the step. Such a mark gets the previous mark's
        moment.
        """
        while mark >= 0 and mark not in self._marks:
            mark -= 1
        return self._marks.get(mark, 0)

    def find(self, address: int, moment: int) -> int | None:
        """The index of the allocation that has this address at this moment. None if it is older than the trial."""
        indices = self._by_address.get(address, [])
        found = bisect_right(indices, moment, key=lambda index: self.allocations[index].start) - 1
        return indices[found] if found >= 0 and self.allocations[indices[found]].end > moment else None


class Meter:
    """Measures one trial with torch's profiler."""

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
        """Does nothing if the meter is not on."""
        if self._is_on:
            outer_range, self._outer_range = self._outer_range, None
            self._result, self._is_on = profiler.stop(outer_range), False
            self._handed_out = self._allocator.total_handed_out() - self._handed_out_before

    def mark(self) -> int:
        """Note the present moment. `Recording.moment_of` takes the number that this returns."""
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
    """The meter to use while another profiler is on. It sees the results of ops, but not the workspace of kernels."""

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
    """The storages that hold the data of the tensors in `nest`, also of sharded and sparse ones."""
    with no_torch_function():
        return [part.untyped_storage() for tensor in tensors_in(nest) for part in dense_parts(tensor)]
