"""Faster ways to call common ATen ops.

Calling an overload such as `torch.ops.aten.mm.default` converts each argument by looking at the op's schema. torch's
ordinary functions, such as `torch.mm`, have that conversion compiled in, and take about half as long on small tensors.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .dispatch import any_mode_is_on, kernel_of

_C: Any = torch._C
_UNSAFE_VIEW = kernel_of(torch.ops.aten._unsafe_view.default)


def _functions_of(namespace: object, overloads: str) -> dict[str, Callable[..., Any]]:
    return {f"aten.{overload}": getattr(namespace, overload.partition(".")[0]) for overload in overloads.split()}


def _view(tensor: Tensor, size: Sequence[int]) -> Tensor:
    # Passing `size` by keyword is faster: torch then need not try the overload `view(dtype)` first.
    return Tensor.view(tensor, size=size)


def _unsafe_view(tensor: Tensor, size: Sequence[int]) -> Any:
    # This op has no function of its own. It differs from `view` only for autograd, which has already handled the call
    # when a dispatch mode gets it. But another mode or a tensor subclass must still see the op under its own name.
    if type(tensor) is not Tensor or any_mode_is_on():
        return _UNSAFE_VIEW(tensor, size)
    return Tensor.view(tensor, size=size)


#: Maps an overload's name to a function that takes exactly the same arguments, and runs that overload.
BINDINGS: dict[str, Callable[..., Any]] = {
    **_functions_of(
        _C._VariableFunctions,
        "t.default transpose.int permute.default unsqueeze.default select.int mm.default addmm.default bmm.default "
        "baddbmm.default add.Tensor sub.Tensor mul.Tensor div.Tensor neg.default pow.Tensor_Scalar rsqrt.default "
        "sqrt.default exp.default sin.default cos.default tanh.default sigmoid.default relu.default relu_.default "
        "mean.dim cat.default stack.default clone.default native_layer_norm.default native_batch_norm.default "
        "convolution.default _softmax.default _scaled_dot_product_flash_attention_for_cpu.default",
    ),
    **_functions_of(_C._nn, "gelu.default silu.default"),
    **_functions_of(_C.TensorBase, "add_.Tensor mul_.Tensor expand.default"),
    "aten.view.default": _view,
    "aten._unsafe_view.default": _unsafe_view,
}
