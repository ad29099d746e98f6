"""Compare the step time of a Llama under `fit` and under torch's checkpoint, at the same peak memory."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch.utils.checkpoint import checkpoint

import checkpoint_scope
from benchmarks.fit.curves import llama
from benchmarks.fit.measure import seconds_of
from benchmarks.pages import MIB, Verdict, table

ROUNDS = 41


class Timing(NamedTuple):
    blocks: int
    peak: int
    #: For each timing round, the step time with the plan from `fit`, divided by that with torch's checkpoint.
    ratios: list[float]


def _timing(count: int) -> Timing:
    (theirs, blocks), (ours, _) = llama(), llama()
    for block in blocks[:count]:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    peak, _ = theirs.run()
    checkpoint_scope.fit(ours.model, ours.step, peak=peak)
    for _ in range(3):  # warm up, since a plan's first steps make extra checks
        ours.step()
    return Timing(count, peak, [seconds_of(ours.step) / seconds_of(theirs.step) for _ in range(ROUNDS)])


def measure() -> list[Timing]:
    return [_timing(count) for count in (3, 5)]


def results(timings: Sequence[Timing]) -> str:
    header = ["Blocks under torch's checkpoint", "Peak, MiB", "Time under `fit`, over torch's", "Middle half of rounds"]
    rows = []
    for blocks, peak, ratios in timings:
        low, median, high = statistics.quantiles(ratios)
        rows.append([str(blocks), f"{peak / MIB:.1f}", f"{median:.3f}", f"{low:.3f} to {high:.3f}"])
    return table(header, rows)


def verdicts(timings: Sequence[Timing]) -> Iterator[Verdict]:
    for blocks, _, ratios in timings:
        ratio = statistics.median(ratios)
        yield Verdict(
            "Llama", f"Faster than torch's checkpoint on {blocks} blocks, at its peak", f"{ratio:.3f}", ratio < 1
        )
