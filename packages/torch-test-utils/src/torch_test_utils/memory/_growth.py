"""`assert_no_growth`: detects memory leaks in a function that is called repeatedly."""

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

    Tensors that each call replaces do not count as growth. Neither does a cache that stops growing within the first
    half of the `steps` calls.

    Args:
        step: A function without arguments. Its return value is discarded.
        warmup: The number of initial calls during which memory may grow, as it does for gradients and optimizer state.
        steps: The number of calls to check, at least 2.
        tolerance: The total growth to accept over all the checked calls.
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
            # The total size does not keep growing, but a leak could be hidden by something else that shrinks, such as a
            # smaller last batch. So also check whether the number of live allocations keeps rising.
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
    """Filter ``gains`` (bytes gained per op and line) to the lines whose count of live allocations keeps rising.

    ``alive`` holds three lists: the allocations alive at the start, middle and end of the steps. A count must rise in
    both halves. If the overall count does not, the result is empty.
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
