"""`memory_budget`: checks the peak and retained memory of a block of code against fixed limits."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ._errors import MemoryCheckError
from ._format import format_figure
from ._measure import MemoryMeasurement, checked_devices, measure_memory
from ._sizes import format_exact, parse_size
from ._user_code import UserCode

if TYPE_CHECKING:
    import torch


@contextmanager
def memory_budget(
    *,
    peak: int | str | None = None,
    retained: int | str | None = None,
    device: str | torch.device | None = None,
    user_code: UserCode = None,
) -> Iterator[MemoryMeasurement]:
    """Measure the ``with`` block as `measure_memory` does, and fail if any device exceeds a limit.

    Using exactly the limit passes.

    Args:
        peak, retained: Bytes, or text such as "64MiB". Give at least one.
        device, user_code: As for `measure_memory`.

    Raises:
        MemoryCheckError: A limit was exceeded. The message lists the largest allocations and their lines.
        MeasurementError: The profiler saw nothing, or nothing on `device`.
        ValueError: A size is malformed, or there is no limit.
    """
    __tracebackhide__ = True
    limits = parse_limits(peak, retained)
    if not limits:
        raise ValueError("a memory budget needs a limit, such as peak='64MiB' or retained=0.")
    with measure_memory(device=device, user_code=user_code) as measurement:
        yield measurement
    if problems := budget_problems(measurement, limits):
        raise MemoryCheckError("\n".join(problems))


def parse_limits(peak: object, retained: object) -> dict[str, int]:
    """Convert the ``peak`` and ``retained`` limits to bytes, keyed by those two names. A limit of None is left out."""
    given = {"peak": peak, "retained": retained}
    return {figure: parse_size(size, figure) for figure, size in given.items() if size is not None}


def budget_problems(measurement: MemoryMeasurement, limits: dict[str, int]) -> list[str]:
    return [
        f"{figure} on {device} is over budget: limit {format_exact(limit)}, actual {format_exact(actual)}\n"
        + format_figure(usage, figure)
        for device, usage in checked_devices(measurement).items()
        for figure, limit in limits.items()
        if (actual := getattr(usage, figure)) > limit
    ]
