"""Runs each method in a process of its own, and takes their timings in turn so that drift hits all alike."""

from __future__ import annotations

import multiprocessing
import random
import statistics
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch

from benchmarks.scope import worker
from benchmarks.scope.methods import BASELINE, METHODS
from benchmarks.scope.workloads import NETWORKS, Case


@dataclass
class Result:
    held: int
    peak: int
    differs: list[str]
    """Which of gradients, buffers and RNG state are not bit-identical to the baseline's."""
    seconds: list[float] = field(default_factory=list)

    def ratios(self, other: Result) -> list[float]:
        return [mine / theirs for mine, theirs in zip(self.seconds, other.seconds, strict=True)]

    def time_over(self, other: Result) -> float:
        return statistics.median(self.ratios(other))


@dataclass
class Comparison:
    case: Case
    results: dict[str, Result] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)


def new_process(*, pristine: bool = False) -> ProcessPoolExecutor:
    """Unless it must be pristine, it is forked from one that has only imported the models, which saves seconds."""
    if pristine or sys.platform != "linux" or torch.cuda.is_available():
        return ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))
    context = multiprocessing.get_context("forkserver")
    models = [f"transformers.models.{name}.modeling_{name}" for name in NETWORKS]
    context.set_forkserver_preload([worker.__name__, *models])
    return ProcessPoolExecutor(1, mp_context=context)


def cpu_emulates_bf16() -> bool:
    """Without bf16 instructions a matmul takes tens of times as long, and the full models take minutes a step."""

    def seconds(dtype: torch.dtype) -> float:
        square = torch.ones(256, 256, dtype=dtype)
        start = time.perf_counter()
        torch.mm(square, square)
        return time.perf_counter() - start

    bf16, fp32 = (min(seconds(dtype) for _ in range(5)) for dtype in (torch.bfloat16, torch.float32))
    return bf16 > 4 * fp32


def compare(case: Case, methods: Sequence[str], rounds: int) -> Comparison:
    """Processes are not reused: after one model, what RETURNN leaves behind slows it on the next."""
    chosen = [method for method in dict.fromkeys([BASELINE, *methods]) if case.model in METHODS[method].models]
    with ExitStack() as stack:
        return _compare(case, {method: stack.enter_context(new_process()) for method in chosen}, rounds)


def _compare(case: Case, processes: dict[str, ProcessPoolExecutor], rounds: int) -> Comparison:
    comparison, footprints = Comparison(case), {}
    for method, process in processes.items():
        try:
            footprint = footprints[method] = process.submit(worker.load, case, method).result()
        except Exception as error:
            if method == BASELINE:
                raise
            comparison.errors[method] = f"{type(error).__name__}: {error}".splitlines()[0]
        else:
            differs = [key for key, digest in footprint.digests.items() if digest != footprints[BASELINE].digests[key]]
            comparison.results[method] = Result(footprint.held, footprint.peak, differs)
    order, rng = list(comparison.results), random.Random(0)
    for _ in range(rounds):
        rng.shuffle(order)
        for method in order:
            comparison.results[method].seconds.append(processes[method].submit(worker.time_step).result())
    return comparison
