"""The tensors that recipes start from, and making sure that they still hold what the scope read.

A *recipe* is the recorded ops that recompute a dropped tensor, and a *replay* runs them. A *careful* run, one of a
scope's first, keeps a `Spare` of each input: a hash and, if there is room, a copy.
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
    """A tensor that a recipe reads and cannot recompute.

    An input is in one of three states:

    - held: we keep its storage. Every input starts so, and `claim` returns it to this state.
    - loose: we keep only a weak reference, and the tensor lives for as long as the program keeps it (`loosen`).
    - offloaded: someone else's saved-tensor hook keeps it for us (`offload`).

    Invariant: an input that the recipe of a saved tensor needs is never loose.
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
        """`root` is the tensor that `tensor` is a view of, or itself."""
        #: Whether it is a parameter or another leaf of the graph, and so would stay in memory without us.
        self.is_weight = is_weight = type(root) is nn.Parameter or (
            root.is_leaf and (root.requires_grad or isinstance(root, nn.Parameter))
        )
        # An alias has no graph to keep alive, and survives `tensor.data = ...` and swap_tensors. A view such as
        # `weight.t()` is as good as an alias already. If the program assigns to that view's `.data`, `read` rebuilds
        # the view from the storage.
        if is_weight and root is not tensor:
            self._witness = tensor
        else:
            with unobserved():
                self._witness = alias_of(tensor)
        #: A strong reference to the storage while the input is held, and otherwise None.
        self._held: UntypedStorage | None = storage
        self._version = version_of(tensor)
        self._geometry = geometry
        #: Once it is offloaded: what the pack hook returned, and the hooks. `_loaded` is what unpacking that gave.
        self._packed: tuple[Any, HookPair] | None = None
        self._loaded: Tensor | None = None
        self.storage = weakref.ref(storage)
        self.nbytes = storage.nbytes()
        _readers.add(self)
        self._broadcast = None if is_weight else _BroadcastWatch.of(ddp.running_ddp())
        self._spare: Spare | None = None
        #: Whether a replay found it changed, and switched to the spare copy.
        self._was_changed = False
        if careful and tensor.numel() and (extent := self._extent())[1] <= self.nbytes:
            kind = "weight" if self.is_weight else "activation" if tensor.requires_grad else "other"
            self._spare = Spare(storage, *extent, kind)

    @property
    def is_offloaded(self) -> bool:
        return self._packed is not None

    def still_is(self, tensor: Tensor, storage: UntypedStorage) -> bool:
        """Whether this stands for the present value of `tensor`, given that it was made from the same view."""
        is_same = self.storage() is storage and self._version == version_of(tensor)
        return is_same and (self._spare is None or self._matches_spare(storage))

    def loosen(self) -> None:
        """Stop keeping the tensor alive."""
        if self._held is not None:
            with unobserved():
                self._witness = _tensors.witness_of(self._witness)
            self._held = None

    def claim(self) -> bool:
        """Hold the tensor for a backward pass to come. Returns False if it is already changed or gone."""
        if self._packed is not None:
            return True
        storage = revive(self.storage)
        if storage is None or self._is_modified() or storage.nbytes() < self.nbytes:
            return False
        self._held = storage
        return True

    def offload(self, hooks: HookPair) -> None:
        """Hand the tensor to someone else's pack hook, as autograd would a saved tensor."""
        if self._held is None:
            return
        tensor = _tensors.with_counter_of(self._witness, _tensors.view_of(self._held, self._geometry))
        # Hooks need not keep strides, and strides can change a result's last bit.
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            dtype, _, _, offset, *_ = self._geometry
            span: Any = (_tensors.span_of(self._geometry),)
            tensor = _tensors.view_of(tensor.untyped_storage(), (dtype, span, (1,), offset, False, False))
        self._packed = hooks[0](tensor), hooks
        self.loosen()

    def for_one_pass(self) -> "Input":
        """Return the input for a copied recipe. An offloaded one is copied, so that what it loads is freed with it."""
        return self if self._packed is None else copy.copy(self)

    def read(self, site: _errors.Site, op: object, turn: Turn | None, place: Hashable) -> Tensor:
        """The tensor as the scope saw it, for this argument of this op. Raises RecomputeError if that is lost."""
        if self._packed is None:
            tensor, storage = self._witness, self._held
            assert storage is not None, "a saved tensor claims its inputs"
        else:
            tensor = self._load(self._packed)
            storage = tensor.untyped_storage()
            if storage is not self.storage():  # a hook's own copy
                return tensor
        if storage.nbytes() < self.nbytes:
            raise _errors.input_freed(site, str(op), _tensors.describe(self._geometry))
        # `loosen` emptied the alias, or the program has assigned to its `.data`.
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
                    turn[0].history.start_over()  # other ops may read changed inputs too
                raise _errors.input_modified(site, str(op), _tensors.describe(self._geometry))
            turn[0].is_spoiled = True
        return tensor

    def differs_from_spare(self) -> bool:
        """Whether the tensor no longer matches its `Spare` (a hash or copy). False if it has none or is offloaded."""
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
        """Switch to a private copy of the part of `storage` that the tensor covers, before `storage` is written."""
        if self._is_modified() or storage.nbytes() < self.nbytes or storage is not self.storage():
            return
        with torch.inference_mode(False):
            self._switch_to(_tensors.copy_of(storage, *self._extent()))

    def _extent(self) -> tuple[int, int]:
        """The start and end of the bytes that a copy needs. The start keeps the alignment, which can pick a kernel."""
        itemsize, offset = self._geometry[0].itemsize, self._geometry[3]
        start = offset * itemsize
        return start - start % _ALIGNMENT, start + _tensors.span_of(self._geometry) * itemsize

    def _switch_to(self, private: UntypedStorage) -> Tensor:
        """Read from `private`, a copy of the bytes in `_extent`, from now on. Returns the tensor on that copy."""
        dtype, shape, strides, offset, conjugate, negative = self._geometry
        self._geometry = (dtype, shape, strides, offset % (_ALIGNMENT // dtype.itemsize), conjugate, negative)
        self._held, self._witness = private, _tensors.view_of(private, self._geometry)
        self._version = version_of(self._witness)
        self._packed = self._loaded = None
        self.storage, self.nbytes, self.is_weight = weakref.ref(private), private.nbytes(), False
        return self._witness


_ALIGNMENT = 64


class _Readers:
    """The inputs of all scopes, by their storage.

    Most inputs are freed before anyone asks for them. So a new one only joins a queue, which `take` sorts.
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
        """Remove and return the inputs on `storage`. Some on an earlier storage with the same id may be among them."""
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
            self._unsorted.popleft()  # last, so that an interrupt loses no input
        return count


_FEWEST_BETWEEN_PRUNINGS = 256
_readers = _Readers()


def before_write(storage: UntypedStorage) -> None:
    """Give each recipe that reads `storage`, in any scope, a copy of the old value."""
    for held in _readers.take(storage):
        held.preserve(storage)


class _BroadcastWatch:
    """A forward pre-hook on a DistributedDataParallel wrapper, for as long as an input read in its forward lives.

    The wrapper overwrites its module's buffers before each forward, outside any scope. If that happens a second time
    before backward, old torch versions make it look like a change (pytorch/pytorch#22095), and new ones hide a real
    change. So the hook gives recipes a copy of the buffers first.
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
