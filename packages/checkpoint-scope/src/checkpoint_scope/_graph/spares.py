"""The hash and the copy of each input that a scope keeps in its first, *careful* runs (see _history.py).

The hash shows whether the input was changed before backward. If it was, recomputation reads the copy.
"""

import weakref

import torch
from torch import UntypedStorage

from .. import _hashes
from .._torch.dispatch import no_torch_function, unobserved

#: The most bytes of the host's memory that the copies of each kind of input take at one time. Weights, activations and
#: other tensors have a limit each, so that a model's weights leave room for its buffers.
LIMIT = 128 << 20


class _Room:
    def __init__(self) -> None:
        self.used = 0

    def give_back(self, size: int) -> None:
        self.used -= size


_ROOMS = {kind: _Room() for kind in ("weight", "activation", "other")}


class Spare:
    """A fingerprint of some bytes of a storage and, if there is room, a copy of them."""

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
        """A new storage with the old bytes. None if there was no room for them."""
        if self._contents is None:
            return None
        with unobserved(), no_torch_function():
            return torch.frombuffer(self._contents, dtype=torch.uint8).to(device, copy=True).untyped_storage()
