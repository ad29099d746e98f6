"""The measurements that concern the scope alone: first use, replay counts and growth with size."""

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
    """No derivative here uses these ops, so each one that backward runs is a replay."""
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
    """To be called in a new process."""
    torch.set_num_threads(1)
    _step_seconds(1, 2)
    imports_dynamo = "torch._dynamo" in sys.modules
    growth = _growth((1, SIZE), (1, 10 * SIZE)), _growth((SIZE // 2, 2), (5 * SIZE, 2))
    counts = _ops_run_in_backward()
    return Probes(imports_dynamo, [counts[op] for op in ("exp", "sin", "cos")], counts["erf"], *growth)
