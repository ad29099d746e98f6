"""`assert_no_growth`: finds what a repeated step accumulates."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ._errors import NOTHING_SEEN, MeasurementError, MemoryCheckError, require_torch
from ._format import Origin, format_totals, group, totals
from ._measure import MemoryMeasurement, analysis_of, checked_devices, measure_memory
from ._sizes import format_exact, format_size, parse_size
from ._usage import CHECKPOINT, Allocation, alive_at
from ._user_code import UserCode

if TYPE_CHECKING:
    import torch


def assert_no_growth(
    step: Callable[[], object],
    *,
    warmup: int = 3,
    steps: int = 10,
    tolerance: int | str = 0,
    device: str | torch.device | None = None,
    user_code: UserCode = None,
) -> MemoryMeasurement:
    """Call `step` repeatedly, and fail if the memory that stays alive between calls keeps growing.

    State that each step replaces is no growth, and neither is a cache that is full halfway through `steps`.

    Args:
        step: Takes no arguments. What it returns is dropped.
        warmup: Calls during which memory may grow, as it does for gradients and optimizer state.
        steps: Calls to check, at least 2.
        tolerance: The growth to accept over all of `steps`.
        device, user_code: As for `measure_memory`.

    Returns:
        The measurement of all calls, warm-up included.

    Raises:
        MemoryCheckError: Memory grew. The message names the lines that allocated it.
        MeasurementError: The profiler saw nothing of the checked steps.
    """
    __tracebackhide__ = True
    require_torch()
    from .._torch_compat import marker

    allowed = parse_size(tolerance, "tolerance")
    if warmup < 0 or steps < 2:
        raise ValueError(f"warmup={warmup!r} must be 0 or more, and steps={steps!r} must be 2 or more.")
    # The warm-up is measured too. Otherwise, when a step replaced a tensor from the warm-up, we would see the new
    # tensor but not the free of the old one, and take it for growth.
    with measure_memory(device=device, user_code=user_code) as measurement:
        for calls in (warmup, steps // 2, steps - steps // 2):
            for _ in range(calls):
                step()
            gc.collect()
            with marker(CHECKPOINT):
                pass

    usages = checked_devices(measurement)
    checkpoints = analysis_of(measurement).checkpoints
    if checkpoints[0] == checkpoints[-1]:
        raise MeasurementError(f"after the warm-up, {NOTHING_SEEN}")
    problems = []
    for name, usage in usages.items():
        start, middle, end = (alive_at(usage, checkpoint.positions.get(name, 0)) for checkpoint in checkpoints)
        by_origin = totals(end) - totals(start)
        growth = _bytes(end) - _bytes(start)
        if growth <= allowed or _bytes(end) <= _bytes(middle):
            # The total does not keep growing. But state that shrinks, such as a smaller last batch, can hide a leak in
            # the total. The number of live allocations still shows it.
            by_origin = _piling_up(by_origin, start, middle, end)
            growth = by_origin.total()
        if growth > allowed:
            problems.append(_describe_growth(name, growth, by_origin, steps, allowed))
    if problems:
        raise MemoryCheckError("\n".join(problems))
    return measurement


def _bytes(allocations: Sequence[Allocation]) -> int:
    return sum(allocation.size for allocation in allocations)


def _piling_up(gains: Counter[Origin], *alive: Sequence[Allocation]) -> Counter[Origin]:
    """Keep the gains of those origins whose number of live allocations rose in both halves of the steps.

    `alive` is what was alive at the start, the middle and the end. If the overall number did not rise, nothing is kept.
    """

    def rises(start: Sequence[Allocation], middle: Sequence[Allocation], end: Sequence[Allocation]) -> bool:
        return len(start) < len(middle) < len(end)

    if not rises(*alive):
        return Counter()
    groups = [group(allocations) for allocations in alive]
    return Counter({origin: size for origin, size in gains.items() if rises(*(g.get(origin, []) for g in groups))})


def _describe_growth(device: str, growth: int, by_origin: Counter[Origin], steps: int, allowed: int) -> str:
    notes = {origin: f" ({format_size(round(size / steps))} per step)" for origin, size in by_origin.items()}
    return (
        f"memory on {device} keeps growing: limit {format_exact(allowed)}, actual {format_exact(growth)} "
        f"in {steps} steps after the warm-up\nWhat accumulated:\n{format_totals(by_origin, notes)}\n"
        "A kept tensor with a grad_fn also keeps its graph: detach it. For a cache that fills slowly, raise warmup."
    )
