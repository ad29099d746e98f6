"""Access to the private attributes and methods of tensors and storages."""

import functools
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, UntypedStorage

_C: Any = torch._C
_Held = TypeVar("_Held", Tensor, UntypedStorage)

version_of: Callable[[Tensor], int] = attrgetter("_version")
identity_of: Callable[[Tensor], int] = attrgetter("_cdata")
#: Returns a detached alias of a tensor, which shares its version counter. No dispatch mode sees the call. From within a
#: mode, call it in a `with unobserved():` block.
alias_of: Callable[[Tensor], Tensor] = functools.partial(Tensor._make_subclass, Tensor)
#: Returns the indices of a sparse COO tensor. Unlike `indices()`, it also accepts one that is not coalesced.
sparse_indices: Callable[[Tensor], Tensor] = Tensor._indices
keeping_version: Any = torch.autograd.grad_mode._unsafe_preserve_version_counter
negated_view: Callable[[Tensor], Tensor] = torch._neg_view


def root_of(tensor: Tensor) -> Tensor:
    """Return the base of `tensor` if it is a view, and otherwise `tensor` itself."""
    base = tensor._base
    return tensor if base is None else base


def is_leaf(tensor: Tensor) -> bool:
    """Return `tensor.is_leaf`, or False if reading that raises.

    It raises for a view that autograd rejects, such as one of a weight that was made under no_grad before an update.
    """
    try:
        return tensor.is_leaf
    except RuntimeError:
        return False


def is_lazy_zero(tensor: Tensor) -> bool:
    return bool(tensor._is_zerotensor())


def revive(reference: Callable[[], _Held | None]) -> _Held | None:
    """Return the tensor or storage behind a weak reference, or None. Calling the reference directly is not safe."""
    found: Any = reference()
    # If other code holds a `StorageWeakRef`, a storage's Python object can outlive its memory. Our weak reference still
    # returns that object, and using it crashes (upstream:weak-reference-outlives-storage).
    if found is None or (type(found) is UntypedStorage and not _C._storage_Use_Count(found._cdata)):
        return None
    # Up to torch 2.9, C++ may own the Python object. It must hand the ownership back before Python uses the object.
    found._fix_weakref()
    return cast(_Held, found)


def tensors_on(storage: UntypedStorage) -> int:
    """Return the number of tensors that use `storage`, including those that exist only in C++."""
    return cast(int, _C._storage_Use_Count(storage._cdata)) - 1  # do not count the storage's own Python object


def dense_parts(tensor: Any) -> Iterator[Tensor]:
    """Yield the strided tensors that hold the data of a wrapper subclass or sparse tensor, or else `tensor` itself."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(part := getattr(tensor, name), Tensor):
                yield from dense_parts(part)
    elif tensor.layout == torch.sparse_coo:
        yield tensor._values()
    elif tensor.is_sparse_csr:
        yield tensor.values()
    elif _C._has_storage(tensor):
        yield tensor


def stream_of(tensor: Tensor) -> int:
    """Return the raw handle of the current CUDA stream on the device of `tensor`."""
    return cast(int, _C._cuda_getCurrentRawStream(tensor.get_device()))
