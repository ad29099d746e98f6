"""The tensors that recipes start from, and making sure that they still hold what the scope read."""

import copy
import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from . import _compat, _errors, _tensors
from ._tensors import Geometry


class Input:
    """A tensor that a recipe reads and cannot recompute.

    It is held in one of three ways: by an alias (the usual one), by an enclosing saved-tensor hook (`offload`), or
    not at all, in the hope that someone else keeps it (`loosen`).
    """

    __slots__ = (
        "__weakref__",
        "_geometry",
        "_loaded",
        "_packed",
        "_readers",
        "_tensor",
        "_version",
        "_witness",
        "is_weight",
        "nbytes",
        "storage",
    )

    def __init__(self, tensor: Tensor, storage: UntypedStorage, geometry: Geometry) -> None:
        with _compat.unobserved():
            # An alias has no graph to keep alive, and survives `tensor.data = ...` and swap_tensors.
            self._witness = _compat.alias_of(tensor)
        self._tensor: Tensor | None = self._witness
        self._version = _compat.version_of(tensor)
        self._geometry = geometry
        self._packed: tuple[Any, _compat.HookPair] | None = None
        self._loaded: Tensor | None = None
        self.storage = weakref.ref(storage)
        self.nbytes = storage.nbytes()
        root = _compat.root_of(tensor)
        #: Whether it would stay in memory without us.
        self.is_weight = isinstance(root, nn.Parameter) or (root.requires_grad and root.is_leaf)
        self._readers: _Readers | None = _readers_of(storage)
        self._readers.add(self)

    def still_is(self, tensor: Tensor, storage: UntypedStorage) -> bool:
        """Whether this stands for the present value of `tensor`, given that it was made from the same view."""
        return self.storage() is storage and self._version == _compat.version_of(tensor)

    def loosen(self) -> None:
        """Stop keeping the tensor alive."""
        if self._tensor is not None:
            with _compat.unobserved():
                self._witness = _tensors.witness_of(self._tensor)
            self._tensor = None

    def claim(self) -> bool:
        """Hold the tensor for a backward pass to come. Returns False if it is already changed or gone."""
        if self._packed is not None:
            return True
        storage = _compat.revive(self.storage)
        if storage is None or self._is_modified() or storage.nbytes() < self.nbytes:
            return False
        if self._tensor is None:
            self._tensor = _tensors.with_counter_of(self._witness, _tensors.view_of(storage, self._geometry))
        return True

    def offload(self, hooks: _compat.HookPair) -> None:
        """Hand the tensor to someone else's pack hook, as autograd would a saved tensor."""
        tensor = self._tensor
        if tensor is None:
            return
        # Hooks need not keep strides, and strides can change a result's last bit.
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            dtype, _, _, offset, *_ = self._geometry
            span: Any = (_tensors.span_of(self._geometry),)
            tensor = _tensors.view_of(tensor.untyped_storage(), (dtype, span, (1,), offset, False, False))
        self._packed = hooks[0](tensor), hooks
        self.loosen()

    def for_one_pass(self) -> "Input":
        """An input that keeps what it loads from a hook no longer than the pass that asked for it."""
        return self if self._packed is None else copy.copy(self)

    def read(self, site: _errors.Site, op: object) -> Tensor:
        """The tensor as the scope saw it. Raises RecomputeError if that is lost."""
        tensor = self._tensor if self._packed is None else self._load(self._packed)
        assert tensor is not None, "a saved tensor claims its inputs"
        storage = tensor.untyped_storage()
        if storage is self.storage():  # and not a hook's own copy
            if _compat.version_of(self._witness) != self._version:
                raise _errors.input_modified(site, str(op), _tensors.describe(self._geometry))
            if storage.nbytes() < self.nbytes:
                raise _errors.input_freed(site, str(op), _tensors.describe(self._geometry))
        return tensor

    def _load(self, packed: tuple[Any, _compat.HookPair]) -> Tensor:
        if self._loaded is None:
            handle, (_, unpack) = packed
            tensor = unpack(handle).detach().contiguous()
            dtype, shape, strides, _, conjugate, negative = self._geometry
            geometry = (dtype, shape, strides, tensor.storage_offset(), conjugate, negative)
            self._loaded = _tensors.view_of(tensor.untyped_storage(), geometry)
        return self._loaded

    def _is_modified(self) -> bool:
        return _compat.version_of(self._witness) != self._version

    def preserve(self, storage: UntypedStorage) -> None:
        """Switch to a private copy of the part of `storage` that the tensor covers."""
        if self._is_modified() or storage.nbytes() < self.nbytes or storage is not self.storage():
            return
        dtype, shape, strides, offset, conjugate, negative = self._geometry
        padding = offset % (_ALIGNMENT // dtype.itemsize)  # some kernels are chosen by alignment
        start, stop = offset - padding, offset + _tensors.span_of(self._geometry)
        self._geometry = (dtype, shape, strides, padding, conjugate, negative)
        with torch.inference_mode(False):
            private = _tensors.copy_of(storage, start * dtype.itemsize, stop * dtype.itemsize)
            self._tensor = self._witness = _tensors.view_of(private, self._geometry)
        self._version = _compat.version_of(self._witness)
        self._packed = self._loaded = self._readers = None
        self.storage, self.nbytes, self.is_weight = weakref.ref(private), private.nbytes(), False


_ALIGNMENT = 64


class _Readers(weakref.WeakSet[Input]):
    """The inputs on one storage. They keep this set alive."""

    storage: weakref.ref[UntypedStorage]


_READERS: weakref.WeakValueDictionary[int, _Readers] = weakref.WeakValueDictionary()


def _readers_of(storage: UntypedStorage) -> _Readers:
    readers = _READERS.get(id(storage))
    if readers is None or readers.storage() is not storage:
        readers = _READERS[id(storage)] = _Readers()
        readers.storage = weakref.ref(storage)
    return readers


def before_write(storage: UntypedStorage) -> None:
    """Give each recipe that reads `storage`, in any scope, a copy of the old value."""
    readers = _READERS.pop(id(storage), None)
    if readers is not None and readers.storage() is storage:
        for reader in list(readers):
            reader.preserve(storage)
