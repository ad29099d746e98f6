"""The command-line options and the entry point of ``torch-compat matrix``."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from ..._common.gate import DEVICES
from ..._common.project import read_project
from ..._common.releases import NIGHTLY, constraints_for, pin_of, python_name, torch_names
from ..._common.secrets import without_secrets
from ..._core.problems import Kind, Problem
from ..._core.results import unfinished_run, write_run
from .._arguments import checked, positive
from .._command import say
from .._errors import CommandError
from .._project.cells import Cell, choose_cells, origin_of_cells, with_wheels
from .._project.settings import Settings, read_settings

EPILOG = "The cells are those that `run` would run, less pairs with no wheel. Exit status: 0 done, 2 error."
_MISSING = "no results: the job died, timed out or was cancelled before it could save any; see its log"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--torch", action="extend", default=[], type=checked(torch_names), metavar="VERSION", help="as for run")
    add("--python", action="append", default=[], type=checked(python_name), metavar="VERSION", help="as for run")
    add("--device", choices=DEVICES, default="cpu", help="the device to name in each entry (default: cpu)")
    add("--shards", type=positive, default=1, metavar="N", help="give each cell N entries, one for each shard")
    add(
        "--mark-missing",
        type=Path,
        metavar="FOLDER",
        help="print nothing; for each entry that has no results file in FOLDER, write one that says so",
    )


def run(options: argparse.Namespace) -> int:
    project = read_project(Path.cwd())
    settings = read_settings(project)
    cells = with_wheels(choose_cells(project, settings, options.torch, options.python))
    jobs = [(cell, (number, options.shards)) for cell in cells for number in range(1, options.shards + 1)]
    if options.mark_missing is None:
        say(origin_of_cells(project, settings, options.torch))
        text = json.dumps([_entry(cell, options.device, shard, settings) for cell, shard in jobs], indent=2)
        print(without_secrets(text))
        if without_secrets(text) != text:
            say("A password in the table is shown as ****. Write ${NAME} there, and keep it in that variable.")
    else:
        for cell, shard in jobs:
            # The generated workflow has a separate job for the nightly build, and checks it with `--torch nightly`. So
            # unless --torch is given, ignore a "nightly" that comes from [tool.torch-compat].
            if cell.torch != NIGHTLY or options.torch:
                _mark_if_missing(cell, options.device, shard, options.mark_missing)
    return 0


def _entry(cell: Cell, device: str, shard: Sequence[int], settings: Settings) -> dict[str, object]:
    special = [*constraints_for(cell.torch), *settings.requirements_for(cell.torch)]
    return {
        "name": cell.job_name(device, shard),
        "torch": cell.torch,
        "python": cell.python,
        "device": device,
        "shard": f"{shard[0]}/{shard[1]}",
        "requirements": [pin_of(cell.torch), *(settings.requirements or ()), *special],
        "pytest-args": settings.pytest_args_for(cell.torch),
        **({"env": variables} if (variables := settings.env_for(cell.torch)) else {}),
    }


def _mark_if_missing(cell: Cell, device: str, shard: Sequence[int], folder: Path) -> None:
    path = folder / f"{cell.job_name(device, shard)}.json"
    if any(folder.rglob(path.name)):
        return
    problem = f"shard {shard[0]}/{shard[1]} has {_MISSING}" if shard[1] > 1 else _MISSING
    try:
        write_run(unfinished_run(cell.torch, cell.python, Problem(problem, Kind.NOT_STARTED), device=device), path)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error
    say(f"{path.stem} has no results.")
