"""Compares measurements with the figures stored for this torch minor."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ._baseline_file import FIGURES, read_baseline, write_baseline
from ._errors import MeasurementError, MemoryCheckError
from ._format import format_figure
from ._measure import MemoryMeasurement, analysis_of, checked_devices, measure_memory
from ._sizes import format_exact, parse_size
from ._usage import DeviceUsage
from ._user_code import UserCode

if TYPE_CHECKING:
    import torch

UPDATE_FLAG = "--torch-memory-update"


class Tolerance:
    """A share of the baseline, as in "2%", or a size."""

    def __init__(self, value: object) -> None:
        self._text = str(value)
        percent = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*%\s*", value) if isinstance(value, str) else None
        self._percent = float(percent[1]) if percent else 0.0
        try:
            self._size = 0 if percent else parse_size(value, "tolerance")
        except ValueError:
            raise ValueError(f"tolerance={value!r} must be a share such as '2%' or a size such as '1MiB'.") from None

    def around(self, baseline: int) -> float:
        return self._size + baseline * self._percent / 100

    def __str__(self) -> str:
        return self._text


class MemoryBaseline:
    """The type of the `torch_memory_baseline` fixture. Call it for a context manager."""

    def __init__(self, path: Path, test: str, *, tolerance: Tolerance, update: bool) -> None:
        self._path = path
        self._test = test
        self._tolerance = tolerance
        self._update = update
        self._used: set[str] = set()

    @contextmanager
    def __call__(
        self,
        name: str | None = None,
        *,
        tolerance: int | str | None = None,
        device: str | torch.device | None = None,
        user_code: UserCode = None,
    ) -> Iterator[MemoryMeasurement]:
        """Measure a block, and compare its peak and retained bytes with the stored ones.

        Args:
            name: Tells the blocks of one test apart.
            tolerance: A share such as "2%", or a size. By default, the `torch_memory_tolerance` setting.
            device, user_code: As for `measure_memory`.

        Raises:
            MemoryCheckError: A figure is above its baseline by more than the tolerance.
            MeasurementError: There is no baseline, the file is invalid, or the profiler saw nothing.
        """
        __tracebackhide__ = True
        allowed = self._tolerance if tolerance is None else Tolerance(tolerance)
        key = self._test if name is None else f"{self._test}::{name}"
        if key in self._used:
            raise ValueError(f"{key} is measured twice. Give each block of the test a name of its own.")
        self._used.add(key)
        with measure_memory(device=device, user_code=user_code) as measurement:
            yield measurement
        if self._update:
            self._record(key, measurement)
        elif problems := self._compare(key, measurement, allowed):
            raise MemoryCheckError("\n".join([*problems, f"If that is intended, run pytest with {UPDATE_FLAG}."]))

    def _record(self, key: str, measurement: MemoryMeasurement) -> None:
        figures = {kind: {f: getattr(usage, f) for f in FIGURES} for kind, usage in _by_kind(measurement).items()}
        write_baseline(self._path, key, _torch_minor(), figures)

    def _compare(self, key: str, measurement: MemoryMeasurement, tolerance: Tolerance) -> list[str]:
        __tracebackhide__ = True
        minor = _torch_minor()
        stored = read_baseline(self._path, key, minor)
        problems = []
        for kind, usage in _by_kind(measurement).items():
            if kind not in stored:
                raise MeasurementError(
                    f"{self._path} has no baseline for {key} on torch {minor} and {kind}. "
                    f"Record it by running pytest with {UPDATE_FLAG}, and commit the file."
                )
            for figure in FIGURES:
                baseline, actual = stored[kind][figure], getattr(usage, figure)
                facts = (
                    f"its baseline for torch {minor}: baseline {format_exact(baseline)}, tolerance {tolerance}, "
                    f"actual {format_exact(actual)}"
                )
                if actual - baseline > tolerance.around(baseline):
                    problems.append(f"{figure} on {kind} is above {facts}\n{format_figure(usage, figure)}")
                elif baseline - actual > tolerance.around(baseline):
                    advice = f"Run pytest with {UPDATE_FLAG}, or the saving can be lost again unnoticed."
                    warnings.warn(f"{key}: {figure} on {kind} is below {facts}. {advice}", stacklevel=1)
        return problems


def _by_kind(measurement: MemoryMeasurement) -> dict[str, DeviceUsage]:
    """The usages by the names that they are stored under.

    Which GPU a test gets is chance, so a sole GPU is plain "cuda". A run on a GPU needs a little of the CPU too, which
    is "cpu with cuda", so that it does not replace the figures of the same test's run on the CPU.
    """
    usages = checked_devices(measurement)
    kinds = [name.partition(":")[0] for name in usages]
    by_kind = {
        kind if kinds.count(kind) == 1 else name: usage
        for kind, (name, usage) in zip(kinds, usages.items(), strict=True)
    }
    accelerators = sorted({name.partition(":")[0] for name in analysis_of(measurement).devices} - {"cpu"})
    if accelerators and "cpu" in by_kind:
        by_kind[f"cpu with {', '.join(accelerators)}"] = by_kind.pop("cpu")
    return by_kind


def _torch_minor() -> str:
    import torch

    return ".".join(re.findall(r"\d+", torch.__version__)[:2])
