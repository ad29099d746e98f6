"""Runs chosen tests on one torch release, the way ``run`` does. ``bisect`` and ``suggest --narrow`` use this module."""

from __future__ import annotations

import argparse
from collections.abc import Collection, Sequence
from pathlib import Path

from ..._common.versions import Release, dotted
from ..._core.results import Run
from .._cleanup import scratch_folder
from .._project.cells import Cell, choose_cells
from .installation import Installation
from .job import Job
from .options import installation_of
from .progress import Notes, Selection


def run_without_gates(
    installation: Installation,
    cell: Cell,
    selection: Selection,
    arguments: Sequence[str],
    *,
    interpreter: str | None = None,
    device: str | None = None,
    timeout: float | None = None,
) -> tuple[Run, Notes]:
    """Run the tests in ``selection`` in a temporary environment.

    Tests run even if a marker such as ``torch_skip``, or the project's file of known torch issues, would skip them.
    No results file is kept. Raise NoResult if the torch release cannot be installed.
    """
    with scratch_folder() as scratch:
        job = Job(
            cell, installation, scratch, interpreter, ("--torch-ignore-gates", *arguments), selection, device, timeout
        )
        return job.run(scratch), job.notes


def probe(
    options: argparse.Namespace,
    release: Release,
    tests: Collection[str],
    python: str | None = None,
    device: str | None = None,
) -> Run:
    """Run ``tests`` on one torch ``release`` for ``suggest --narrow``.

    Tests run even if a marker such as ``torch_skip``, or the project's file of known torch issues, would skip them.

    Args:
        options: The parsed command line of ``torch-compat suggest``.
        release: A minor version such as (2, 4), which means its last patch, or an exact patch.
        tests: Ids of tests, classes or modules. Any that pytest does not collect are absent from the result.
        python: A version such as "3.11". If the release has no wheel for it, the project's default is used.
        device: The device for the tests, as for ``run --device``.
    """
    installation = installation_of(options, Path.cwd(), [path.resolve() for path in options.paths if path.is_dir()])
    project, settings, torch = installation.project, installation.settings, [dotted(release)]
    preferred = [".".join(python.split(".")[:2])] if python else []
    cells = choose_cells(project, settings, torch, preferred) + choose_cells(project, settings, torch)
    cell = next((cell for cell in cells if not cell.missing_wheel), cells[0])
    selection = Selection(tests=sorted(tests))
    return run_without_gates(installation, cell, selection, options.pytest_arguments, device=device)[0]
