"""Measuring a training step with torch's own tools. No code is shared with the planner, which this checks."""

from __future__ import annotations

import gc
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import checkpoint_scope

Step = Callable[[], object]


def peak_of(step: Step, device: str | torch.device = "cpu") -> int:
    """Run `step` and return its peak memory in bytes, not counting what was allocated before it."""
    was_on, kind = gc.isenabled(), torch.device(device).type
    gc.disable()
    try:
        return _peak_by_profiler(step) if kind == "cpu" else _peak_by_statistics(step, getattr(torch, kind))
    finally:
        if was_on:
            gc.enable()


def _peak_by_profiler(step: Step) -> int:
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        # Only the allocations are needed. Recording each op as well would take several times as long as the step.
        torch._C._autograd._enable_record_function(False)
        try:
            step()
        finally:
            torch._C._autograd._enable_record_function(True)
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]" and e.device_type().name == "CPU"]
    events.sort(key=lambda event: event.start_ns() if hasattr(event, "start_ns") else event.start_us())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


def _peak_by_statistics(step: Step, backend: Any) -> int:
    backend.reset_peak_memory_stats()
    before = backend.memory_allocated()
    step()
    return int(backend.max_memory_allocated() - before)


def matmul_flops_of(step: Step) -> int:
    counter: Any = FlopCounterMode(display=False)
    with counter:
        step()
    return sum(count for op, count in counter.get_flop_counts()["Global"].items() if "attention" not in str(op))


def seconds_of(work: Step) -> float:
    """Return the CPU time that `work` takes. Other processes disturb that less than they do wall-clock time."""
    start = time.process_time()
    work()
    return time.process_time() - start


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    loss: Callable[[], Tensor]
    #: Switches on the checkpointing that a user would choose without `fit`. It cannot be switched off again.
    use_checkpointing: Callable[[], object] | None = None

    def step(self) -> None:
        self.loss().backward()

    def run(self) -> tuple[int, list[Tensor]]:
        """Run a step and return its peak memory and gradients. Each call starts from the same seed and buffers."""
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        self.model.zero_grad(set_to_none=False)
        torch.manual_seed(0)
        peak = peak_of(self.step, next(self.model.parameters()).device.type)
        for buffer, before in buffers:
            if not torch.equal(buffer, before):
                buffer.copy_(before)
        return peak, [p.grad.clone() for p in self.model.parameters() if p.grad is not None]

    def floor(self, **options: Any) -> int:
        try:
            checkpoint_scope.fit(self.model, self.step, peak=1, **options)
        except checkpoint_scope.BudgetError as error:
            return error.floor
        raise AssertionError("no step runs in one byte")


@dataclass(frozen=True)
class Fitted:
    """The outcome of one call of `fit`: what it predicted, and what a training step with its plan then measured."""

    budget: int
    predicted: int
    measured: int
    is_exact: bool
    planning_seconds: float


def fitted(workload: Workload, budget: int, plain_gradients: list[Tensor]) -> Fitted:
    start = time.process_time()
    with checkpoint_scope.fit(workload.model, workload.step, peak=budget) as plan:
        seconds = time.process_time() - start
        peak, gradients = workload.run()
    is_exact = all(torch.equal(ours, plain) for ours, plain in zip(gradients, plain_gradients, strict=True))
    return Fitted(budget, plan.peak, peak, is_exact, seconds)
