"""Counting the floating-point operations of matmuls, convolutions, attention and fused recurrent layers.

All other ops count as 0 FLOPs.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._ops import ATTENTIONS, CONVOLUTIONS, MATMULS, Op

RECURRENT = frozenset({"mkldnn_rnn_layer", "_cudnn_rnn"})
EXPENSIVE = MATMULS | CONVOLUTIONS | ATTENTIONS | RECURRENT


def flops_of(op: Op, args: Sequence[Any], result: Any) -> int:
    """Return the FLOPs of one call of `op`. A multiply-add counts as two, as in torch's `FlopCounterMode`."""
    name = op.name
    if name not in EXPENSIVE:
        return 0
    tensors = [argument for argument in args if isinstance(argument, Tensor)]
    if any(tensor.is_nested for tensor in tensors):
        return 0
    if name in RECURRENT:  # the input at each time step is multiplied by each weight matrix once
        weights = args[1] if name == "_cudnn_rnn" else args[1:3]
        return 2 * math.prod(tensors[0].shape[:-1]) * sum(weight.numel() for weight in weights if weight.dim() == 2)
    if name in ATTENTIONS:
        query, key, value = tensors[:3]
        keys = key.shape[-2 if name.startswith("_scaled") else -3]
        return 2 * math.prod(query.shape[:-1]) * keys * (query.shape[-1] + value.shape[-1])
    if name in CONVOLUTIONS:
        transposed = op.argument(op.position("transposed"), args, {})
        positions: Tensor = tensors[0] if transposed else result
        return 2 * positions.numel() * math.prod(tensors[1].shape[1:])
    left, right = tensors[1:3] if "add" in name else tensors[:2]  # the first argument of addmm etc. is the bias
    columns = right.shape[0] if name.endswith("linear") else right.shape[-1] if right.dim() > 1 else 1
    return 2 * left.numel() * columns
