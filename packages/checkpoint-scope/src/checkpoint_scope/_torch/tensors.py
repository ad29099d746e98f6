"""The private parts of tensors and storages."""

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
#: Makes a detached alias that shares the version counter and that no mode sees. Within a mode, call it in a `with
#: unobserved():` block.
alias_of: Callable[[Tensor], Tensor] = functools.partial(Tensor._make_subclass, Tensor)
keeping_version: Any = torch.autograd.grad_mode._unsafe_preserve_version_counter
negated_view: Callable[[Tensor], Tensor] = torch._neg_view


def root_of(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is a view of, or itself."""
    base = tensor._base
    return tensor if base is None else base


def is_lazy_zero(tensor: Tensor) -> bool:
    return bool(tensor._is_zerotensor())


def revive(reference: Callable[[], _Held | None]) -> _Held | None:
    """Follow a weak reference to a tensor or a storage. Always use this instead of calling the reference."""
    found: Any = reference()
    # A StorageWeakRef elsewhere can keep the Python object of a storage whose memory is gone. No callback has fired
    # for such an object, and using it crashes (upstream:weak-reference-outlives-storage).
    if found is None or (type(found) is UntypedStorage and not _C._storage_Use_Count(found._cdata)):
        return None
    found._fix_weakref()  # up to 2.9, C++ may own the Python object, and has to hand it back before Python uses it
    return cast(_Held, found)


def tensors_on(storage: UntypedStorage) -> int:
    """How many tensors, in Python and in C++, are on the storage."""
    return cast(int, _C._storage_Use_Count(storage._cdata)) - 1  # its Python object counts as a user


def dense_parts(tensor: Any) -> Iterator[Tensor]:
    """The strided tensors that hold the data of a wrapper subclass or a sparse tensor, or else the tensor itself."""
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
    """The current stream on the device of a CUDA tensor."""
    return cast(int, _C._cuda_getCurrentRawStream(tensor.get_device()))
