"""The tensors that recomputation starts from, and making sure that they still hold what the scope read.

A *recipe* is the recorded ops that recompute a dropped tensor, and a *replay* runs them. In its first runs, a scope
also keeps a `Spare` of each input: a hash and, if there is room, a copy.
"""

import copy
import threading
import weakref
from collections import deque
from collections.abc import Hashable
from typing import Any, ClassVar

import torch
from torch import Tensor, UntypedStorage, nn

from .. import _errors, _tensors
from .._history import Turn
from .._tensors import Geometry
from .._torch import ddp
from .._torch.dispatch import unobserved
from .._torch.dynamo import hidden_from_dynamo
from .._torch.saved_hooks import HookPair
from .._torch.tensors import alias_of, revive, version_of
from .spares import Spare


class Input:
    """A tensor that a recorded op reads and that cannot itself be recomputed, such as a weight.

    An input is in one of three states:

    - held: we keep its storage alive. Every input starts in this state, and `claim` returns it to this state.
    - loose: after `loosen`, we have only a weak reference. The tensor lives for as long as the program keeps it.
    - offloaded: after `offload`, another saved-tensor hook, such as `save_on_cpu`, keeps it for us.

    Invariant: an input is never loose while it is needed to recompute a tensor that autograd has saved.
    """

    __slots__ = (
        "__weakref__",
        "_broadcast",
        "_geometry",
        "_held",
        "_loaded",
        "_packed",
        "_spare",
        "_version",
        "_was_changed",
        "_witness",
        "is_weight",
        "nbytes",
        "storage",
    )

    def __init__(
        self, tensor: Tensor, root: Tensor, storage: UntypedStorage, geometry: Geometry, careful: bool
    ) -> None:
        """`root` is the base of `tensor` if that is a view, and otherwise `tensor` itself."""
        #: True for a parameter or another leaf that needs a gradient. Holding such a tensor costs no extra memory.
        self.is_weight = is_weight = type(root) is nn.Parameter or (
            root.is_leaf and (root.requires_grad or isinstance(root, nn.Parameter))
        )
        # Hold a detached alias and not the tensor itself: an alias keeps no autograd graph alive, and is unaffected by
        # `tensor.data = ...` and `swap_tensors`. A view of a weight, such as `weight.t()`, can serve as that alias. If
        # the program assigns to the view's `.data`, `read` rebuilds the view from the storage.
        if is_weight and root is not tensor:
            self._witness = tensor
        else:
            with unobserved():
                self._witness = alias_of(tensor)
        #: A strong reference to the storage. None after `loosen` or `offload`.
        self._held: UntypedStorage | None = storage
        self._version = version_of(tensor)
        self._geometry = geometry
        #: After `offload`, `_packed` is what the other code's pack hook returned, together with that pair of hooks.
        #: `_loaded` caches the tensor that its unpack hook gave back.
        self._packed: tuple[Any, HookPair] | None = None
        self._loaded: Tensor | None = None
        self.storage = weakref.ref(storage)
        self.nbytes = storage.nbytes()
        _readers.add(self)
        self._broadcast = None if is_weight else _BroadcastWatch.of(ddp.running_ddp())
        self._spare: Spare | None = None
        #: True once recomputation has found the tensor changed, and has switched to the backup copy in `_spare`.
        self._was_changed = False
        if careful and tensor.numel() and (extent := self._extent())[1] <= self.nbytes:
            kind = "weight" if self.is_weight else "activation" if tensor.requires_grad else "other"
            self._spare = Spare(storage, *extent, kind)

    @property
    def is_offloaded(self) -> bool:
        return self._packed is not None

    def still_is(self, tensor: Tensor, storage: UntypedStorage) -> bool:
        """Return whether `tensor`, the same view that this `Input` was made from, is unchanged since then."""
        is_same = self.storage() is storage and self._version == version_of(tensor)
        return is_same and (self._spare is None or self._matches_spare(storage))

    def has_unseen_write(self, tensor: Tensor, storage: UntypedStorage) -> bool:
        """Return whether `tensor` differs from `_spare` although its version counter shows no write."""
        return self.storage() is storage and self._version == version_of(tensor) and not self._matches_spare(storage)

    def loosen(self) -> None:
        """Stop keeping the tensor alive."""
        if self._held is not None:
            with unobserved():
                self._witness = _tensors.witness_of(self._witness)
            self._held = None

    def claim(self) -> bool:
        """Keep the tensor alive for a coming backward pass. Return False if it has already been changed or freed."""
        if self._packed is not None:
            return True
        storage = revive(self.storage)
        if storage is None or self._is_modified() or storage.nbytes() < self.nbytes:
            return False
        self._held = storage
        return True

    def offload(self, hooks: HookPair) -> None:
        """Hand the tensor to the pack hook in `hooks`, such as that of `save_on_cpu`, and stop holding it ourselves."""
        if self._held is None:
            return
        tensor = _tensors.with_counter_of(self._witness, _tensors.view_of(self._held, self._geometry))
        # A hook may return the tensor with other strides, which can change the last bits of an op's result. So give the
        # hook the flat range of memory that the tensor spans. `_load` restores the strides.
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            dtype, _, _, offset, *_ = self._geometry
            span: Any = (_tensors.span_of(self._geometry),)
            tensor = _tensors.view_of(tensor.untyped_storage(), (dtype, span, (1,), offset, False, False))
        self._packed = hooks[0](tensor), hooks
        self.loosen()

    def for_one_pass(self) -> "Input":
        """Return the `Input` for a temporary copy of the recorded ops, as a pass with retain_graph=True uses.

        That is `self`, unless another hook has offloaded the tensor. Then it is a copy, so that the tensor that it
        loads back is freed together with the copied ops.
        """
        return self if self._packed is None else copy.copy(self)

    def read(self, site: _errors.Site, op: object, turn: Turn | None, place: Hashable) -> Tensor:
        """Return the tensor with the contents that it had in forward, or raise RecomputeError if those are lost.

        `site`, `op`, `turn` and `place` identify the scope, the op and the argument that read it.
        """
        if self._packed is None:
            tensor, storage = self._witness, self._held
            assert storage is not None, "a saved tensor claims its inputs"
        else:
            tensor = self._load(self._packed)
            storage = tensor.untyped_storage()
            if storage is not self.storage():  # the hook made a copy, which the program cannot have changed
                return tensor
        if storage.nbytes() < self.nbytes:
            raise _errors.input_freed(site, str(op), _tensors.describe(self._geometry))
        # Rebuild the tensor from the storage if `loosen` emptied our alias or the program assigned to its `.data`.
        if tensor.untyped_storage() is not storage:
            tensor = _tensors.view_of(storage, self._geometry)
        is_changed = version_of(self._witness) != self._version
        if self._spare is not None:
            is_changed = is_changed or not self._matches_spare(storage)
        if is_changed or self._was_changed:
            may_go_on = turn is not None and turn[0].input_changed(*turn[1:], place)
            if not is_changed:
                return tensor
            if self._spare is not None and (old := self._spare.restored(storage.device)) is not None:
                self._was_changed = True
                return self._switch_to(old)
            if turn is None or not may_go_on:
                if turn is not None:
                    # Make the next runs check and back up all inputs again, since the inputs of other ops may have
                    # changed too.
                    turn[0].history.start_over()
                raise _errors.input_modified(site, str(op), _tensors.describe(self._geometry))
            turn[0].is_spoiled = True
        return tensor

    def differs_from_spare(self) -> bool:
        """Return whether the tensor's hash differs from that in `_spare`. False if it has no spare or is offloaded."""
        storage = None if self._spare is None or self._packed is not None else revive(self.storage)
        return storage is not None and not self._matches_spare(storage)

    def _matches_spare(self, storage: UntypedStorage) -> bool:
        spare = self._spare
        return spare is None or (storage.nbytes() >= self.nbytes and spare.matches(storage, self._extent()[0]))

    def _load(self, packed: tuple[Any, HookPair]) -> Tensor:
        if self._loaded is None:
            handle, (_, unpack) = packed
            tensor = unpack(handle).detach().contiguous()
            dtype, shape, strides, _, conjugate, negative = self._geometry
            geometry = (dtype, shape, strides, tensor.storage_offset(), conjugate, negative)
            self._loaded = _tensors.view_of(tensor.untyped_storage(), geometry)
        return self._loaded

    def _is_modified(self) -> bool:
        return version_of(self._witness) != self._version

    def preserve(self, storage: UntypedStorage) -> None:
        """Copy the part of `storage` that the tensor covers, and use the copy from now on. Call this before a write."""
        if self._is_modified() or storage.nbytes() < self.nbytes or storage is not self.storage():
            return
        with torch.inference_mode(False):
            self._switch_to(_tensors.copy_of(storage, *self._extent()))

    def _extent(self) -> tuple[int, int]:
        """Return the start and end, in bytes, of the part of the storage that a copy of the tensor must include.

        The start is rounded down so that the copy keeps the tensor's alignment, which can affect the choice of kernel.
        """
        itemsize, offset = self._geometry[0].itemsize, self._geometry[3]
        start = offset * itemsize
        return start - start % _ALIGNMENT, start + _tensors.span_of(self._geometry) * itemsize

    def _switch_to(self, private: UntypedStorage) -> Tensor:
        """Use `private`, a copy of the bytes in `_extent`, as the storage from now on. Return the tensor on it."""
        dtype, shape, strides, offset, conjugate, negative = self._geometry
        self._geometry = (dtype, shape, strides, offset % (_ALIGNMENT // dtype.itemsize), conjugate, negative)
        self._held, self._witness = private, _tensors.view_of(private, self._geometry)
        self._version = version_of(self._witness)
        self._packed = self._loaded = None
        self.storage, self.nbytes, self.is_weight = weakref.ref(private), private.nbytes(), False
        return self._witness


_ALIGNMENT = 64


class _Readers:
    """An index from each storage to the `Input` objects on it, across all scopes.

    Most inputs are freed before anyone looks them up. So `add` only appends to a queue, and `take` moves the queued
    inputs into the index.
    """

    def __init__(self) -> None:
        self._unsorted: deque[weakref.ref[Input]] = deque()
        self._by_storage: dict[int, list[weakref.ref[Input]]] = {}
        self._lock = threading.RLock()
        #: How many more inputs may be added before the entries of freed inputs are cleared out.
        self._room = _FEWEST_BETWEEN_PRUNINGS

    def add(self, held: Input) -> None:
        self._unsorted.append(weakref.ref(held))
        self._room -= 1
        if self._room < 0:
            with self._lock:
                self._unsorted.extend(reference for found in self._by_storage.values() for reference in found)
                self._by_storage = {}
                self._room = self._sort() + _FEWEST_BETWEEN_PRUNINGS

    def take(self, storage: UntypedStorage) -> list[Input]:
        """Remove and return the inputs on `storage`. The list may include some of a freed storage with the same id."""
        with self._lock:
            self._sort()
            found = self._by_storage.pop(id(storage), [])
        return [held for reference in found if (held := reference()) is not None]

    def _sort(self) -> int:
        count = 0
        while self._unsorted:
            reference = self._unsorted[0]
            if (held := reference()) is not None and (storage := held.storage()) is not None:
                self._by_storage.setdefault(id(storage), []).append(reference)
                count += 1
            self._unsorted.popleft()  # pop only after indexing, so that Ctrl-C cannot lose an input
        return count


_FEWEST_BETWEEN_PRUNINGS = 256
_readers = _Readers()


def before_write(storage: UntypedStorage) -> None:
    """Give every recorded op that reads `storage` a copy of its current contents, because it is about to change."""
    for held in _readers.take(storage):
        held.preserve(storage)


class _BroadcastWatch:
    """Keeps a forward pre-hook on a DistributedDataParallel wrapper while an `Input` from its forward is alive.

    DDP overwrites its module's buffers with those of rank 0 before each forward, outside any scope. Suppose that a
    second forward runs before the first one's backward. On old torch versions the buffers then look modified even if
    their values are the same (pytorch/pytorch#22095), and on new versions a real change does not show. So the hook
    first gives the recorded ops a copy of the buffers.
    """

    _all: ClassVar[weakref.WeakValueDictionary[int, "_BroadcastWatch"]] = weakref.WeakValueDictionary()

    def __init__(self, wrapper: nn.Module) -> None:
        self._wrapper = weakref.ref(wrapper)
        weakref.finalize(self, wrapper.register_forward_pre_hook(_before_broadcast).remove)

    @classmethod
    def of(cls, wrapper: nn.Module | None) -> "_BroadcastWatch | None":
        if wrapper is None:
            return None
        watch = cls._all.get(id(wrapper))
        if watch is None or watch._wrapper() is not wrapper:
            watch = cls._all[id(wrapper)] = cls(wrapper)
        return watch


@hidden_from_dynamo
def _before_broadcast(wrapper: nn.Module, args: object) -> None:
    for buffer in ddp.buffers_to_broadcast(wrapper):
        if (storage := _tensors.storage_of(buffer)) is not None:
            before_write(storage)
