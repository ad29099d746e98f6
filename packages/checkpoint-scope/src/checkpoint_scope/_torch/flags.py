"""The global flags by which torch chooses a kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

_C: Any = torch._C

#: A function that reads a setting, and one that writes it.
Setting = tuple[Callable[[], Any], Callable[[Any], Any]]


def _flag(name: str) -> Setting:
    write = getattr(_C, f"_set_{name}")
    # From 2.10 the cuBLAS flags are pairs.
    return getattr(_C, f"_get_{name}"), lambda value: write(*value) if type(value) is tuple else write(value)


def _precision(backend: str, op: str) -> Setting:
    read = functools.partial(_C._get_fp32_precision_getter, backend, op)

    def write(value: str) -> None:
        _C._set_fp32_precision_setter(backend, op, "none")  # inherit, if that gives the value
        if read() != value:
            _C._set_fp32_precision_setter(backend, op, "ieee" if value == "none" else value)

    return read, write


def _set_deterministic(on: bool) -> None:  # the public setter imports inductor
    _C._set_deterministic_algorithms(on, warn_only=torch.is_deterministic_algorithms_warn_only_enabled())


def library_settings() -> Sequence[Setting]:
    """Readers and writers of the flags by which matmul, convolution and their like choose a kernel."""
    flags = ["mkldnn_enabled", "nnpack_enabled", "cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic"]
    flags += [f"cublas_allow_{dtype}_reduced_precision_reduction" for dtype in ("fp16", "bf16")]
    flags += ["cublas_allow_fp16_accumulation", "mkldnn_deterministic"]
    settings: list[Setting] = [(torch.are_deterministic_algorithms_enabled, _set_deterministic)]
    if hasattr(_C, "_get_fp32_precision_getter"):  # from 2.9; the older getters may then raise
        settings += [_precision(backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv")]
    else:
        flags += ["float32_matmul_precision", "cudnn_allow_tf32"]
    return settings + [_flag(name) for name in flags if hasattr(_C, f"_get_{name}")]
