"""Tensors seen as a storage and a geometry: describing them, rebuilding them, and watching them for writes."""

import functools
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from ._torch.dispatch import any_mode_is_on, no_torch_function, unobserved
from ._torch.tensors import alias_of, dense_parts, keeping_version, negated_view, version_of

#: dtype, shape, strides, storage offset, conjugate bit and negative bit. Not a NamedTuple: one is made for each op.
Geometry = tuple[torch.dtype, torch.Size, tuple[int, ...], Any, bool, bool]

#: Subclasses can give their data any meaning, so only these are dropped or read by a recipe.
PLAIN_TYPES = (Tensor, Parameter)


def geometry_of(tensor: Tensor) -> Geometry:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.is_conj(), tensor.is_neg()


def describe(geometry: Geometry) -> str:
    return f"{str(geometry[0]).removeprefix('torch.')}{list(geometry[1])}"


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    """The storage of a plain tensor; None for a subclass, a sparse tensor or one that torch.func has wrapped."""
    if type(tensor) is not Tensor and type(tensor) is not Parameter:
        return None
    try:
        return tensor.untyped_storage()
    except RuntimeError:  # includes NotImplementedError
        return None


def storages_of(tensor: Tensor) -> list[UntypedStorage]:
    """The storages that hold the data of any tensor, also of a wrapper subclass or a sparse one."""
    if (storage := storage_of(tensor)) is not None:
        return [storage]
    with no_torch_function():
        return [part.untyped_storage() for part in dense_parts(tensor)]


def is_ordinary(tensor: Tensor) -> bool:
    """Whether the tensor can be rebuilt from its storage and geometry. `storage_of` must have found a storage."""
    if tensor.is_quantized or tensor.is_nested:
        return False
    return tensor.is_cpu or tensor.device.type not in ("meta", "xla", "lazy")


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. Nothing may wait for the device then, or ask how far it has come."""
    cuda: Any = torch.cuda
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())


def span_of(geometry: Geometry) -> int:
    """How many elements of the storage lie between the first and the last of the tensor, both included."""
    _, shape, strides, *_ = geometry
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def covers(tensor: Tensor, storage: UntypedStorage) -> bool:
    """Whether writing every element of the tensor writes every byte of the storage."""
    if tensor.nbytes != storage.nbytes():
        return False
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def view_of(storage: UntypedStorage, geometry: Geometry) -> Tensor:
    """A tensor on `storage`, with a version counter of its own."""
    dtype, shape, strides, offset, conjugate, negative = geometry
    with unobserved():
        tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)
    return _flipped(tensor, conjugate, negative)


def view_like(tensor: Tensor, geometry: Geometry | None) -> Tensor:
    """A tensor with this geometry on the storage of `tensor`. A geometry of None means that of `tensor` itself."""
    if geometry is None:
        return tensor
    dtype, shape, strides, offset, conjugate, negative = geometry
    if tensor.dtype is not dtype or tensor.is_conj() is not conjugate or tensor.is_neg() is not negative:
        return view_of(tensor.untyped_storage(), geometry)
    if tensor.storage_offset() == offset:
        if tensor.stride() == strides and tensor.shape == shape:
            return tensor
        if not any_mode_is_on():
            return tensor.as_strided(shape, strides)  # the common case, and twice as fast as the one below
    with unobserved():
        return tensor.as_strided(shape, strides, offset)


def copy_of(storage: UntypedStorage, start: int = 0, stop: int | None = None) -> UntypedStorage:
    length = (storage.nbytes() if stop is None else stop) - start
    part = view_of(storage, (torch.uint8, torch.Size([length]), (1,), start, False, False))
    with unobserved():
        return part.clone().untyped_storage()


def witness_of(tensor: Tensor) -> Tensor:
    """An empty tensor that shares the version counter of `tensor`: it sees writes and holds no memory."""
    if tensor.is_cpu:
        witness = alias_of(tensor)
        witness.data = _EMPTY_ON_CPU
    else:
        witness = alias_of(_flipped(tensor, tensor.is_conj(), tensor.is_neg()))
        witness.data = _empty_on(tensor.device)
    return witness


def _flipped(tensor: Tensor, conjugate: bool, negative: bool) -> Tensor:
    """A view with these bits flipped. On an out-of-tree device, `.data` takes only a tensor with the same bits."""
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
    """An alias of `tensor` whose writes `witness` sees."""
    bits = tensor.is_conj(), tensor.is_neg()
    with unobserved():
        alias = alias_of(witness)
        alias.data = _flipped(tensor, *bits)
    return _flipped(alias, *bits)


def share_counter(witness: Tensor, tensor: Tensor) -> bool:
    """Whether the two have one version counter. torch has no way to ask, so advance one and look at the other."""
    before = version_of(tensor)
    with keeping_version(witness):
        torch.autograd.graph.increment_version(witness)
        return version_of(tensor) != before
