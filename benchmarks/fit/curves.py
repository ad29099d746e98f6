"""Measure peak memory against extra FLOPs on one Llama, for `fit` and for other ways to checkpoint."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch
from torch.utils.checkpoint import checkpoint

import checkpoint_scope
from benchmarks.fit.measure import Step, Workload, matmul_flops_of
from benchmarks.pages import MIB, Verdict, table
from benchmarks.scope import workloads

FIT, APPLY, CHECKPOINT, COMPILE = "fit", "apply", "torch checkpoint", "torch.compile"
BUDGETS = 16


class Point(NamedTuple):
    setting: str
    peak: int
    #: The matmul FLOPs of a training step, divided by those of a step without checkpointing.
    work: float


Curves = dict[str, list[Point]]


def llama() -> tuple[Workload, list[Any]]:
    """Build the Llama workload, run one warm-up step, and return the workload and its decoder layers."""
    torch.manual_seed(0)
    made = workloads.llama(workloads.Case("llama"))
    workload = Workload(made.model, made.loss)
    workload.step()
    return workload, [module for module in made.model.modules() if isinstance(module, made.blocks)]


def _point(setting: str, workload: Workload, plain_flops: int, count: Callable[[Step], int] = matmul_flops_of) -> Point:
    return Point(setting, workload.run()[0], count(workload.step) / plain_flops)


def _profiled_flops(step: Step) -> int:
    """Count the matmul FLOPs of `step` with the profiler.

    This is for compiled models, which would run uncompiled under `FlopCounterMode`. It miscounts the other methods: the
    profiler counts an op twice in a scope, and it counts the op at which torch's checkpoint stops recomputing, although
    that op does not run.
    """
    with torch.profiler.profile(with_flops=True) as profile:
        step()
    return sum(event.flops for event in profile.key_averages() if event.key in ("aten::mm", "aten::addmm", "aten::bmm"))


def _by_fit(plain_flops: int) -> Iterator[Point]:
    workload, _ = llama()
    (plain, gradients), floor = workload.run(), workload.floor()
    for budget in numpy.geomspace(floor, plain, BUDGETS).round().astype(int).tolist():
        with checkpoint_scope.fit(workload.model, workload.step, peak=budget):
            point = _point(f"budget {budget / MIB:.1f} MiB", workload, plain_flops)
            if point.peak > budget or not all(map(torch.equal, workload.run()[1], gradients)):
                raise SystemExit(f"fit broke its promise on the Llama: {point}")
        yield point


def _by_apply(plain_flops: int) -> Iterator[Point]:
    workload, blocks = llama()
    for whole in range(len(blocks) + 1):
        with contextlib.ExitStack() as handles:
            for index, block in enumerate(blocks):
                keep: Any = None if index < whole else "expensive"
                handles.enter_context(checkpoint_scope.apply(block, type(block), keep=keep))
            yield _point(f"{whole} whole blocks", workload, plain_flops)


def _by_checkpoint(plain_flops: int) -> Iterator[Point]:
    workload, blocks = llama()
    yield _point("0 blocks", workload, plain_flops)
    for count, block in enumerate(blocks, start=1):
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        yield _point(f"{count} blocks", workload, plain_flops)


def _by_compile(plain_flops: int) -> Iterator[Point]:
    config = importlib.import_module("torch._functorch.config")
    for budget in (1, 0.6, 0.4, 0.2, 0):
        workload, _ = llama()
        torch.compiler.reset()
        with config.patch(activation_memory_budget=budget):
            workload.model.compile(backend="aot_eager_decomp_partition")
            workload.step()
            yield _point(f"budget {budget}", workload, plain_flops, _profiled_flops)


def measure() -> Curves:
    plain_step = llama()[0].step
    plain_flops = matmul_flops_of(plain_step)
    if _profiled_flops(plain_step) != plain_flops:
        raise SystemExit("The profiler and FlopCounterMode disagree on a plain step, so their curves do not compare.")
    ways = {FIT: _by_fit, APPLY: _by_apply, CHECKPOINT: _by_checkpoint, COMPILE: _by_compile}
    return {name: list(way(plain_flops)) for name, way in ways.items()}


def results(curves: Curves) -> str:
    rows = [[name, p.setting, f"{p.peak / MIB:.1f}", f"{p.work:.3f}"] for name, ps in curves.items() for p in ps]
    return table(["Method", "Setting", "Peak, MiB", "Matmul FLOPs"], rows)


def verdicts(curves: Curves) -> Iterator[Verdict]:
    mixes = curves[APPLY]
    best = sorted((p.peak, p.work) for p in mixes if not any(q.peak < p.peak and q.work < p.work for q in mixes))
    peaks, works = zip(*best, strict=True)
    # Compare only the plans whose peak `apply` can reach too, since there is nothing to interpolate below that.
    beside = [point for point in curves[FIT] if point.peak >= peaks[0]]
    excess = max(point.work - float(numpy.interp(point.peak, peaks, works)) for point in beside)
    yield Verdict("Llama", "At most 0.01 above the line through `apply`'s mixes", f"{excess:+.3f}", excess <= 0.01)
    for name in (CHECKPOINT, COMPILE):
        theirs = curves[name]
        matched = sum(any(p.peak <= q.peak and p.work <= q.work for p in curves[FIT]) for q in theirs)
        target = f"As little memory and work as each setting of {name}"
        yield Verdict("Llama", target, f"{matched} of {len(theirs)}", matched == len(theirs))


def plot(curves: Curves, path: Path) -> None:
    figure = importlib.import_module("matplotlib.figure").Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.add_subplot()
    styles = {
        FIT: ("checkpoint_scope.fit", "o-", "#0072b2"),
        APPLY: ("checkpoint_scope.apply, 0 to 6 whole blocks", "s--", "#56b4e9"),
        CHECKPOINT: ("torch.utils.checkpoint, 0 to 6 blocks", "^--", "#d55e00"),
        COMPILE: ("torch.compile, activation_memory_budget 1 to 0", "D", "#009e73"),
    }
    for name, (label, style, colour) in styles.items():
        points = curves[name]
        axes.plot([p.peak / MIB for p in points], [p.work for p in points], style, color=colour, label=label)
    axes.set(xlabel="peak of a step, MiB", ylabel="matmul FLOPs, relative to a plain step", xlim=(0, None))
    axes.set_title("A 6-layer Llama. Lower left is better")
    axes.grid(alpha=0.25)
    axes.legend(loc="upper right", bbox_to_anchor=(0.94, 1))
    figure.savefig(path, dpi=100)
