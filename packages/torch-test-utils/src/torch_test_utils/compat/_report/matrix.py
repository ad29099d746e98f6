"""Merges runs into a matrix of tests by torch version. The wording comes later, in Markdown or HTML."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from ..._core.results import BAD_OUTCOMES, OUTCOMES, GateRecord, NotResults, Result, Run, read_run
from ..._core.versions import release_of
from .._errors import CommandError

NO_TORCH = "no torch"
SYMBOLS = {"passed": "✓", "xfailed": "x", "skipped": "s", "failed": "F", "error": "E", "xpassed": "X", "not run": "?"}
WORDS = {
    "passed": "passed",
    "xfailed": "failed as expected",
    "skipped": "skipped",
    "failed": "failed",
    "error": "error",
    "xpassed": "passed unexpectedly",
    "not run": "did not run",
}


def load_runs(paths: Iterable[Path]) -> list[Run]:
    """Read files and folders. Other programs' JSON in a folder is passed over, but a damaged file never is."""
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
                if not (isinstance(error, NotResults) and path.is_dir()):
                    raise CommandError(f"cannot read {file}: {error}") from error
        if not found:
            raise CommandError(
                f"there are no results in {path}; write some with pytest --torch-results={path}/RUN.json"
            )
    return list(runs.values())


def version_of(run: Run) -> str:
    """Name a run's column. Builds of one release share it."""
    return run.torch.version.partition("+")[0] if run.torch else NO_TORCH


def setup_of(run: Run) -> str:
    return f"{_python_of(run)}, {run.platform}, {run.device}"


def _python_of(run: Run) -> str:
    return "Python " + ".".join(run.python.split(".")[:2])


def name_of(run: Run) -> str:
    return f"{f'torch {run.torch.version}' if run.torch else NO_TORCH}, {setup_of(run)}"


def devices_of(run: Run) -> dict[str, int]:
    """Count the tests that asked for a device and ran on it."""
    devices = [result.device for result in run.tests.values() if result.device]
    return {device: devices.count(device) for device in sorted(set(devices))}


_FACETS: Sequence[Callable[[Run], str]] = (
    lambda run: run.device,
    lambda run: run.platform,
    _python_of,
    lambda run: run.machine,
    lambda run: f"+{run.torch.version.partition('+')[2]}" if run.torch and "+" in run.torch.version else "plain builds",
    setup_of,
)

Cell = list[tuple[Run, Result]]
"""A test's results on one torch version."""


def outcomes_in(cell: Cell) -> tuple[str, ...]:
    present = {result.outcome for _, result in cell}
    return tuple(outcome for outcome in reversed(OUTCOMES) if outcome in present)


@dataclass
class Row:
    test: str
    cells: dict[str, Cell]
    """By version, in order; only the versions that have the test."""
    alike: list[str] = field(default_factory=list)
    """Other parameters of the same test, with the same results."""

    @property
    def results(self) -> Cell:
        return [pair for cell in self.cells.values() for pair in cell]

    @cached_property
    def gates(self) -> tuple[GateRecord, ...]:
        return tuple(dict.fromkeys(gate for _, result in self.results for gate in result.gates))

    @cached_property
    def bad(self) -> bool:
        return any(outcome in BAD_OUTCOMES for outcome in outcomes_in(self.results))

    @cached_property
    def notable(self) -> bool:
        outcomes = outcomes_in(self.results)
        # What an interrupted run did not get to is told once, with that run.
        seen = [outcome for outcome in outcomes if outcome != "not run"]
        return bool(self.gates) or len(seen) > 1 or any(outcome not in ("passed", "skipped") for outcome in seen)

    @cached_property
    def changes(self) -> dict[str, tuple[str, str]]:
        """Map each version that differs from the one before to the outcomes before and after."""
        cells = {
            version: kept
            for version, cell in self.cells.items()
            if version != NO_TORCH and (kept := [pair for pair in cell if pair[1].outcome != "not run"])
        }
        changes = {}
        for before, version in zip(cells, list(cells)[1:], strict=False):
            if change := _change(cells[before], cells[version]):
                changes[version] = change
        return changes

    @cached_property
    def differences(self) -> tuple[str, ...]:
        """Say what sets the runs apart where one version has several outcomes, as in "skipped on windows"."""
        mixed = {version: cell for version, cell in self.cells.items() if len(outcomes_in(cell)) > 1}
        notes = []
        for outcome in reversed(OUTCOMES):
            versions = [version for version, cell in mixed.items() if outcome in outcomes_in(cell)]
            if outcome == "passed" or not versions:
                continue
            where = _distinction(self.results, outcome)
            if where is None:
                where = (
                    _distinction([pair for version in versions for pair in mixed[version]], outcome) or "some setups"
                )
                where += f" with {', '.join(versions)}" if len(versions) <= 3 else f" with {len(versions)} versions"
            notes.append(f"{WORDS[outcome]} on {where}")
        return tuple(notes)


