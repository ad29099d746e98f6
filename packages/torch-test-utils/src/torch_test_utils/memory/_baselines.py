"""Compares a measurement with its stored figures, or records new ones."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from .._common.versions import dotted, parse_release
from .._core.build import installed_release
from ._baseline_file import FIGURES, Baseline, BaselineFile, store
from ._errors import MeasurementError, MemoryCheckError
from ._format import format_figure
from ._measure import MemoryMeasurement, analysis_of, checked_devices, measure_memory
from ._sizes import format_exact, parse_size
from ._usage import DeviceUsage
from ._user_code import UserCode

if TYPE_CHECKING:
    import torch

UPDATE_FLAG = "--torch-memory-update"
FALLBACK_SETTING = "torch_memory_fallback"


class Use(TypedDict):
    """The measurement of one ``with`` block.

    It holds only plain values, so that a pytest report can carry it between processes.
    """

    name: str
    figures: Baseline
    borrowed_from: list[str]
    """The other torch versions whose baselines were used, because the installed version has none."""


@dataclass(frozen=True)
class RunState:
    """The state that a `MemoryBaseline` shares with the pytest session that created it."""

    file: BaselineFile
    uses: list[Use]
    """Each measurement is appended here. With ``--torch-memory-update``, they are saved when the session ends."""
    pid: int = field(default_factory=os.getpid)


class Tolerance:
    """How far a measurement may differ from its baseline: a percentage such as "2%", or a size such as "1MiB"."""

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
    """The type of the `torch_memory_baseline` fixture. Calling it returns a context manager that measures a block."""

    # These class-level defaults apply to an unpickled instance, which may lack the two attributes.
    _fallback = False
    _run: RunState | None = None

    def __init__(
        self,
        path: Path,
        test: str,
        *,
        tolerance: Tolerance,
        update: bool,
        fallback: bool = False,
        run: RunState | None = None,
    ) -> None:
        self._path = path
        self._test = test
        self._tolerance = tolerance
        self._update = update
        self._fallback = fallback
        self._run = run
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
        """Measure the ``with`` block, and compare its peak and retained bytes with the stored baseline.

        Args:
            name: A name for the block. It is needed if one test measures several blocks.
            tolerance: A percentage such as "2%", or a size. The default is the `torch_memory_tolerance` setting.
            device, user_code: As for `measure_memory`.

        Raises:
            MemoryCheckError: The peak or the retained memory exceeds its baseline by more than the tolerance.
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
        usages = _by_kind(measurement)
        if self._update:
            self._record(key, _figures(usages))
        elif problems := self._compare(key, usages, allowed):
            raise MemoryCheckError("\n".join([*problems, f"If that is intended, run pytest with {UPDATE_FLAG}."]))

    def _record(self, key: str, figures: Baseline) -> None:
        __tracebackhide__ = True
        if run := self._own_run():
            # Read the file now, so that an invalid file fails this test instead of only the final save.
            run.file.read()
            run.uses.append(Use(name=key, figures=figures, borrowed_from=[]))
        else:
            with BaselineFile(self._path).editing() as baselines:
                store(baselines, key, torch_minor(), figures)

    def _compare(self, key: str, usages: dict[str, DeviceUsage], tolerance: Tolerance) -> list[str]:
        __tracebackhide__ = True
        run = self._own_run() or RunState(BaselineFile(self._path), [])
        by_minor = run.file.read().get(key, {})
        installed = torch_minor()
        use = Use(name=key, figures=_figures(usages), borrowed_from=[])
        run.uses.append(use)
        problems = []
        for kind, usage in usages.items():
            minor = _serving_minor(by_minor, installed, kind, self._fallback)
            if minor is None:
                raise MeasurementError(self._describe_missing(key, by_minor, kind))
            if minor != installed:
                use["borrowed_from"].append(minor)
            source = f"torch {minor}" + ("" if minor == installed else f" (there is none for torch {installed})")
            for figure in FIGURES:
                baseline, actual = by_minor[minor][kind][figure], getattr(usage, figure)
                facts = (
                    f"its baseline for {source}: baseline {format_exact(baseline)}, tolerance {tolerance}, "
                    f"actual {format_exact(actual)}"
                )
                if actual - baseline > tolerance.around(baseline):
                    problems.append(f"{figure} on {kind} is above {facts}\n{format_figure(usage, figure)}")
                elif baseline - actual > tolerance.around(baseline):
                    advice = f"Run pytest with {UPDATE_FLAG}, or the saving can be lost again unnoticed."
                    warnings.warn(f"{key}: {figure} on {kind} is below {facts}. {advice}", stacklevel=1)
        return problems

    def _describe_missing(self, key: str, by_minor: dict[str, Baseline], kind: str) -> str:
        other = _serving_minor(by_minor, torch_minor(), kind, fallback=True)
        return (
            f"{self._path} has no baseline for {key} on torch {torch_minor()} and {kind}. "
            f"Record it by running pytest with {UPDATE_FLAG}, and commit the file."
            + (f" To use the baseline of torch {other} instead, set {FALLBACK_SETTING} = true." if other else "")
        )

    def _own_run(self) -> RunState | None:
        """Return the pytest session's state, or None in a process that a test started, whose changes to it would be
        lost.
        """
        return self._run if self._run is not None and self._run.pid == os.getpid() else None

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_run"}


def _serving_minor(by_minor: dict[str, Baseline], installed: str, device: str, fallback: bool) -> str | None:
    """Return the torch version in ``by_minor`` whose baseline for ``device`` should be used, or None.

    That is the ``installed`` version if it has a baseline. Otherwise, with ``fallback``, it is the nearest earlier
    version, or else the nearest later one.

    >>> stored = {minor: {"cpu": {}} for minor in ("2.4", "2.8", "2.11")}
    >>> [_serving_minor(stored, minor, "cpu", fallback=True) for minor in ("2.3", "2.8", "2.10", "2.16")]
    ['2.4', '2.8', '2.8', '2.11']
    """
    if device in by_minor.get(installed, {}):
        return installed
    recorded = sorted((minor for minor in by_minor if device in by_minor[minor]), key=parse_release)
    if not fallback or not recorded:
        return None
    earlier = [minor for minor in recorded if parse_release(minor) < parse_release(installed)]
    return earlier[-1] if earlier else recorded[0]


def torch_minor() -> str:
    return dotted(installed_release()[:2])


def _figures(usages: dict[str, DeviceUsage]) -> Baseline:
    return {kind: {figure: getattr(usage, figure) for figure in FIGURES} for kind, usage in usages.items()}


def _by_kind(measurement: MemoryMeasurement) -> dict[str, DeviceUsage]:
    """Return the usage of each device in ``measurement``, keyed by the device's name in the baselines file.

    If the block used a single GPU, its key is "cuda" without an index, since the index can differ between runs. A block
    that uses a GPU also uses a little CPU memory. That gets the key "cpu with cuda", so that it does not overwrite the
    baseline from running the same test on the CPU alone.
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
