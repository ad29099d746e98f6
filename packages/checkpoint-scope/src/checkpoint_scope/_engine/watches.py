"""Checking a dropped tensor for unrecorded writes, at the moment when the program lets go of it.

Plain autograd keeps the memory of a saved tensor, so backward sees a later write through `.data`, numpy or a pointer.
Recomputing the tensor would give the old contents. So while the program has a dropped tensor outside its scope, a
`Watch` holds the storage. When the tensor is freed, the watch compares the storage's hash with the one from the time of
saving. It lets an unchanged storage go, and keeps a changed one for backward.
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
    """A weak reference to a tensor that is not a view. The slots of its buffer keep the watch alive."""

    __slots__ = ("__weakref__", "_buffer", "_maker", "_storage", "_version", "_was_assigned", "_witness")

    _buffer: Buffer
    #: The tensor's storage. None once the tensor is gone.
    _storage: UntypedStorage | None
    _witness: Tensor
    _version: int
    #: The number of the node that made the tensor.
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
        """Whether the program has assigned to the tensor's `.data`, and the running node would get the new data.

        Autograd keeps an op's inputs as they are, and only an alias of the op's own result.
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
    # If the version differs, unpacking raises anyway.
    if storage is not None and version_of(watch._witness) == watch._version:
        watch._was_assigned = not tensors_on(storage)  # the tensor that is being freed still counts
        if not buffer.is_stored and buffer.last_look(storage):
            buffer.store(storage, _reasons.CHANGED)
