"""Measurements of checkpoint-scope alone: what first use imports, how often ops are recomputed, and scaling."""

from __future__ import annotations

import gc
import sys
import time
import warnings
from collections import Counter
from dataclasses import dataclass

import torch

from benchmarks.scope.workloads import Chain

SIZE = 1000


@dataclass(frozen=True)
class Probes:
    imports_dynamo: bool
    needed_replays: list[int]
    needless_replays: int
    growth_with_ops: float
    growth_with_scopes: float


def _step_seconds(scopes: int, ops: int) -> float:
    from checkpoint_scope import gradient_checkpoint_scope

    chain, x = Chain(ops), torch.rand(4)
    gc.collect()
    start = time.process_time()
    for _ in range(scopes):
        with gradient_checkpoint_scope():
            x = chain(x)
    x.sum().backward()
    return time.process_time() - start


def _growth(small: tuple[int, int], large: tuple[int, int]) -> float:
    rounds = [(_step_seconds(*small), _step_seconds(*large)) for _ in range(5)]
    return min(large for _, large in rounds) / min(small for small, _ in rounds)


def _ops_run_in_backward() -> Counter[str]:
    """Count, by name, the ops that a small backward pass runs.

    No derivative in this program uses `exp`, `sin`, `cos` or `erf`, so each call of those in backward is a
    recomputation.
    """
    from checkpoint_scope import gradient_checkpoint_scope

    data, weight = torch.rand(8), torch.rand(8, requires_grad=True)
    with gradient_checkpoint_scope():
        shared = data.exp()
        left, right, unsaved = shared.sin(), shared.cos(), shared.erf()
    loss = (left * weight * right * left + unsaved).sum()
    del shared, left, right, unsaved
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with torch.autograd.profiler.profile() as profile:
            loss.backward()
    return Counter(event.name.removeprefix("aten::") for event in profile.function_events)


def probe() -> Probes:
    """Take all the measurements. Call this in a new process, since it checks whether a scope imports dynamo."""
    torch.set_num_threads(1)
    _step_seconds(1, 2)
    imports_dynamo = "torch._dynamo" in sys.modules
    growth = _growth((1, SIZE), (1, 10 * SIZE)), _growth((SIZE // 2, 2), (5 * SIZE, 2))
    counts = _ops_run_in_backward()
    return Probes(imports_dynamo, [counts[op] for op in ("exp", "sin", "cos")], counts["erf"], *growth)
