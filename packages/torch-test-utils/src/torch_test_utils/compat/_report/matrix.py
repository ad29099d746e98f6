"""Merges test results into a table of tests by torch version. Other modules render it as Markdown or HTML."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ..._core.results import BAD_OUTCOMES, OUTCOMES, GateRecord, Result, Run
from .groups import FailureGroup, NewWarning, failure_groups, new_warnings
from .runs import NO_TORCH, merged, python_of, setup_of, version_of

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


_FACETS: Sequence[Callable[[Run], str]] = (
    lambda run: run.device,
    lambda run: run.platform,
    python_of,
    lambda run: run.machine,
    lambda run: f"+{run.torch.version.partition('+')[2]}" if run.torch and "+" in run.torch.version else "plain builds",
    setup_of,
)

Cell = list[tuple[Run, Result]]
"""One cell of the report's table: a test's result in each of the pytest runs on one torch version."""


def outcomes_in(cell: Cell) -> tuple[str, ...]:
    present = {result.outcome for _, result in cell}
    return tuple(outcome for outcome in reversed(OUTCOMES) if outcome in present)


@dataclass
class Row:
    test: str
    cells: dict[str, Cell]
    """The test's results by torch version, in order. Versions that lack the test are left out."""
    alike: list[str] = field(default_factory=list)
    """The ids of other parametrized cases of this test that had the same results, and so share this row."""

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
        # Ignore "not run", or an interrupted pytest run would fill the table with every test that it never reached. The
        # report mentions the interruption once instead.
        seen = [outcome for outcome in outcomes if outcome != "not run"]
        return bool(self.gates) or len(seen) > 1 or any(outcome not in ("passed", "skipped") for outcome in seen)

    @cached_property
    def changes(self) -> dict[str, tuple[str, str]]:
        """Map each torch version on which the test's outcome changed to the pair (previous outcome, new outcome)."""
        if len(outcomes_in(self.results)) == 1:
            return {}
        cells = {
            version: kept
            for version, cell in self.cells.items()
            if version != NO_TORCH and (kept := [pair for pair in cell if pair[1].outcome != "not run"])
        }
        changes: dict[str, tuple[str, str]] = {}
        for before, version in zip(cells, list(cells)[1:], strict=False):
            if change := _change(cells[before], cells[version]):
                changes[version] = change
        return changes

    @cached_property
    def differences(self) -> tuple[str, ...]:
        """Notes such as "skipped on windows", for the torch versions on which this test had more than one outcome."""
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
    # Compare only runs with the same Python, platform and device. Otherwise a test that always fails on Windows would
    # seem to break in whichever torch version happened to be tested there.
    earlier = {setup_of(run): result.outcome for run, result in before}
    pairs = [(earlier[setup_of(run)], result.outcome) for run, result in after if setup_of(run) in earlier]
    if not pairs and not set(outcomes_in(before)) & set(outcomes_in(after)):
        pairs = [(outcomes_in(before)[0], outcomes_in(after)[0])]
    return max((pair for pair in pairs if pair[0] != pair[1]), key=lambda pair: OUTCOMES.index(pair[1]), default=None)


def _distinction(results: Cell, outcome: str) -> str | None:
    """Return what sets the runs with ``outcome`` apart from the other ``results``, such as "windows", or None."""
    for facet in _FACETS:
        values = dict.fromkeys(facet(run) for run, result in results if result.outcome == outcome)
        if not any(facet(run) in values for run, result in results if result.outcome != outcome):
            return " and ".join(values)
    return None


@dataclass(frozen=True)
class Matrix:
    """The results of all runs, by test and torch version.

    Each part is computed on first use, so a short summary does not pay for building the rows.
    """

    runs: list[Run]
    """The pytest runs, sorted by torch version."""

    @property
    def clean(self) -> bool:
        return all(run.clean for run in self.runs)

    @cached_property
    def versions(self) -> list[str]:
        return list(dict.fromkeys(map(version_of, self.runs)))

    @cached_property
    def tests(self) -> list[str]:
        return sorted({test for run in self.runs for test in run.tests})

    @cached_property
    def empty_runs(self) -> list[Run]:
        """The runs that ended before they had any result, such as one whose torch did not install."""
        return [run for run in self.runs if run.problems and not run.tests]

    @cached_property
    def empty_versions(self) -> set[str]:
        """The torch versions for which no run produced any test result."""
        return set(map(version_of, self.empty_runs)) - {version_of(run) for run in self.runs if run.tests}

    @cached_property
    def failures(self) -> list[FailureGroup]:
        return failure_groups(self.runs)

    @cached_property
    def warnings(self) -> dict[str, list[NewWarning]]:
        return new_warnings(self.runs)

    @cached_property
    def rows(self) -> list[Row]:
        """The rows of the matrix: failures first, then by the version of the first change, then by name."""
        rows: dict[object, Row] = {}
        columns = [(version_of(run), run) for run in self.runs]
        for test in self.tests:
            row = Row(test, {})
            for version, run in columns:
                if result := run.tests.get(test) or _of_uncollected_module(run, test):
                    row.cells.setdefault(version, []).append((run, result))
            pattern = tuple((id(run), result.outcome) for run, result in row.results)
            # Parametrized cases with the same results share a row. Each failure keeps its own, to show its name and
            # message.
            first = rows.setdefault((test if row.bad else test.partition("[")[0], pattern, row.gates), row)
            if first is not row:
                first.alike.append(test)
        return sorted(rows.values(), key=self._position)

    def outcomes(self, row: Row, version: str) -> tuple[str, ...]:
        """Return the outcomes of the test in ``row`` on a torch ``version``, worst first.

        Empty if it has none there.
        """
        return ("not run",) if version in self.empty_versions else outcomes_in(row.cells.get(version, []))

    def _position(self, row: Row) -> tuple[bool, int, str]:
        first_change = min(map(self.versions.index, row.changes), default=len(self.versions))
        return not (row.bad and row.notable), first_change, row.test


def build_matrix(runs: Iterable[Run]) -> Matrix:
    return Matrix(merged(runs))


def _of_uncollected_module(run: Run, test: str) -> Result | None:
    """Return a stand-in result for ``test`` if its whole module was skipped or failed to import in ``run``.

    In that case pytest reports only the module, and not its tests. Otherwise return None.
    """
    module = run.tests.get(test.partition("::")[0])
    return module and Result("skipped" if module.outcome == "skipped" else "not run", module.message)
