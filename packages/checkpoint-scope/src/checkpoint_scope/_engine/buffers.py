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

#: Maps `id(storage)` to the storage's `Buffer`, for the tracked storages of all threads. When a storage is freed, a
#: weakref callback removes its entry. The callback is written in C, so Ctrl-C cannot interrupt it. A stale entry can
#: therefore never be mistaken for that of a new storage with the same id.
_BUFFERS: dict[int, "Buffer"] = {}
#: `find(id(storage))` returns the storage's `Buffer`, or None if the storage is not tracked.
find = _BUFFERS.get
_forget = _BUFFERS.pop


def latest_buffers(count: int) -> list["Buffer"]:
    """Return the `count` most recently created `Buffer` objects that are still tracked, the newest first."""
    return list(_BUFFERS.values())[: -count - 1 : -1]


class Buffer(weakref.ref[UntypedStorage]):
    """Our record of a storage that was made in a scope, with the recorded ops that recompute its current contents.

    A `Buffer` is a weak reference to the storage, so it keeps no memory alive unless `store` is called. It refers to
    the storage and not to a tensor, because that covers all views and does not block `swap_tensors`.

    The `Slot` that autograd holds in place of a saved tensor refers to the `Buffer`, and not to one `Value` of it. A
    later in-place write is therefore visible through the slot, as it is through an ordinary saved tensor.

    Invariant: as long as `doubt` finds no sign of an unrecorded change, recomputing `value` gives the bytes of the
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
        """Initialise the attributes. This replaces `__init__`, since extra constructor arguments slow `weakref.ref`."""
        self.table = table
        self.nbytes = nbytes
        #: How many bytes of the storage are hashed: all of them, or 0 if the op leaves some bytes unwritten.
        self.hashed = nbytes
        #: Describes how to recompute the storage's current contents. None while the memory is uninitialised, and after
        #: `store` has been called.
        self.value = value
        #: Set while several ops fill memory from `torch.empty` piece by piece. It tracks which elements are written.
        self.gaps: Gaps | None = None
        #: The number of in-place writes to the storage that the scope has recorded.
        self.version = 0
        #: A hash of the storage's current contents, taken when autograd first saves it or when `seal` is called.
        self.fingerprint: Fingerprint | None = None
        #: A hash taken when the program freed the tensor. It is set only if comparing it at that moment would have made
        #: the host wait for the device. Backward compares it instead.
        self.last_fingerprint: Fingerprint | None = None
        #: The `Watch` that checks the storage for unrecorded writes when the program frees the tensor.
        self.watch: weakref.ref[Any] | None = None
        #: The first tensor on this storage on which the program called `detach()` within the scope.
        self.detached_from: weakref.ref[Tensor] | None = None
        #: Set only for a result that needs no gradient: its dtype, and an empty tensor that shares its version counter.
        #: casts.py uses them to recognise a cast of the result that is made after the scope.
        self.no_grad: tuple[dtype, Tensor] | None = None
        self._kept: UntypedStorage | None = None
        self._sealed = False
        #: The version counters that the recorded in-place writes advanced. There are several if the storage has aliases
        #: with separate counters, such as the gates of torch's recurrent cells.
        self._counters: tuple[Counter, ...] = ()

    @property
    def is_stored(self) -> bool:
        return self._kept is not None

    @property
    def is_watched(self) -> bool:
        """Return whether a `Watch` will check this storage for changes when a tensor that is still alive is freed."""
        watch = None if self.watch is None else self.watch()
        return watch is not None and watch() is not None

    def doubt(self, tensor: Tensor, storage: UntypedStorage, needs_value: bool = True) -> str | None:
        """Return a reason why recomputation may not reproduce what `tensor` holds now, or None if it will.

        `tensor` is a view of `storage`, the storage that this object tracks.

        Uninitialised memory is normally such a reason. With `needs_value=False` it is accepted, provided that only
        recorded ops have written to it.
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
        """Return whether the recorded writes account for the versions of `tensor` and of all written aliases."""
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
        """Return whether `storage` has changed since autograd saved it. Called when the program frees the tensor.

        If comparing the hashes would make the host wait for the device, return False and keep the new hash in
        `last_fingerprint`, for backward to compare.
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
        """Return the `Counter` that a recorded write to `target` will advance. `doubt` must have returned None."""
        version = version_of(target)
        counter = self._counter_of(target, version) if self._counters else None
        if counter is None:
            counter = Counter(target, version)
            self._counters += (counter,)
        return counter

    def note_write(self, counter: "Counter", value: Value | None, storage: UntypedStorage) -> None:
        """Note that a recorded in-place op has written `storage`. `value` replaces `self.value` unless it is None."""
        counter.version += 1
        self.version += 1
        if value is not None:
            was_hashed = self.fingerprint is not None
            self.value, self.gaps, self.fingerprint, self._sealed = value, None, None, False
            # Autograd may have saved an alias with a separate version counter, which this write does not invalidate.
            # Backward will recompute the new contents for that alias, and needs their hash.
            if was_hashed and len(self._counters) > 1:
                self.take_fingerprint(storage)

    def take_fingerprint(self, storage: UntypedStorage) -> None:
        """Hash `storage`, unless that is done already. Backward checks the recomputed data against this hash."""
        if self.fingerprint is None:
            self.fingerprint = _hashes.fingerprint(storage, self.hashed)

    def seal(self, storage: UntypedStorage) -> None:
        """Hash `storage` now, and make every later call of `doubt` check that the hash is unchanged.

        On an accelerator that check makes the host wait, so there this method acts only if `table.is_careful` is set.
        """
        if self._can_wait(storage) and storage.nbytes() == self.nbytes:  # the program may have resized the storage
            self.take_fingerprint(storage)
            self._sealed = True

    def frozen(self, storage: UntypedStorage) -> "Buffer":
        """Return an untracked copy of this `Buffer` that recomputes the current contents, ignoring later writes."""
        assert self.value is not None
        self.value.freeze()
        copy = Buffer(storage)
        copy.start(self.table, self.nbytes, self.value)
        copy.fingerprint, copy.version, copy.hashed = self.fingerprint, self.version, self.hashed
        return copy

    def store(self, storage: UntypedStorage, reason: str) -> None:
        """Keep `storage` in memory for backward instead of recomputing it. `reason` is shown in the report."""
        self.table.take_witnesses()
        self._kept, self.value, self.gaps = storage, None, None
        self.table.note_stored(storage, reason)
        self.table.untrack(id(storage))


class Counter:
    """A tensor's version counter, with the version that it should have if all writes to the tensor were recorded."""

    __slots__ = ("root", "version", "witness")

    def __init__(self, tensor: Tensor, version: int) -> None:
        with unobserved():
            self.witness = _tensors.witness_of(tensor)
        self.version = version
        #: Identifies the base tensor. All its views share the counter, so they need no call of `share_counter`.
        self.root = identity_of(root_of(tensor))


