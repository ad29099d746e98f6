"""Tracking which live storages have a *recipe*, that is, recorded ops that recompute them.

A `Buffer` is our record of one such storage, and has nothing to do with the buffers of an nn.Module. A *slot* is what
autograd holds in place of a dropped tensor. A *fingerprint* is a hash of a storage. A *witness* is an empty tensor that
shares another tensor's version counter, and so shows writes to that tensor.
"""

import weakref
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor, UntypedStorage, dtype

from .. import _hashes, _reasons, _tensors
from .._errors import Site
from .._graph.recipes import Value
from .._hashes import Fingerprint
from .._torch import nodes
from .._torch.dispatch import unobserved
from .._torch.dynamo import hidden_from_dynamo
from .._torch.tensors import identity_of, revive, root_of, version_of
from .gaps import Gaps
from .observer import Observer

#: The tracked buffers of all threads, by the id of their storage. A storage that is freed removes its entry by a
#: callback written in C, which no Ctrl-C can stop. So an entry never outlives its storage, and cannot be taken for that
#: of a new storage with the same id.
_BUFFERS: dict[int, "Buffer"] = {}
#: `find(id(storage))` is the storage's buffer, or None if the storage is not tracked.
find = _BUFFERS.get
_forget = _BUFFERS.pop


def latest_buffers(count: int) -> list["Buffer"]:
    """Return the `count` tracked buffers that were made last, the newest first."""
    return list(_BUFFERS.values())[: -count - 1 : -1]


