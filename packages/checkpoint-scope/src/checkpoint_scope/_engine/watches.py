"""Checking a dropped tensor for unrecorded writes at the moment when the program frees it.

Plain autograd keeps the memory of a saved tensor, so backward sees a later write through `.data`, numpy or a pointer.
Recomputing the tensor would give the old contents instead. So while the program holds a dropped tensor outside its
scope, a `Watch` keeps the storage alive. When the tensor is freed, the `Watch` compares the storage's hash with the
hash from when autograd saved it. An unchanged storage is released, and a changed one is kept for backward.
"""

import sys
import weakref
from collections.abc import Callable

from torch import Tensor, UntypedStorage

from .. import _reasons
from .._torch import nodes
from .._torch.dynamo import hidden_from_dynamo
from .._torch.tensors import revive, tensors_on, version_of
from .buffers import Buffer


class Watch(weakref.ref[Tensor]):
    """A weak reference to a base tensor, whose callback checks the storage for writes when the tensor is freed.

    The `Slot` objects that autograd holds in place of the tensor keep the `Watch` alive.
    """

    __slots__ = ("__weakref__", "_buffer", "_maker", "_storage", "_version", "_was_assigned", "_witness")

    _buffer: Buffer
    #: The tensor's storage, held so that it can be hashed after the tensor is freed. None after that check.
    _storage: UntypedStorage | None
    _witness: Tensor
    _version: int
    #: The sequence number of the autograd node of the op that made the tensor.
    _maker: int | None
    _was_assigned: bool

    @classmethod
    def of(cls, root: Tensor, buffer: Buffer, storage: UntypedStorage, witness: Tensor) -> "Watch":
        watch = None if buffer.watch is None else buffer.watch()
        if not isinstance(watch, Watch) or watch() is not root or watch._version != version_of(witness):
            watch = cls(root, _last_look)
            node = nodes.node_of(root)
            watch._buffer, watch._storage, watch._was_assigned = buffer, storage, False
            watch._witness, watch._version = witness, version_of(witness)
            watch._maker = None if node is None else nodes.number_of(node)
            buffer.watch = weakref.ref(watch)
        return watch

    def is_replaced(self) -> bool:
        """Return whether the program assigned to the tensor's `.data`, and the running node should see the new data.

        In plain autograd, an op that saved the tensor as an input sees the new data. The op that made the tensor does
        not, because it saved only an alias of its result.
        """
        root = revive(self)
        was_assigned = self._was_assigned if root is None else root.untyped_storage() is not self._storage
        return was_assigned and (node := nodes.running_node()) is not None and nodes.number_of(node) != self._maker


@hidden_from_dynamo
def _last_look(watch: Watch, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
    # `is_finalizing` is a default argument because Python sets a module's globals to None as it shuts down.
    if is_finalizing():
        return
    storage, buffer = watch._storage, watch._buffer
    watch._storage = None
    # If the version counter has advanced, backward will raise an error anyway, so there is nothing to check.
    if storage is not None and version_of(watch._witness) == watch._version:
        # The tensor that is being freed still counts as a user of its storage. So if this storage has no user, the
        # program must have assigned another to the tensor's `.data`.
        watch._was_assigned = not tensors_on(storage)
        if not buffer.is_stored and buffer.last_look(storage):
            buffer.store(storage, _reasons.CHANGED)
