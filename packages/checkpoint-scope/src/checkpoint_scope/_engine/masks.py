"""With `keep="expensive"`, storing the mask of dropout on the CPU as one bit per element.

On the CPU torch draws random numbers one at a time, so repeating a dropout takes about as long as a matmul. The mask is
a tensor of zeros and ones from `bernoulli_`. We pack it into bits, a thirty-second of its size in float32, and backward
rebuilds the mask by unpacking them.
"""

import copy
import functools
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .. import _ops, _tensors
from .._graph.recipes import Scratch, Value
from .._torch.dispatch import no_torch_function, unobserved
from .region import Region

#: For a mask with fewer elements than this, drawing the random numbers again is as fast as packing them.
_FEWEST_ELEMENTS = 1 << 12
#: Take an int64 whose eight bytes are each 0 or 1. Multiplying it by this number packs them into the top byte's bits.
_GATHER = 0x0102040810204080


def from_bits(drawn: Value, mask: Tensor, storage: UntypedStorage, region: Region) -> Value:
    """Return a `Value` that rebuilds `mask` from packed bits, or `drawn` itself if the mask is not suited to packing.

    `drawn` is the recorded call of `bernoulli_` that has just filled `mask`.
    """
    count = mask.numel()
    is_plain = mask.is_cpu and not mask.is_neg() and _tensors.covers(mask, storage)
    if not is_plain or count < _FEWEST_ELEMENTS or count % 8:
        return drawn
    with unobserved(), no_torch_function():
        words = _flat(mask).to(torch.bool, copy=True).view(torch.int64)
        bits = words.mul_(_GATHER).bitwise_right_shift_(56).to(torch.uint8)
    held = region.input_for(bits, bits.untyped_storage())
    if held is None:
        return drawn
    sources: Any = [(0, Scratch.like(mask), None), (1, held, None)]
    return Value(_unpacking(drawn.op), [None, None], {}, sources, drawn.settings, drawn.site, drawn.turn, target=0)


@functools.cache
def _unpacking(bernoulli: _ops.Op) -> _ops.Op:
    op = copy.copy(bernoulli)
    op.call = _unpack
    return op


def _unpack(mask: Tensor, bits: Tensor) -> None:
    with unobserved():
        _flat(mask).copy_(_spread_bytes().index_select(0, bits.int()).view(torch.uint8))


@functools.cache
def _spread_bytes() -> Tensor:
    """Return a table that unpacks a byte: entry `b` is an int64 whose eight bytes are the eight bits of `b`."""
    numbers = [sum((byte >> bit & 1) << 8 * bit for bit in range(8)) for byte in range(256)]
    return torch.tensor(numbers, device="cpu")


def _flat(mask: Tensor) -> Tensor:
    return mask.as_strided((mask.numel(),), (1,))