class Buffer(weakref.ref[UntypedStorage]):
    """A storage that was made in a scope, and the recipe for what it holds now.

    It refers to the storage weakly, so it never keeps memory alive unless `store` is called. A reference to the storage
    covers all its views, and does not block swap_tensors as one to a tensor would. Slots refer to the buffer and not
    to a value, so that they see a later write, just as autograd's own saved tensors do.

    Invariant: as long as `doubt` finds no sign of an unrecorded change, replaying `value` gives the bytes of the
    storage.
    """

    __slots__ = (
        "_counters",
        "_kept",
        "_sealed",
        "detached_from",
        "fingerprint",
        "gaps",
        "hashed",
        "last_fingerprint",
        "nbytes",
        "no_grad",
        "table",
        "value",
        "version",
        "watch",
    )

    def start(self, table: "BufferTable", nbytes: int, value: Value | None) -> None:
        """Initialise a new buffer. This replaces `__init__`, to which `weakref.ref` is slow to pass more arguments."""
        self.table = table
        self.nbytes = nbytes
        #: How many of those bytes a fingerprint covers: all, or none if the op leaves some unwritten.
        self.hashed = nbytes
        #: The recipe for the present contents. None while the memory is uninitialised, and once it is stored.
        self.value = value
        #: While uninitialised memory is being filled by parts: which are filled, and the recipe for them.
        self.gaps: Gaps | None = None
        #: The number of recorded writes.
        self.version = 0
        #: A hash of the present value, taken when it is first saved or sealed.
        self.fingerprint: Fingerprint | None = None
        #: A hash from when the program let go of the storage, if the host could not wait to compare it then.
        self.last_fingerprint: Fingerprint | None = None
        #: The `Watch` that this buffer's slots share. It checks the storage when the program frees the tensor.
        self.watch: weakref.ref[Any] | None = None
        #: The first tensor on the storage that the program detached within the scope.
        self.detached_from: weakref.ref[Tensor] | None = None
        #: For a result that needs no gradient: its dtype and a witness of its counter, by which its casts are found.
        self.no_grad: tuple[dtype, Tensor] | None = None
        self._kept: UntypedStorage | None = None
        self._sealed = False
        #: The version counters that the recorded writes advanced. There are several if the storage has aliases with
        #: counters of their own, as the gates of torch's recurrent cells do.
        self._counters: tuple[Counter, ...] = ()

    @property
    def is_stored(self) -> bool:
        return self._kept is not None

    @property
    def is_watched(self) -> bool:
        """Whether a `Watch` is waiting for one of its tensors to be freed."""
        watch = None if self.watch is None else self.watch()
        return watch is not None and watch() is not None

    def doubt(self, tensor: Tensor, storage: UntypedStorage, needs_value: bool = True) -> str | None:
        """Return a reason why the recipe may not give what `tensor` holds now, or None if there is no such reason.

        `tensor` is a view of this buffer's `storage`.

        Without `needs_value`, memory that is still uninitialised passes if only recorded ops have written to it.
        """
        if self.value is None and needs_value:
            return _reasons.UNINITIALISED
        version = version_of(tensor)
        if storage.nbytes() != self.nbytes or ((version or self._counters) and not self._explains(tensor, version)):
            return _reasons.CHANGED
        if not storage.resizable():  # numpy() makes a storage unresizable, and numpy can then write at any time
            return _reasons.CHANGED
        if self._sealed and self._contents_differ(storage):
            return _reasons.CHANGED
        if self.table.may_have_function_views and _passed_through_function(tensor):
            return _reasons.THROUGH_FUNCTION
        return None

    def _explains(self, tensor: Tensor, version: int) -> bool:
        """Whether the recorded writes account for the tensor's version, and for those of the written aliases."""
        for counter in self._counters:
            if version_of(counter.witness) != counter.version:
                return False
        return not version or self._counter_of(tensor, version) is not None

    def _counter_of(self, tensor: Tensor, version: int) -> "Counter | None":
        root = identity_of(root_of(tensor))
        candidates = [counter for counter in self._counters if counter.version == version]
        for counter in candidates:
            if counter.root == root:
                return counter
        return next((counter for counter in candidates if _tensors.share_counter(counter.witness, tensor)), None)

    def last_look(self, storage: UntypedStorage) -> bool:
        """Return whether a saved storage is known to have changed. Called when the program lets go of it.

        If comparing would make the host wait for the device, this only keeps the hash, for backward to compare.
        """
        if self.fingerprint is None or storage.nbytes() != self.nbytes:
            return False
        if self._can_wait(storage):
            return self._contents_differ(storage)
        self.last_fingerprint = _hashes.fingerprint(storage, self.hashed)
        return False

    def _contents_differ(self, storage: UntypedStorage) -> bool:
        assert self.fingerprint is not None
        if _hashes.on_host(_hashes.fingerprint(storage, self.hashed)) == _hashes.on_host(self.fingerprint):
            return False
        if self.value is not None and (turn := self.value.turn) is not None:
            turn[0].result_changed(*turn[1:])
        return True

    def _can_wait(self, storage: UntypedStorage) -> bool:
        return self.table.is_careful or storage.device.type == "cpu"

    def before_write(self, target: Tensor) -> "Counter":
        """Return the counter that a recorded write to `target` will advance. Call this only if `doubt` gave None."""
        version = version_of(target)
        counter = self._counter_of(target, version) if self._counters else None
        if counter is None:
            counter = Counter(target, version)
            self._counters += (counter,)
        return counter

    def note_write(self, counter: "Counter", value: Value | None, storage: UntypedStorage) -> None:
        """Note that a recorded in-place op has given the storage this value. None leaves the recipe as it is."""
        counter.version += 1
        self.version += 1
        if value is not None:
            was_hashed = self.fingerprint is not None
            self.value, self.gaps, self.fingerprint, self._sealed = value, None, None, False
            if was_hashed and len(self._counters) > 1:  # a slot with another counter stands for the new value now
                self.take_fingerprint(storage)

    def take_fingerprint(self, storage: UntypedStorage) -> None:
        """Note the hash that the recomputed value must have."""
        if self.fingerprint is None:
            self.fingerprint = _hashes.fingerprint(storage, self.hashed)

    def seal(self, storage: UntypedStorage) -> None:
        """Have `doubt` compare the hash from now on, unless that would make a later run wait for the device."""
        if self._can_wait(storage) and storage.nbytes() == self.nbytes:  # the program may have resized it
            self.take_fingerprint(storage)
            self._sealed = True

    def frozen(self, storage: UntypedStorage) -> "Buffer":
        """Return an untracked copy of this buffer that keeps the present value, whatever is written later."""
        assert self.value is not None
        self.value.freeze()
        copy = Buffer(storage)
        copy.start(self.table, self.nbytes, self.value)
        copy.fingerprint, copy.version, copy.hashed = self.fingerprint, self.version, self.hashed
        return copy

    def store(self, storage: UntypedStorage, reason: str) -> None:
        """Give up the recipe. Slots that refer to this buffer now keep the storage alive, as autograd would."""
        self.table.take_witnesses()
        self._kept, self.value, self.gaps = storage, None, None
        self.table.note_stored(storage, reason)
        self.table.untrack(id(storage))


class Counter:
    """A version counter that recorded writes advance, and what it should read."""

    __slots__ = ("root", "version", "witness")

    def __init__(self, tensor: Tensor, version: int) -> None:
        with unobserved():
            self.witness = _tensors.witness_of(tensor)
        self.version = version
        #: The views of this tensor share the counter, which saves asking `share_counter`.
        self.root = identity_of(root_of(tensor))


