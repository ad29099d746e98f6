"""The code of a benchmark's worker process. It builds one model with one method, and measures steps on request."""

from __future__ import annotations

import ctypes
import gc
import hashlib
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from benchmarks.scope.methods import METHODS
from benchmarks.scope.workloads import WORKLOADS, Case

BACKWARD = "benchmark backward"


@dataclass(frozen=True)
class Footprint:
    held: int
    peak: int
    digests: dict[str, str]
    """Hashes of the gradients, the module buffers and the RNG state after one step from a fixed seed."""


def _digest(tensors: Iterable[Tensor | None]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        if tensor is not None:
            dense = tensor.detach().cpu().contiguous()
            digest.update(ctypes.string_at(dense.data_ptr(), dense.numel() * dense.element_size()))
    return digest.hexdigest()


def _start(event: Any) -> int:
    return int(event.start_ns() if hasattr(event, "start_ns") else event.start_us())  # torch 2.3 has only `start_us`


class Trainer:
    def __init__(self, case: Case, method: str) -> None:
        torch.manual_seed(0)
        self.case = case
        self.cuda = case.device == "cuda"
        self.workload = WORKLOADS[case.model](case)
        self.model = self.workload.model.to(case.device).train()
        for parameter in self.model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        METHODS[method].install(self.workload)

    def forward(self) -> Tensor:
        with torch.autocast(self.case.device, dtype=torch.bfloat16, enabled=self.case.precision == "bf16"):
            return self.workload.loss()

    def footprint(self) -> Footprint:
        """Run two training steps, and return the hashes from the first and the memory figures from the second.

        Memory is measured in the second step so that one-off allocations do not count. A scope makes extra checks in
        its first two steps, so these two also keep those checks out of the timed steps that follow.
        """
        torch.manual_seed(1)
        loss = self.forward()
        loss.backward()
        digests = {
            "gradients": _digest([loss, *(parameter.grad for parameter in self.model.parameters())]),
            "buffers": _digest(self.model.buffers()),
            "RNG state": _digest([torch.cuda.get_rng_state() if self.cuda else torch.get_rng_state()]),
        }
        del loss
        gc.collect()
        # Turn the cycle collector off, so that memory which only a collection would free counts as still in use.
        gc.disable()
        try:
            return Footprint(*(self._cuda_memory() if self.cuda else self._cpu_memory()), digests)
        finally:
            gc.enable()

    def _cpu_memory(self) -> tuple[int, int]:
        """Return the bytes held at the start of backward and the peak of one step, from the allocator's events."""
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            loss = self.forward()
            with torch.autograd.profiler.record_function(BACKWARD):
                loss.backward()
        assert profile.kineto_results is not None
        total = held = peak = 0
        for event in sorted(profile.kineto_results.events(), key=_start):
            if event.name() == "[memory]":
                total += event.nbytes()
                peak = max(peak, total)
            elif event.name() == BACKWARD:
                held = total
        if not held:
            raise RuntimeError("the profiler recorded no allocation before backward")
        return held, peak

    def _cuda_memory(self) -> tuple[int, int]:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        loss = self.forward()
        held = torch.cuda.memory_allocated() - before
        loss.backward()
        return held, torch.cuda.max_memory_allocated() - before

    def seconds(self) -> float:
        start = self._clock()
        for _ in range(self.workload.steps_per_timing):
            self.forward().backward()
        return (self._clock() - start) / self.workload.steps_per_timing

    def _clock(self) -> float:
        if not self.cuda:
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()


_trainers: list[Trainer] = []


def load(case: Case, method: str) -> Footprint:
    torch.set_num_threads(1)
    # Exempt the existing objects from garbage collection. A full collection would otherwise scan all of transformers,
    # and slow down whichever timed step it happened in.
    gc.freeze()
    _trainers.append(Trainer(case, method))
    return _trainers[0].footprint()


def time_step() -> float:
    return _trainers[0].seconds()
