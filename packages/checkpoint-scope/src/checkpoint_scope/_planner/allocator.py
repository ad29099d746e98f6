"""The allocator whose memory the budget is for: how much it may hand out for a request, and its own statistics.

torch's allocators for accelerators cache blocks. They round a request up to 512 bytes. For a request over 1 MiB they
hand out a cached block whole, if less than 1 MiB of it would be left. So the same step takes more or less memory from
one run to the next. A budget has to hold in every run, so planning counts each block at the largest that it can be.
"""

from bisect import bisect_right
from collections.abc import Iterable
from typing import Any

import torch
from torch import UntypedStorage

_ROUNDING, _MIB = 512, 1 << 20
#: The most by which a block can exceed its request, if the option `max_split_size_mb` forbids splitting the block.
_UNSPLIT_EXCESS = 20 * _MIB


class Allocator:
    """The allocator of the accelerators among `devices` or, if there are none, the allocator of the CPU.

    Args:
        sizes: The bytes of the step's tensors. The profiler reports blocks, and these tell what was asked for.
    """

    def __init__(self, devices: Iterable[torch.device], sizes: Iterable[int]) -> None:
        self._accelerators = {device for device in devices if device.type != "cpu"}
        self.device_type = min((device.type for device in self._accelerators), default="cpu")
        self._requests = sorted({_rounded(size) for size in sizes if size > _MIB})
        self._splits_exactly = self.device_type == "cuda" and _has_expandable_segments()
        limits = [each["max_split_size"] for each in self._statistics() if each.get("max_split_size", 0) > 0]
        self._never_split_from = min(limits, default=None)

    def serves(self, device_type: str) -> bool:
        return (device_type == "cpu") == (self.device_type == "cpu")

    def largest_for(self, request: int) -> int:
        """The largest block that a request for this many bytes can get."""
        if self.device_type == "cpu":
            return request
        size = _rounded(request)
        if self._never_split_from is not None and size >= self._never_split_from:
            return size + _UNSPLIT_EXCESS
        return size if size <= _MIB or self._splits_exactly else size + _MIB

    def largest_like(self, block: int) -> int:
        """Given the size of a block in this run, the largest block that the same request can get in another run."""
        if self.device_type == "cpu" or block <= _MIB:
            return self.largest_for(block)
        # The request was for the largest tensor that fits the block. If none does, it was for a kernel's workspace.
        index = bisect_right(self._requests, block) - 1
        if index >= 0 and (largest := self.largest_for(self._requests[index])) >= block:
            return largest
        return self.largest_for(block)

    def bytes_of(self, storages: Iterable[UntypedStorage]) -> int:
        """The most memory that these storages can take from this allocator. A repeated storage counts once."""
        distinct = {id(storage): storage for storage in storages if self.serves(storage.device.type)}
        return sum(self.largest_for(storage.nbytes()) for storage in distinct.values())

    def total_handed_out(self) -> int:
        """The bytes of all blocks so far, freed or not, by the allocator's own count. 0 if it keeps none."""
        return sum(each.get("allocated_bytes.all.allocated", 0) for each in self._statistics())

    def unmeasurable(self) -> RuntimeError:
        return RuntimeError(
            f"fit cannot measure the step: the allocator of the device {self.device_type!r} reports nothing to torch's "
            "profiler, as is the case with backend:cudaMallocAsync and with pluggable allocators. Plan in a process "
            "that has torch's native allocator, save the plan, and install it here with Plan.load"
        )

    def _statistics(self) -> list[dict[str, Any]]:
        backend: Any = getattr(torch, self.device_type, None)
        if not hasattr(backend, "memory_stats") or (self.device_type == "cuda" and not _is_native()):
            return []
        return [backend.memory_stats(device) for device in self._accelerators]


def _rounded(size: int) -> int:
    return -(-size // _ROUNDING) * _ROUNDING


def _is_native() -> bool:
    return torch.cuda.get_allocator_backend() == "native"


def _has_expandable_segments() -> bool:
    segments = torch.cuda.memory_snapshot() if _is_native() else []
    return bool(segments) and all(segment.get("is_expandable") for segment in segments)