class BufferTable:
    """The tracked buffers of one region, which is one run of an outermost scope."""

    def __init__(self, site: Site, observers: list[Observer], on_empty: Callable[["BufferTable"], None]) -> None:
        """`on_empty` is called once the table is closed and has lost its last buffer."""
        self.site, self.observers, self._on_empty = site, observers, on_empty
        self.is_open = True
        #: Whether the run makes extra checks, because it has met an op that earlier runs have not checked enough. See
        #: _history.py.
        self.is_careful = False
        #: False while the recorder has seen every view being made, and none with gradients off. A custom Function runs
        #: with gradients off, so in that case none has returned a view, and the slow test `_passed_through_function`
        #: can be skipped.
        self.may_have_function_views = False
        #: The keys of our entries in `_BUFFERS`. While the table is open, the keys of freed storages stay here too,
        #: since being told of each freed storage would cost time. Once it is closed, each key has a weak reference that
        #: removes it.
        self.keys: dict[int, weakref.ref[UntypedStorage] | None] = {}
        #: The slots that have put off taking a witness, or None once slots must take it at once. See `take_witnesses`.
        self.unwitnessed: list[weakref.ref[Any]] | None = []

    def take_witnesses(self) -> None:
        """Have each slot whose tensor is still alive take its witness, before a version counter can advance unnoticed.

        Most tensors are freed within their scope, unwritten, and a witness costs as much as recording an op. So a slot
        of an open scope waits until an op writes, a buffer is stored, or the scope closes. Until then a weak reference
        to the tensor leads to its counter. That would not hold for a detached alias, so `detach` ends the waiting.
        """
        while self.unwitnessed:
            if (slot := self.unwitnessed[-1]()) is not None:
                slot.take_witness()
            self.unwitnessed.pop()

    def stop_putting_off_witnesses(self) -> None:
        self.take_witnesses()
        self.unwitnessed = None

    def track(self, storage: UntypedStorage, nbytes: int, value: Value | None) -> Buffer:
        key = id(storage)
        self.keys[key] = None if self.is_open else weakref.ref(storage, partial(self.untrack, key))
        buffer = Buffer(storage, MethodType(_forget, key))  # like `partial`, but one object and not three
        buffer.start(self, nbytes, value)
        _BUFFERS[key] = buffer
        return buffer

    @hidden_from_dynamo
    def untrack(self, key: int, _: object = None) -> None:
        """From now on, treat the storage with this id like any that was made outside a scope."""
        buffer = _BUFFERS.get(key)
        if buffer is not None and buffer.table is self:
            _BUFFERS.pop(key, None)
        self.keys.pop(key, None)
        self._tell_if_empty()

    def survivors(self) -> list[tuple[Buffer, UntypedStorage]]:
        """The tracked buffers, each with its storage. Removes stale keys on the way."""
        found = []
        keys = self.keys
        for key in list(keys):
            buffer = _BUFFERS.get(key)
            if buffer is None or buffer.table is not self:
                keys.pop(key, None)
            elif (storage := revive(buffer)) is None:
                self.untrack(key)
            else:
                found.append((buffer, storage))
        self._tell_if_empty()
        return found

    def close(self) -> list[int]:
        """Call `Buffer.seal` on the buffers that outlive the scope, and return their sizes. Safe to repeat."""
        self.is_open, self.may_have_function_views = False, True
        survivors = self.survivors()
        for buffer, storage in survivors:
            self.keys[id(storage)] = weakref.ref(storage, partial(self.untrack, id(storage)))
            buffer.seal(storage)
        return [buffer.nbytes for buffer, _ in survivors]

    def note_stored(self, storage: UntypedStorage, reason: str) -> None:
        for observer in self.observers:
            observer.stored(self.site, storage, reason)

    def _tell_if_empty(self) -> None:
        if not self.keys and not self.is_open:
            self._on_empty(self)


def _passed_through_function(tensor: Tensor) -> bool:
    """Whether `tensor` is an input that a custom Function returned, as in-place fused kernels and all-reduces do.

    Such a tensor is a view of the input, with the Function's node between its own node and that of its base.
    """
    root = root_of(tensor)
    if root is tensor or not tensor.requires_grad:
        return False
    try:
        last, node = nodes.node_of(root), nodes.node_of_view(tensor)
    except RuntimeError:  # a view that autograd will refuse; leave the error to it
        return True
    while node is not None and node is not last:
        if isinstance(node, nodes.CustomNode):
            return True
        node, _ = nodes.first_input_of(node)
    return False
