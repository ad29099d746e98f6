"""`assert_no_growth`: finds what a repeated step accumulates."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import TYPE_CHECKING

from ._errors import NOTHING_SEEN, MeasurementError, MemoryCheckError
from ._format import format_totals, totals
from ._measure import MemoryMeasurement, analysis_of, checked_devices, measure_memory
from ._sizes import format_exact, format_size, parse_size
from ._usage import CHECKPOINT, DeviceUsage, alive_at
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
    from .._torch_compat import marker

    allowed = parse_size(tolerance, "tolerance")
    if warmup < 0 or steps < 2:
        raise ValueError(f"warmup={warmup!r} must be 0 or more, and steps={steps!r} must be 2 or more.")
    # The warm-up is measured too, or the frees of what it left would go unseen and its successors look like growth.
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
        indexes = [checkpoint.positions.get(name, 0) for checkpoint in checkpoints]
        start, middle, end = (usage.levels[index] for index in indexes)
        if end - start > allowed and end > middle:
            problems.append(_describe_growth(usage, indexes[0], indexes[-1], steps, allowed))
    if problems:
        raise MemoryCheckError("\n".join(problems))
    return measurement


def _describe_growth(usage: DeviceUsage, start: int, end: int, steps: int, allowed: int) -> str:
    growth = usage.levels[end] - usage.levels[start]
    by_origin = totals(alive_at(usage, end)) - totals(alive_at(usage, start))
    notes = {origin: f" ({format_size(round(size / steps))} per step)" for origin, size in by_origin.items()}
    return (
        f"memory on {usage.device} keeps growing: limit {format_exact(allowed)}, actual {format_exact(growth)} "
        f"in {steps} steps after the warm-up\nWhat accumulated:\n{format_totals(by_origin, notes)}\n"
        "A kept tensor with a grad_fn also keeps its graph: detach it. For a cache that fills slowly, raise warmup."
    )
