"""The hash and the backup copy that a scope keeps of each input tensor in its first runs (see _history.py).

The hash shows whether the input was changed before backward. If it was, recomputation reads the copy.
"""

import weakref

import torch
from torch import UntypedStorage

from .. import _hashes
from .._torch.dispatch import no_torch_function, unobserved

#: The limit, in bytes of host memory, on the backup copies that exist at one time. It applies separately to weights,
#: activations and other tensors, so that copies of a model's weights cannot crowd out those of its buffers.
LIMIT = 128 << 20


class _Room:
    def __init__(self) -> None:
        self.used = 0

    def give_back(self, size: int) -> None:
        self.used -= size


_ROOMS = {kind: _Room() for kind in ("weight", "activation", "other")}


class Spare:
    """A hash of a range of bytes in a storage, and a backup copy of those bytes if `LIMIT` allows one."""

    __slots__ = ("__weakref__", "_contents", "_fingerprint", "_size")

    def __init__(self, storage: UntypedStorage, start: int, stop: int, kind: str) -> None:
        self._size = size = stop - start
        self._fingerprint = _hashes.on_host(_hashes.fingerprint(storage, size, start))
        self._contents: bytearray | None = None
        room = _ROOMS[kind]
        if room.used + size <= LIMIT:
            self._contents = _hashes.contents(storage, size, start)
            weakref.finalize(self, room.give_back, size).atexit = False
            room.used += size

    def matches(self, storage: UntypedStorage, start: int) -> bool:
        return _hashes.on_host(_hashes.fingerprint(storage, self._size, start)) == self._fingerprint

    def restored(self, device: torch.device) -> UntypedStorage | None:
        """Return a new storage on `device` with the backed-up bytes, or None if no copy was made."""
        if self._contents is None:
            return None
        with unobserved(), no_torch_function():
            return torch.frombuffer(self._contents, dtype=torch.uint8).to(device, copy=True).untyped_storage()
