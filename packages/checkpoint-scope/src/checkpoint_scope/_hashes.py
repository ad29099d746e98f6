"""Hashing storages, to detect writes that advance no version counter, such as those through numpy or a pointer."""

import ctypes
import functools
import math
import sys

import torch
from torch import Tensor, UntypedStorage
from xxhash import xxh3_64_intdigest

from ._torch.dispatch import no_torch_function, unobserved

#: The hash of a storage. For a CPU storage it is an int. For any other it is a small tensor on the storage's device, so
#: that computing it does not make the host wait.
Fingerprint = int | Tensor

#: A CPU storage up to this size is hashed with xxHash, in one thread. A larger one is hashed by summing its words with
#: torch, if torch has several threads for that.
_SMALL_BYTES = 1 << 20
_SAMPLED_WORDS = 1 << 8
#: On an accelerator, we split the storage into at most this many parts, and the hash is the tensor of their sums. That
#: many sums fit into the smallest block of the CUDA allocator.
_PARTS = 64
_WORDS = {dtype.itemsize: dtype for dtype in (torch.uint8, torch.int16, torch.int32, torch.int64)}
_CPU = torch.device("cpu")
#: `_MEMORY` is a memoryview of the process's address space, starting at the address `_FIRST`. Slicing it at a storage's
#: address is much faster than making a tensor or a view for that storage.
_FIRST = 8
_MEMORY = memoryview((ctypes.c_char * (sys.maxsize >> 1)).from_address(_FIRST)).cast("B")


def fingerprint(storage: UntypedStorage, size: int, start: int = 0) -> Fingerprint:
    """Return a fast hash of `size` bytes of `storage`, from the offset `start`, which must be a multiple of 8."""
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
    if size <= _SMALL_BYTES or not _has_threads():
        return xxh3_64_intdigest(memory)
    whole_words = memory[: size & ~7]
    with unobserved():
        total = torch.frombuffer(whole_words, dtype=torch.int64).sum().item()
    # A sum does not change if the words are reordered, so also hash a sample of them. The sample's stride is odd, so
    # that it does not hit only a few columns of a matrix.
    sample = whole_words.cast("Q")[:: size // 8 // _SAMPLED_WORDS | 1]
    return hash((total, sample.tobytes(), memory[size & ~7 :].tobytes()))


@functools.cache
def _has_threads() -> bool:
    """Return whether torch uses several threads. The first answer is kept, so that all hashes stay comparable."""
    return torch.get_num_threads() > 1


def on_host(found: Fingerprint) -> int:
    """Convert a hash from `fingerprint` to an int. If the hash is on an accelerator, this waits for the device."""
    if isinstance(found, int):
        return found
    with unobserved(), no_torch_function():
        return hash(tuple(found.tolist()))


def contents(storage: UntypedStorage, size: int, start: int = 0) -> bytearray:
    """Copy `size` bytes of `storage`, from the offset `start`, to host memory. This waits for the storage's device."""
    if storage.device != _CPU:
        with unobserved(), no_torch_function():
            part = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, start, (size,), (1,))
            storage, start = part.cpu().untyped_storage(), 0
    start += storage.data_ptr() - _FIRST
    return bytearray(_MEMORY[start : start + size])


def checksum(storage: UntypedStorage) -> int:
    """Return a hash of `storage` that is stronger and slower than `fingerprint`. This waits for the device."""
    return xxh3_64_intdigest(contents(storage, storage.nbytes()))
