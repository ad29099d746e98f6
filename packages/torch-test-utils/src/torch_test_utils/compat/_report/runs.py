"""Loads results files, merges the shards of a test run, and formats the names of runs for reports."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ..._common.text import natural_key
from ..._common.versions import release_of
from ..._core.results import OUTCOMES, NotResults, Result, Run, is_own_file, read_run
from .._command import say
from .._errors import CommandError

_NAMED_BY_RUN = re.compile(r"torch-.+-py3\.[0-9]+.*\.json")
NO_TORCH = "no torch"


def load_runs(paths: Iterable[Path]) -> list[Run]:
    return list(load_files(paths).values())


def load_files(paths: Iterable[Path]) -> dict[Path, Run]:
    """Read the results files at ``paths``, searching any folders for ``*.json``.

    In a folder, JSON files that other programs wrote are skipped. A damaged results file always raises CommandError.
    """
    runs: dict[Path, Run] = {}
    shared: dict[str, Result] = {}
    for path in paths:
        if not path.exists():
            raise CommandError(f"there is no {path}")
        found = False
        for file in sorted(file for file in path.rglob("*.json") if file.is_file()) if path.is_dir() else [path]:
            try:
                runs[file.resolve()] = read_run(file, shared)
                found = True
            except (OSError, ValueError) as error:
                is_named_by_run = _NAMED_BY_RUN.fullmatch(file.name)
                if not path.is_dir() or is_own_file(file) or (is_named_by_run and not isinstance(error, NotResults)):
                    raise CommandError(f"cannot read {file}: {error}") from error
                if not isinstance(error, NotResults):
                    say(f"Passed over {file}, which is no results file.")
        if not found:
            raise CommandError(
                f"there are no results in {path}; write some with pytest --torch-results={path}/RUN.json"
            )
    return runs


def version_of(run: Run) -> str:
    """Return the torch version of ``run`` without a suffix such as ``+cpu``, so that all builds share a report
    column.
    """
    return run.torch.version.partition("+")[0] if run.torch else NO_TORCH


def setup_of(run: Run) -> str:
    return f"{python_of(run)}, {run.platform}, {run.device}"


def python_of(run: Run) -> str:
    return "Python " + ".".join(run.python.split(".")[:2])


def name_of(run: Run) -> str:
    return f"{f'torch {run.torch.version}' if run.torch else NO_TORCH}, {setup_of(run)}"


def devices_of(run: Run) -> dict[str, int]:
    """Count, for each device, the tests in ``run`` that asked for a device and ran on that one."""
    return Counter(result.device for result in run.tests.values() if result.device)


def merged(runs: Iterable[Run]) -> list[Run]:
    """Merge the ``runs`` that have the same torch build, Python, platform and hardware, such as shards, and sort them.

    If several of the merged runs have the same test, its worst outcome is kept.
    """
    joined: dict[object, Run] = {}
    for run in runs:
        key = (run.torch, run.python, run.platform, run.machine, run.device, run.gpu)
        whole = joined.setdefault(key, replace(run, problems=[], tests={}, warnings=None))
        whole.problems += [problem for problem in run.problems if problem not in whole.problems]
        if run.warnings is not None:
            whole.warnings = [*(whole.warnings or ()), *run.warnings]
        overlap = {test: whole.tests[test] for test in whole.tests.keys() & run.tests.keys()}
        whole.tests |= run.tests
        for test, earlier in overlap.items():
            whole.tests[test] = max(earlier, run.tests[test], key=lambda result: OUTCOMES.index(result.outcome))
    return sorted(joined.values(), key=_order)


def _order(run: Run) -> tuple[object, ...]:
    version = version_of(run)
    try:
        release = release_of(version)
    except ValueError:
        release = ()
    is_final = not re.search(r"[0-9]\.?(dev|a|b|rc)", version)
    python = natural_key(run.python)
    return (not release, release, is_final, version, python, run.platform, run.machine, run.device, name_of(run))
