"""A model of torch's memory allocator: how many bytes it may hand out for a request, and its own statistics.

torch's allocators for accelerators cache blocks of memory. They round a request up to a multiple of 512 bytes. For a
request over 1 MiB, they hand out a whole cached block if splitting it would leave less than 1 MiB. So the same training
step takes more or less memory from one run to the next, depending on what is cached. A budget has to hold in every run,
so `fit` counts each allocation at the largest size that it could have.
"""

from bisect import bisect_right
from collections.abc import Iterable
from typing import Any

import torch
from torch import UntypedStorage

_ROUNDING, _MIB = 512, 1 << 20
#: With the allocator option `max_split_size_mb`, torch does not split large cached blocks. An allocation can then be up
#: to this many bytes larger than the request.
_UNSPLIT_EXCESS = 20 * _MIB


class Allocator:
    """The allocator of the accelerators among `devices` or, if there are none, the allocator of the CPU.

    Args:
        sizes: The size in bytes of each tensor that the training step makes. The profiler reports only the padded size
            of an allocation, so these sizes are used to infer how many bytes were requested.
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
        """Return the most bytes that the allocator may hand out when it is asked for `request` bytes."""
        if self.device_type == "cpu":
            return request
        size = _rounded(request)
        if self._never_split_from is not None and size >= self._never_split_from:
            return size + _UNSPLIT_EXCESS
        return size if size <= _MIB or self._splits_exactly else size + _MIB

    def largest_like(self, block: int) -> int:
        """Return the most bytes that an allocation can take in any run, if it took `block` bytes in this run."""
        if self.device_type == "cpu" or block <= _MIB:
            return self.largest_for(block)
        # The profiler does not report the requested size, so assume that it was that of the largest known tensor that
        # fits in `block` bytes. If no tensor matches, assume that a kernel requested `block` bytes as scratch space.
        index = bisect_right(self._requests, block) - 1
        if index >= 0 and (largest := self.largest_for(self._requests[index])) >= block:
            return largest
        return self.largest_for(block)

    def bytes_of(self, storages: Iterable[UntypedStorage]) -> int:
        """Return the most memory that `storages` can take from this allocator. A repeated storage counts once."""
        distinct = {id(storage): storage for storage in storages if self.serves(storage.device.type)}
        return sum(self.largest_for(storage.nbytes()) for storage in distinct.values())

    def total_handed_out(self) -> int:
        """Return the bytes allocated so far, freed or not, according to `memory_stats`.

        Return 0 if it is unavailable.
        """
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
