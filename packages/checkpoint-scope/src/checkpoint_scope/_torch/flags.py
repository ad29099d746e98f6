"""Getters and setters for the global flags, such as TF32, that affect which kernel torch chooses."""

import functools
from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C
_HAS_CUDA: bool = _C._has_cuda

#: The getter and the setter of one global flag.
Setting = tuple[Callable[[], Any], Callable[[Any], Any]]


def _flag(name: str) -> Setting:
    write = getattr(_C, f"_set_{name}")
    # From torch 2.10, the getters of the cuBLAS flags return a pair, which the setter takes as two arguments.
    return getattr(_C, f"_get_{name}"), lambda value: write(*value) if type(value) is tuple else write(value)


def _precision(backend: str, op: str) -> Setting:
    read = functools.partial(_C._get_fp32_precision_getter, backend, op)

    def write(value: str) -> None:
        # First try "none", which inherits the precision from the parent setting. Set an explicit value only if that
        # differs.
        _C._set_fp32_precision_setter(backend, op, "none")
        if read() != value:
            _C._set_fp32_precision_setter(backend, op, "ieee" if value == "none" else value)

    return read, write


def _set_deterministic(on: bool) -> None:  # avoids torch's public setter, which imports inductor
    _C._set_deterministic_algorithms(on, warn_only=torch.is_deterministic_algorithms_warn_only_enabled())


def _flags(*names: str) -> list[Setting]:
    return [_flag(name) for name in names if hasattr(_C, f"_get_{name}")]


def _precisions(op: str, older_flag: str) -> list[Setting]:
    if hasattr(_C, "_get_fp32_precision_getter"):  # added in torch 2.9, where the older getters may raise
        return [_precision(backend, op) for backend in (["mkldnn", "cuda"] if _HAS_CUDA else ["mkldnn"])]
    return _flags(older_flag)


def matmul_settings() -> list[Setting]:
    """Return the getter and setter of each global flag that affects which kernel a matmul uses."""
    cublas = [f"cublas_allow_{dtype}_reduced_precision_reduction" for dtype in ("fp16", "bf16")]
    return [
        (_C._get_deterministic_algorithms, _set_deterministic),
        *_precisions("matmul", "float32_matmul_precision"),
        *_flags("mkldnn_enabled", "mkldnn_deterministic"),
        *(_flags(*cublas, "cublas_allow_fp16_accumulation") if _HAS_CUDA else []),
    ]


def other_settings() -> list[Setting]:
    """Return the getter and setter of each further flag that affects ops such as convolutions and recurrent layers."""
    cudnn = _flags("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic") if _HAS_CUDA else []
    return [*_precisions("conv", "cudnn_allow_tf32"), *_flags("nnpack_enabled"), *cudnn]


def attention_settings() -> list[Setting]:
    """Return the getter and setter of each flag that `sdpa_kernel` sets. They decide which ops attention runs."""
    kernels = ("flash", "mem_efficient", "math", "cudnn")
    return [(getattr(_C, f"_get_{name}_sdp_enabled"), getattr(_C, f"_set_sdp_use_{name}")) for name in kernels]