def _change(before: Cell, after: Cell) -> tuple[str, str] | None:
    # Compare like with like, or the one version that was also run on Windows would look like a change.
    earlier = {setup_of(run): result.outcome for run, result in before}
    pairs = [(earlier[setup_of(run)], result.outcome) for run, result in after if setup_of(run) in earlier]
    if not pairs and not set(outcomes_in(before)) & set(outcomes_in(after)):
        pairs = [(outcomes_in(before)[0], outcomes_in(after)[0])]
    return max((pair for pair in pairs if pair[0] != pair[1]), key=lambda pair: OUTCOMES.index(pair[1]), default=None)


def _distinction(results: Cell, outcome: str) -> str | None:
    """Name what the runs with this outcome have that no other run has."""
    for facet in _FACETS:
        values = dict.fromkeys(facet(run) for run, result in results if result.outcome == outcome)
        if not any(facet(run) in values for run, result in results if result.outcome != outcome):
            return " and ".join(values)
    return None


@dataclass(frozen=True)
class Matrix:
    runs: list[Run]
    versions: list[str]
    rows: list[Row]
    """Failures first, then by the version of the first change, then by name."""
    test_count: int

    @property
    def clean(self) -> bool:
        return all(run.clean for run in self.runs)


def build_matrix(runs: Iterable[Run]) -> Matrix:
    merged = sorted(_merged(runs), key=_order)
    tests = sorted({test for run in merged for test in run.tests})
    rows: dict[object, Row] = {}
    for test in tests:
        row = Row(test, {})
        for run in merged:
            if result := run.tests.get(test) or _of_uncollected_module(run, test):
                row.cells.setdefault(version_of(run), []).append((run, result))
        pattern = tuple((id(run), result.outcome) for run, result in row.results)
        # Failures keep a row each, for their names and messages.
        first = rows.setdefault((test if row.bad else test.partition("[")[0], pattern, row.gates), row)
        if first is not row:
            first.alike.append(test)
    versions = list(dict.fromkeys(map(version_of, merged)))

    def position(row: Row) -> tuple[bool, int, str]:
        return not (row.bad and row.notable), min(map(versions.index, row.changes), default=len(versions)), row.test

    return Matrix(merged, versions, sorted(rows.values(), key=position), len(tests))


def _of_uncollected_module(run: Run, test: str) -> Result | None:
    """A module that was skipped or did not import stands in the results in place of its tests."""
    module = run.tests.get(test.partition("::")[0])
    return module and Result("skipped" if module.outcome == "skipped" else "not run", module.message)


def _merged(runs: Iterable[Run]) -> list[Run]:
    """Join the runs of one setup, such as shards. Where they overlap, the worse outcome stands."""
    merged: dict[object, Run] = {}
    for run in runs:
        key = (run.torch, run.python, run.platform, run.machine, run.device, run.gpu)
        whole = merged.setdefault(key, replace(run, problems=[], tests={}))
        whole.problems += [problem for problem in run.problems if problem not in whole.problems]
        for test, result in run.tests.items():
            whole.tests[test] = max(whole.tests.get(test, result), result, key=lambda r: OUTCOMES.index(r.outcome))
    return list(merged.values())


def _order(run: Run) -> tuple[object, ...]:
    version = version_of(run)
    try:
        release = release_of(version)
    except ValueError:
        release = ()
    is_final = not re.search(r"[0-9]\.?(dev|a|b|rc)", version)
    python = [int(number) for number in re.findall(r"[0-9]+", run.python)]
    return (not release, release, is_final, version, python, run.platform, run.machine, run.device, name_of(run))
