"""Run each checkpointing method in its own process, and alternate their timings so that load affects all alike."""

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
    """Which of "gradients", "buffers" and "RNG state" differ in any bit from the run without checkpointing."""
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
    """Return an executor with one new worker process.

    Where possible, the worker is forked from a server that has already imported the models, which saves seconds. With
    `pristine=True` it is always a fresh interpreter.
    """
    if pristine or sys.platform != "linux" or torch.cuda.is_available():
        return ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))
    context = multiprocessing.get_context("forkserver")
    models = [f"transformers.models.{name}.modeling_{name}" for name in NETWORKS]
    context.set_forkserver_preload([worker.__name__, *models])
    return ProcessPoolExecutor(1, mp_context=context)


def cpu_emulates_bf16() -> bool:
    """Return whether this CPU lacks bf16 instructions, judging by the speed of a matmul.

    Without them a bf16 matmul takes tens of times as long, and a step of a full-size model takes minutes.
    """

    def seconds(dtype: torch.dtype) -> float:
        square = torch.ones(256, 256, dtype=dtype)
        start = time.perf_counter()
        torch.mm(square, square)
        return time.perf_counter() - start

    bf16, fp32 = (min(seconds(dtype) for _ in range(5)) for dtype in (torch.bfloat16, torch.float32))
    return bf16 > 4 * fp32


def compare(case: Case, methods: Sequence[str], rounds: int) -> Comparison:
    """Measure each of `methods`, and the baseline, on `case`.

    Each case gets new processes, because RETURNN leaves state behind that would slow it down on the next model.
    """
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