class BufferTable:
    """The set of storages that are tracked for one run of an outermost scope."""

    def __init__(self, site: Site, observers: list[Observer], on_empty: Callable[["BufferTable"], None]) -> None:
        """`on_empty` is called when the scope has closed and the table tracks no storage any more."""
        self.site, self.observers, self._on_empty = site, observers, on_empty
        self.is_open = True
        #: Whether this run of the scope makes extra checks for unrecorded writes. It does if it has met an op that
        #: earlier runs have not checked often enough. See _history.py.
        self.is_careful = False
        #: Whether a custom autograd Function may have returned a view of a tracked storage. While this is False, the
        #: slow test `_passed_through_function` is skipped. A Function runs with gradients off, so the flag is set when
        #: a view is made with gradients off. It is also set when the scope closes, since we see no ops after that.
        self.may_have_function_views = False
        #: The keys of this table's entries in `_BUFFERS`. While the scope is open, the values are None and the keys of
        #: freed storages are left in place, because a callback for each freed storage would be slow. After the scope
        #: closes, each value is a weak reference to the storage, whose callback removes the key.
        self.keys: dict[int, weakref.ref[UntypedStorage] | None] = {}
        #: The `Slot` objects that have postponed getting hold of their tensor's version counter (see `take_witnesses`).
        #: None if postponing is no longer allowed.
        self.unwitnessed: list[weakref.ref[Any]] | None = []

    def take_witnesses(self) -> None:
        """Make each `Slot` in `unwitnessed` get hold of its tensor's version counter, if the tensor is still alive.

        A slot detects in-place writes through a *witness*, an empty tensor that shares the saved tensor's version
        counter. Making a witness costs as much as recording an op, and most tensors are freed within their scope
        without being written. So while the scope is open, a slot keeps only a weak reference to the tensor. It makes
        the witness when an op is about to write, a storage loses its recorded ops, or the scope closes.

        A detached alias shares the counter but does not keep the tensor alive, so the weak reference would not be
        enough. After a `detach`, slots therefore make their witness at once.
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
        # `MethodType` binds `key` as `partial` would, but allocates one object instead of three.
        buffer = Buffer(storage, MethodType(_forget, key))
        buffer.start(self, nbytes, value)
        if value is not None:
            value.nbytes = nbytes
        _BUFFERS[key] = buffer
        return buffer

    @hidden_from_dynamo
    def untrack(self, key: int, _: object = None) -> None:
        """Stop tracking the storage whose id is `key`. It is then treated like one that was made outside any scope."""
        buffer = _BUFFERS.get(key)
        if buffer is not None and buffer.table is self:
            _BUFFERS.pop(key, None)
        self.keys.pop(key, None)
        self._tell_if_empty()

    def survivors(self) -> list[tuple[Buffer, UntypedStorage]]:
        """Return each tracked storage that is still alive, with its `Buffer`. Also remove the keys of freed ones."""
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
        """Call `Buffer.seal` for each storage that outlives the scope, and return their sizes. Safe to call twice."""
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
    """Return whether `tensor` came out of a custom autograd Function that returned its own input.

    In-place fused kernels and all-reduces do that. Autograd then makes the output a view of the input, so we look for a
    Function's node between the view's node and its base's node.
    """
    root = root_of(tensor)
    if root is tensor or not tensor.requires_grad:
        return False
    try:
        last, node = nodes.node_of(root), nodes.node_of_view(tensor)
    except RuntimeError:  # autograd rejects this view, and will raise its own error when the view is used
        return True
    while node is not None and node is not last:
        if isinstance(node, nodes.CustomNode):
            return True
        node, _ = nodes.first_input_of(node)
    return False
