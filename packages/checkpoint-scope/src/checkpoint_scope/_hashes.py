"""Hashes of storages. They reveal the writes that no version counter sees, such as those by pointer or numpy."""

import ctypes
import math
import sys

import torch
from torch import Tensor, UntypedStorage
from xxhash import xxh3_64_intdigest

from ._torch.dispatch import no_torch_function, unobserved

#: The hash of a storage. For a CPU storage it is a number. For any other it is a small tensor on that device, so that
#: making it waits for nothing.
Fingerprint = int | Tensor

#: A CPU storage up to this size is hashed by xxHash, in one thread. A larger one is summed by torch, in all threads.
_SMALL_BYTES = 1 << 20
_SAMPLED_WORDS = 1 << 8
#: On a device, a fingerprint has the sums of at most this many parts of the storage. That many sums fit into one block
#: of CUDA memory.
_PARTS = 64
_WORDS = {dtype.itemsize: dtype for dtype in (torch.uint8, torch.int16, torch.int32, torch.int64)}
_CPU = torch.device("cpu")
#: All of the host's memory from the address `_FIRST` on. Slicing this is much faster than making a view of a storage.
_FIRST = 8
_MEMORY = memoryview((ctypes.c_char * (sys.maxsize >> 1)).from_address(_FIRST)).cast("B")


def fingerprint(storage: UntypedStorage, size: int, start: int = 0) -> Fingerprint:
    """A hash of `size` bytes of a storage, at the speed of memory. `start` must be a multiple of 8."""
    if not size:
        return 0
    device = storage.device
    if device != _CPU:
        word = math.gcd(size, 8)
        parts = math.gcd(size // word, _PARTS)
        with unobserved(), no_torch_function():
            words = torch.empty(0, dtype=_WORDS[word], device=device)
            length = size // word // parts
            return words.set_(storage, start // word, (parts, length), (length, 1)).sum(1, dtype=words.dtype)
    start += storage.data_ptr() - _FIRST
    memory = _MEMORY[start : start + size]
    if size <= _SMALL_BYTES:
        return xxh3_64_intdigest(memory)
    whole_words = memory[: size & ~7]
    with unobserved():
        total = torch.frombuffer(whole_words, dtype=torch.int64).sum().item()
    # A sum misses a change of order, which a sample finds. The sample's stride is odd, so that it does not hit only a
    # few columns of a matrix.
    sample = whole_words.cast("Q")[:: size // 8 // _SAMPLED_WORDS | 1]
    return hash((total, sample.tobytes(), memory[size & ~7 :].tobytes()))


def on_host(found: Fingerprint) -> int:
    """A fingerprint as a number. This waits for the device."""
    if isinstance(found, int):
        return found
    with unobserved(), no_torch_function():
        return hash(tuple(found.tolist()))


def contents(storage: UntypedStorage, size: int, start: int = 0) -> bytearray:
    """A copy, in the host's memory, of `size` bytes of a storage on any device. This waits for the device."""
    if storage.device != _CPU:
        with unobserved(), no_torch_function():
            part = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, start, (size,), (1,))
            storage, start = part.cpu().untyped_storage(), 0
    start += storage.data_ptr() - _FIRST
    return bytearray(_MEMORY[start : start + size])


def checksum(storage: UntypedStorage) -> int:
    """A stronger and slower hash, of a storage on any device. This waits for the device."""
    return xxh3_64_intdigest(contents(storage, storage.nbytes()))
