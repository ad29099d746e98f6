"""Hashes of storages. They reveal the writes that no version counter sees, such as those by pointer or numpy."""

import ctypes
import sys
import zlib
from typing import Any

import torch
from torch import UntypedStorage

from ._torch.dispatch import unobserved

_SMALL_BYTES = 1 << 15
_SAMPLED_WORDS = 1 << 8
_CPU = torch.device("cpu")
_Memory = ctypes.c_char * (sys.maxsize >> 1)


def fingerprint(storage: UntypedStorage, size: int) -> int:
    """A hash of all `size` bytes of a CPU storage, at the speed of memory."""
    memory: Any = _Memory.from_address(storage.data_ptr())
    if size <= _SMALL_BYTES:
        return zlib.crc32(memory[:size])
    with unobserved():
        total = torch.empty(0, dtype=torch.int64, device=_CPU).set_(storage, 0, (size // 8,), (1,)).sum().item()
    # A sum misses a change of order, which a sample finds. An odd step does not keep to a few columns of a matrix.
    sample = memoryview(memory).cast("B")[: size & ~7].cast("Q")[:: size // 8 // _SAMPLED_WORDS | 1]
    return hash((total, sample.tobytes(), memory[size & ~7 : size]))


def checksum(storage: UntypedStorage) -> int:
    """A stronger and slower hash, of a storage on any device. It waits for the device."""
    with unobserved():
        host = storage.cpu()
    return zlib.crc32(memoryview(_Memory.from_address(host.data_ptr())).cast("B")[: host.nbytes()])
