"""Helpers that treat a tensor as a storage plus a layout (`Geometry`), to rebuild it and to detect writes to it."""

import functools
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from ._torch.dispatch import any_mode_is_on, no_torch_function, unobserved
from ._torch.tensors import alias_of, dense_parts, keeping_version, negated_view, version_of

#: How a tensor views its storage: dtype, shape, strides, storage offset, conjugate bit and negative bit. It is a plain
#: tuple because one is made for each op, and a NamedTuple would be slower.
Geometry = tuple[torch.dtype, torch.Size, tuple[int, ...], Any, bool, bool]

#: Only tensors of exactly these types are recomputed or used to recompute, since a subclass can give its data any
#: meaning.
PLAIN_TYPES = (Tensor, Parameter)


def geometry_of(tensor: Tensor) -> Geometry:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.is_conj(), tensor.is_neg()


def describe(geometry: Geometry) -> str:
    return f"{str(geometry[0]).removeprefix('torch.')}{list(geometry[1])}"


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    """Return the storage of `tensor`, or None for a subclass, a sparse tensor or a tensor wrapped by torch.func."""
    if type(tensor) is not Tensor and type(tensor) is not Parameter:
        return None
    try:
        return tensor.untyped_storage()
    except RuntimeError:  # also catches NotImplementedError, its subclass
        return None


def storages_of(tensor: Tensor) -> list[UntypedStorage]:
    """Return the storages that hold the data of `tensor`. This also works for wrapper subclasses and sparse tensors."""
    if (storage := storage_of(tensor)) is not None:
        return [storage]
    with no_torch_function():
        return [part.untyped_storage() for part in dense_parts(tensor)]


def is_ordinary(tensor: Tensor) -> bool:
    """Return whether `tensor` can be rebuilt from its storage and `Geometry`. `storage_of(tensor)` must not be None."""
    if tensor.is_quantized or tensor.is_nested:
        return False
    return tensor.is_cpu or tensor.device.type not in ("meta", "xla", "lazy")


def is_capturing() -> bool:
    """Return whether a CUDA graph is being captured. The host must not wait for or query the device during capture."""
    cuda: Any = torch.cuda
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())


def span_of(geometry: Geometry) -> int:
    """Return how many storage elements a tensor with this layout spans, from its first to its last, with any gaps."""
    _, shape, strides, *_ = geometry
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def covers(tensor: Tensor, storage: UntypedStorage) -> bool:
    """Return whether writing every element of `tensor` writes every byte of `storage`."""
    if tensor.nbytes != storage.nbytes():
        return False
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def view_of(storage: UntypedStorage, geometry: Geometry) -> Tensor:
    """Return a tensor on `storage` with the layout `geometry` and a new version counter."""
    dtype, shape, strides, offset, conjugate, negative = geometry
    with unobserved():
        tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)
    return _flipped(tensor, conjugate, negative)


def view_like(tensor: Tensor, geometry: Geometry | None) -> Tensor:
    """Return a tensor with the layout `geometry` on the storage of `tensor`, or `tensor` if `geometry` is None."""
    if geometry is None:
        return tensor
    dtype, shape, strides, offset, conjugate, negative = geometry
    if tensor.dtype is not dtype or tensor.is_conj() is not conjugate or tensor.is_neg() is not negative:
        return view_of(tensor.untyped_storage(), geometry)
    if tensor.storage_offset() == offset:
        if tensor.stride() == strides and tensor.shape == shape:
            return tensor
        if not any_mode_is_on():
            return tensor.as_strided(shape, strides)  # the common case, twice as fast as the call below
    with unobserved():
        return tensor.as_strided(shape, strides, offset)


def copy_of(storage: UntypedStorage, start: int = 0, stop: int | None = None) -> UntypedStorage:
    length = (storage.nbytes() if stop is None else stop) - start
    part = view_of(storage, (torch.uint8, torch.Size([length]), (1,), start, False, False))
    with unobserved():
        return part.clone().untyped_storage()


def witness_of(tensor: Tensor) -> Tensor:
    """Return an empty tensor that shares the version counter of `tensor`, to detect writes without holding memory."""
    if tensor.is_cpu:
        witness = alias_of(tensor)
        witness.data = _EMPTY_ON_CPU
    else:
        witness = alias_of(_flipped(tensor, tensor.is_conj(), tensor.is_neg()))
        witness.data = _empty_on(tensor.device)
    return witness


def _flipped(tensor: Tensor, conjugate: bool, negative: bool) -> Tensor:
    """Return a view of `tensor` with its conjugate bit and its negative bit flipped, as the arguments ask.

    Callers use this to clear the bits before assigning to `.data`. On an out-of-tree device, that assignment requires
    both tensors to have the same bits.
    """
    if not (conjugate or negative):
        return tensor
    with unobserved():
        tensor = tensor.conj() if conjugate else tensor
        return negated_view(tensor) if negative else tensor


@functools.cache
def _empty_on(device: torch.device) -> Tensor:
    with torch.inference_mode(False), unobserved():
        return torch.empty(0, device=device)


_EMPTY_ON_CPU = _empty_on(torch.device("cpu"))


def with_counter_of(witness: Tensor, tensor: Tensor) -> Tensor:
    """Return an alias of `tensor` that shares the version counter of `witness`."""
    bits = tensor.is_conj(), tensor.is_neg()
    with unobserved():
        alias = alias_of(witness)
        alias.data = _flipped(tensor, *bits)
    return _flipped(alias, *bits)


def share_counter(witness: Tensor, tensor: Tensor) -> bool:
    """Return whether `witness` and `tensor` share a version counter.

    torch has no query for that, so we briefly advance one counter and see whether the other follows.
    """
    before = version_of(tensor)
    with keeping_version(witness):
        torch.autograd.graph.increment_version(witness)
        return version_of(tensor) != before
