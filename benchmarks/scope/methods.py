"""The checkpointing methods to compare. Each imports its library only when used, so no process loads two."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn

from benchmarks.scope.workloads import NETWORKS, SMALL_OPS, WORKLOADS, Classes, Workload


@dataclass(frozen=True)
class Method:
    label: str
    install: Callable[[Workload], object]
    models: tuple[str, ...]
    distribution: str = "torch"


def _wrap(model: nn.Module, classes: Classes, call: Callable[..., Any]) -> None:
    """Make each submodule of a type in `classes` run `call(forward, *args, **kwargs)` in place of its `forward`."""
    for module in model.modules():
        if isinstance(module, classes):
            module.forward = functools.partial(call, module.forward)


def _scope(workload: Workload, *, cheap: bool = False, keep: Any = None) -> None:
    import checkpoint_scope

    checkpoint_scope.apply(workload.model, workload.cheap if cheap else workload.blocks, keep=keep)


def _torch_checkpoint(workload: Workload, **options: Any) -> None:
    call = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False, **options)
    _wrap(workload.model, workload.blocks, call)


def _torch_selective(workload: Workload) -> None:
    names = (
        "mm",
        "addmm",
        "bmm",
        "convolution",
        "_scaled_dot_product_flash_attention_for_cpu",
        "_scaled_dot_product_flash_attention",
        "_scaled_dot_product_efficient_attention",
        "_scaled_dot_product_cudnn_attention",
    )
    saved = [getattr(torch.ops.aten, name).default for name in names]
    contexts = functools.partial(torch.utils.checkpoint.create_selective_checkpoint_contexts, saved)
    _torch_checkpoint(workload, context_fn=contexts)


class _RngHook:
    """Saves and restores the random generator. torch_remat needs such a hook from the user to repeat random ops."""

    def __init__(self, device: torch.device) -> None:
        self.generator = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )

    def snapshot(self) -> torch.Tensor:
        return self.generator.get_state()

    def restore(self, state: torch.Tensor) -> None:
        self.generator.set_state(state)


def _remat(workload: Workload, *, rng_hook: bool = False) -> None:
    remat = importlib.import_module("torch_remat")
    hooks = (_RngHook(next(workload.model.parameters()).device),) if rng_hook else ()

    def saved(forward: Callable[..., Any], *args: Any) -> Any:
        result = remat.region(forward, str(id(forward)), recompute=False)(*args)
        remat.recompute_needs_tensor(result)
        return result

    def recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return remat.checkpoint(recompute_state_hooks=hooks)(forward)(*args, **kwargs)

    for block in workload.model.modules():
        if isinstance(block, workload.blocks):
            _wrap(block, workload.linear, saved)
    _wrap(workload.model, workload.blocks, recomputed)


def _returnn(workload: Workload) -> None:
    scope = importlib.import_module("returnn.torch.util.gradient_checkpoint").gradient_checkpoint_scope

    def scoped(forward: Callable[..., Any], *args: Any) -> Any:
        with scope():
            return forward(*args)

    _wrap(workload.model, workload.cheap, scoped)


ALL = tuple(WORKLOADS)
BASELINE = "none"
METHODS = {
    BASELINE: Method("no checkpointing", lambda workload: None, ALL),
    "scope-expensive": Method(
        'scope per block, keep="expensive"', functools.partial(_scope, keep="expensive"), NETWORKS, "checkpoint-scope"
    ),
    "scope-block": Method("scope per block", _scope, (*NETWORKS, *SMALL_OPS), "checkpoint-scope"),
    "scope-cheap": Method(
        "scope on cheap ops", functools.partial(_scope, cheap=True), (*NETWORKS, "weight-noise"), "checkpoint-scope"
    ),
    "torch-block": Method("torch checkpoint per block", _torch_checkpoint, ALL),
    "torch-selective": Method("torch selective", _torch_selective, NETWORKS),
    "remat": Method("torch_remat", _remat, (*NETWORKS, "weight-noise"), "torch-remat"),
    "remat-rng": Method(
        "torch_remat with an RNG hook",
        functools.partial(_remat, rng_hook=True),
        ("gpt2", "weight-noise"),
        "torch-remat",
    ),
    "returnn": Method("RETURNN on cheap ops", _returnn, (*NETWORKS, "weight-noise", "tiny-ops"), "returnn"),
}
