"""Chooses the combinations of a torch release and a Python version to test. Each combination is a `Cell`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..._common.project import PYPROJECT, Project
from ..._common.releases import (
    NEWEST_TORCH,
    NIGHTLY,
    OLDEST_TORCH,
    latest_release,
    platform_name,
    pythons_with_wheels,
    releases_in,
)
from ..._common.support import Support, supported_torch
from ..._common.versions import dotted, parse_release
from .._command import say
from .._errors import CommandError
from .settings import TABLE, Settings

RUNNING_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


@dataclass(frozen=True)
class Cell:
    torch: str
    """The torch release: "2.4" for the last patch of that minor version, "2.4.0" for exactly that patch, or
    "nightly".
    """
    python: str
    platform: str = field(default_factory=platform_name, compare=False)
    """The platform on which the tests will run. It decides whether torch has a wheel for this Python."""

    def __str__(self) -> str:
        return f"torch {self.torch}, Python {self.python}"

    @property
    def name(self) -> str:
        return f"torch-{self.torch}-py{self.python}"

    def job_name(self, device: str | None = None, shard: Sequence[int] = (1, 1)) -> str:
        """Return the name of a test job for this torch and Python.

        The job's results file and log are named after it.

        >>> Cell("2.4", "3.11").job_name(), Cell("2.4", "3.11").job_name("cuda", (2, 3))
        ('torch-2.4-py3.11', 'torch-2.4-py3.11-cuda-2of3')
        """
        parts = [self.name, device != "cpu" and device, shard[1] > 1 and f"{shard[0]}of{shard[1]}"]
        return "-".join(part for part in parts if part)

    @property
    def missing_wheel(self) -> str | None:
        """Return a message if this torch is known to have no wheel for this Python, and otherwise None."""
        pythons = pythons_with_wheels(self.torch, self.platform)
        if pythons is None or dotted(parse_release(self.python)[:2]) in pythons:
            return None
        if not pythons:
            return f"torch {self.torch} has no wheel for {self.platform}"
        span = " to ".join(dict.fromkeys([pythons[0], pythons[-1]]))
        return f"torch {self.torch} has no wheel for Python {self.python}, only for {span} on {self.platform}"


def choose_cells(
    project: Project,
    settings: Settings,
    torch: Sequence[str] = (),
    python: Sequence[str] = (),
    running: str = RUNNING_PYTHON,
    platform: str | None = None,
) -> list[Cell]:
    """List the combinations of torch and Python to test, oldest torch first.

    ``torch`` and ``python`` come from the command line, and override the ``[tool.torch-compat]`` ``settings``. If
    neither gives a Python version, the usable one nearest to ``running`` is taken. ``platform`` defaults to this
    machine's.
    """
    where = platform or platform_name()

    def cells_of(name: str, support: Support | None = None) -> list[Cell]:
        pythons = python or settings.pythons_for(name) or [_default_python(name, project, running, support, where)]
        return [Cell(name, version, where) for version in pythons]

    if names := torch or settings.torch:
        cells = {cell for name in names for cell in cells_of(name)}
    else:
        support = _declared(project)
        declared = [cell for release in releases_in(support.ranges) for cell in cells_of(dotted(release), support)]
        cells = _oldest_and_newest(declared, support, python or settings.python)
    return sorted(
        cells, key=lambda cell: (cell.torch == NIGHTLY, latest_release(cell.torch), parse_release(cell.python))
    )


def origin_of_cells(project: Project, settings: Settings, torch: Sequence[str] = ()) -> str:
    """Return a sentence that tells the user where `choose_cells` gets the torch releases from."""
    if torch or settings.torch:
        return f"The torch releases come from {'--torch' if torch else f'[{TABLE}] in {PYPROJECT}'}."
    return f"The torch releases are the oldest and the newest that the project allows ({_declared(project)})."


def with_wheels(cells: Sequence[Cell]) -> list[Cell]:
    """Return ``cells`` without the pairs of torch and Python that have no wheel, and print a note for each of those.

    In CI, such a pair would be a job that always fails.
    """
    for cell in cells:
        if cell.missing_wheel:
            say(f"Left out: {cell.missing_wheel}.")
    if usable := [cell for cell in cells if not cell.missing_wheel]:
        return usable
    raise CommandError(f"no cell has a wheel; change torch or python below [{TABLE}] in {PYPROJECT}")


def _oldest_and_newest(cells: list[Cell], support: Support, pythons: Sequence[str]) -> set[Cell]:
    """Pick the installable ``cells`` with the oldest and the newest torch, for each of ``pythons`` if any are given."""
    usable = [cell for cell in cells if not cell.missing_wheel and _allows(support, cell)] or cells
    rows = [row for version in pythons if (row := [cell for cell in usable if cell.python == version])]
    return {end for row in rows or [usable] for end in (row[0], row[-1])}


def _declared(project: Project) -> Support:
    support = supported_torch(project)
    remedy = f'give --torch VERSION, or add torch = ["2.4", "2.16"] below [{TABLE}] in {PYPROJECT}'
    if support is None:
        raise CommandError(f"the project in {project.root} does not say which torch it needs; {remedy}")
    support = support.here()
    if not releases_in(support.ranges):
        known = f"{dotted(OLDEST_TORCH)} to {dotted(NEWEST_TORCH)}"
        raise CommandError(f"the project needs {support}, which matches none of torch {known}; {remedy}")
    return support


def _default_python(torch: str, project: Project, running: str, support: Support | None, platform: str) -> str:
    """Choose the Python version on which to test the release ``torch``.

    Of the versions that have a wheel and that the project allows, take the one nearest to ``running``.
    """
    newest = pythons_with_wheels(dotted(NEWEST_TORCH), platform) or ()
    possible = pythons_with_wheels(torch, platform) or [running, *newest]
    if latest_release(torch)[:2] == OLDEST_TORCH and any(map(project.mentions, ("torchvision", "torchaudio"))):
        possible = possible[:1]  # For torch 1.13, these two packages have no wheels after Python 3.10.
    allowed = [version for version in possible if project.allows_python(version)] or possible
    allowed = [version for version in allowed if support and _allows(support, Cell(torch, version))] or allowed
    return min(allowed, key=lambda version: abs(parse_release(version)[1] - parse_release(running)[1]))


def _allows(support: Support, cell: Cell) -> bool:
    return support.allows(latest_release(cell.torch), parse_release(cell.python))
