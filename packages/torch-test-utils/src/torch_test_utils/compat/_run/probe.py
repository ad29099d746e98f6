"""Runs chosen tests on one release, in the environment that ``run`` would make. ``suggest --narrow`` uses it."""

from __future__ import annotations

import argparse
from collections.abc import Collection
from pathlib import Path

from ..._common.versions import Release, dotted
from ..._core.results import Run
from .._cleanup import scratch_folder
from .._project.cells import choose_cells
from .command import installation_of
from .job import Job
from .progress import Selection


def probe(
    options: argparse.Namespace,
    release: Release,
    tests: Collection[str],
    python: str | None = None,
    device: str | None = None,
) -> Run:
    """Run the tests with their gates ignored, in a temporary environment.

    Args:
        options: those of `add_environment_options`, and ``pytest_arguments``.
        release: a minor, for its last patch, or one patch.
        tests: ids of tests, classes or modules. One that this release does not collect is absent from the result.
        python: a version such as 3.11. If the release has no wheel for it, the project's usual choice is taken.
        device: as for ``run --device``.

    Raises:
        NoResult: the release did not install.
    """
    installation = installation_of(options, Path.cwd())
    project, settings, torch = installation.project, installation.settings, [dotted(release)]
    preferred = [".".join(python.split(".")[:2])] if python else []
    cells = choose_cells(project, settings, torch, preferred) + choose_cells(project, settings, torch)
    cell = next((cell for cell in cells if not cell.missing_wheel), cells[0])
    arguments = ("--torch-ignore-gates", *options.pytest_arguments)
    with scratch_folder() as scratch:
        selection = Selection(tests=sorted(tests))
        job = Job(cell, installation, scratch, pytest_arguments=arguments, selection=selection, device=device)
        return job.run(scratch)
