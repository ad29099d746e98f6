"""Check that analysing a memory profile takes linear time, and measure how much profiling slows a training step."""

from __future__ import annotations

import argparse
import contextlib
import os
import platform
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from torch_test_utils import _torch_compat as compat
from torch_test_utils import measure_memory, report_profile

TARGET_SECONDS = 1.5  # the time allowed for analysing 100,000 events
TARGET_RATIO = 12.0  # ten times the events may take ten times as long, plus 20% for noise
REPEATS = 3


class Timing(NamedTuple):
    events: int
    seconds: float


def workload(rounds: int) -> None:
    """Allocate small tensors and keep half of them alive, the worst case for code that searches live allocations."""
    x, kept = torch.ones(32), []
    for _ in range(rounds):
        kept.append(x + x)
        x.neg()


def cpu_seconds(function: Callable[[], object]) -> float:
    start = time.process_time()
    function()
    return time.process_time() - start


def time_report_profile(events: int) -> Timing:
    """Time `report_profile` on a profile of about `events` events, with every allocation and free checked."""
    rounds = events // 8  # a round makes 8 events: three ops, two allocations, two frees and a call
    with torch.autograd.profiler.profile(
        use_kineto=True, profile_memory=True, with_stack=True, record_shapes=True
    ) as prof:
        workload(rounds)
    alloc: tuple[str, dict[str, object]] = ("alloc", {"name": "*/aten::*", "size": 128})
    free: tuple[str, dict[str, object]] = ("dealloc", {"size": -128})
    expected = [alloc, *[alloc, alloc, free] * rounds, *[free] * (rounds + 1)]
    with open(os.devnull, "w", encoding="utf-8") as sink, contextlib.redirect_stdout(sink):
        seconds = min(cpu_seconds(lambda: report_profile(prof, expected)) for _ in range(REPEATS))
    return Timing(len(compat.read_events(compat.trace_of(prof))), seconds)


def time_measure_memory(events: int) -> Timing:
    """Time `measure_memory` from the end of its block to the finished report, including torch's own processing."""
    rounds = events // 9  # a round makes 9 events: three lines, two ops, two allocations and two frees

    def once() -> float:
        with measure_memory() as m:
            workload(rounds)
            start = time.process_time()
        m.report()
        return time.process_time() - start

    return Timing(9 * rounds, min(once() for _ in range(REPEATS)))


def step_overhead() -> tuple[float, float]:
    """Return the seconds of a small transformer's forward and backward pass, without and with `measure_memory`."""
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 4), torch.randn(4, 128, 256)

    def step() -> None:
        model(x).sum().backward()

    def measured() -> None:
        with measure_memory():
            step()

    pairs = [(cpu_seconds(step), cpu_seconds(measured)) for _ in range(7)]
    return min(plain for plain, _ in pairs), min(measured for _, measured in pairs)


def verdict(value: float, target: float) -> str:
    return "met" if value <= target else "NOT met"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=100_000, help="the smaller size; the default needs 4 GB")
    events = parser.parse_args().events
    torch.set_num_threads(1)
    print(
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}, "
        f"torch {torch.__version__}. CPU time, best of {REPEATS}.\n"
    )
    print(
        f"| Analysis | Events | Time | {TARGET_SECONDS} s per 100,000 | Events | Time | Ratio | {TARGET_RATIO:.0f}x |"
    )
    print("|---|--:|--:|---|--:|--:|--:|---|")
    for name, measure in (("report_profile", time_report_profile), ("measure_memory", time_measure_memory)):
        small, large = measure(events), measure(10 * events)
        ratio = large.seconds / small.seconds
        print(
            f"| `{name}` | {small.events:,} | {small.seconds:.2f} s "
            f"| {verdict(small.seconds / small.events * 100_000, TARGET_SECONDS)} "
            f"| {large.events:,} | {large.seconds:.2f} s | {ratio:.1f}x | {verdict(ratio, TARGET_RATIO)} |"
        )
    plain, measured = step_overhead()
    print(f"\nA step of a 4-layer transformer takes {plain * 1e3:.0f} ms, and {measured * 1e3:.0f} ms when measured.")


if __name__ == "__main__":
    main()
