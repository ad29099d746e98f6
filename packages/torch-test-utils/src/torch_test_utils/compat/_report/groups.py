"""Groups the failures of many runs by their cause, and finds the warnings that each torch version adds."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..._common.selector import function_of, lineage
from ..._core.causes import first_line, literals_of
from ..._core.results import FAILURES, Result, Run, WarningRecord
from .runs import NO_TORCH, setup_of, version_of


@dataclass
class FailureGroup:
    """Tests that failed with the same error, or that passed although the same marker or registry entry expected a
    failure.
    """

    example: Result
    """The first of the group's results. Its message is shown for the whole group."""
    tests: dict[str, Result] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)
    parameters: dict[str, str] = field(default_factory=dict)
    """The parameter values that distinguish the failing tests, such as ``dtype=float16``.

    All tests in the group have these values, and some other case of the same test functions does not.
    """
    never_pass: bool = False
    """True if several torch versions were tested, and none of these tests passed on any of them."""


@dataclass
class NewWarning:
    category: str
    message: str
    places: Counter[str] = field(default_factory=Counter)
    """How many times the warning was issued from each ``file:line`` of the project."""


def failure_groups(runs: Sequence[Run]) -> list[FailureGroup]:
    """Group the failures and unexpected passes in ``runs`` by cause. The largest group comes first."""
    groups: dict[object, FailureGroup] = {}
    for run in runs:
        for test, result in run.tests.items():
            if result.outcome in (*FAILURES, "xpassed"):
                key = result.cause if result.outcome in FAILURES else tuple(result.gates)
                group = groups.get(key) or groups.setdefault(key, FailureGroup(result))
                group.tests.setdefault(test, result)
                if not group.runs or group.runs[-1] is not run:
                    group.runs.append(run)
    if groups:
        _compare_with_passes(list(groups.values()), runs)
    return sorted(groups.values(), key=lambda group: -len(group.tests))


def _compare_with_passes(groups: list[FailureGroup], runs: Sequence[Run]) -> None:
    """Set ``parameters`` and ``never_pass`` on each of ``groups``, by comparing its tests with the others in
    ``runs``.
    """
    results = {test: result for run in runs for test, result in run.tests.items()}
    passed = {test for run in runs for test, result in run.tests.items() if result.has_passed}
    cases: dict[str, list[dict[str, str]]] = {}
    for test, result in results.items():
        cases.setdefault(function_of(test), []).append(result.parameters or {})
    # A module gets its own result only when it fails to import, so it never appears in `passed`. Instead, we know that
    # it was imported successfully somewhere if any run has tests from it.
    imported = {holder for function in cases for holder in lineage(function)[:-1]}
    is_comparable = len({version_of(run) for run in runs if run.tests}) > 1
    for group in groups:
        group.never_pass = is_comparable and passed.isdisjoint(group.tests) and imported.isdisjoint(group.tests)
        siblings = [case for function in set(map(function_of, group.tests)) for case in cases[function]]
        group.parameters = {
            name: value
            for name, value in (group.example.parameters or {}).items()
            if all((result.parameters or {}).get(name) == value for result in group.tests.values())
            and any(case.get(name, value) != value for case in siblings)
        }


def new_warnings(runs: Sequence[Run]) -> dict[str, list[NewWarning]]:
    """Map each torch version to the warnings that no earlier version issued at the same line of the project.

    ``runs`` must be sorted by torch version.
    """
    found = {}
    known: set[object] = set()
    earlier_setups: set[str] = set()
    recorded = (run for run in runs if run.tests and run.warnings is not None)
    for version, group in itertools.groupby(recorded, version_of):
        own = list(group)
        # Where possible, compare only runs with the same Python, platform and device. Otherwise the warnings of a new
        # Python would be blamed on torch.
        compared = [run for run in own if setup_of(run) in earlier_setups] or own
        new: dict[object, NewWarning] = {}
        for record in (record for run in compared for record in run.warnings or ()):
            if (_kind(record), record.place) not in known:
                warning = new.setdefault(_kind(record), NewWarning(record.category, record.message))
                warning.places[record.place] += record.count
        if new and earlier_setups and version != NO_TORCH:
            found[version] = sorted(new.values(), key=lambda warning: -len(warning.places))
        known |= {(_kind(record), record.place) for run in own for record in run.warnings or ()}
        earlier_setups |= set(map(setup_of, own))
    return found


def _kind(record: WarningRecord) -> object:
    return record.category, literals_of(first_line(record.message))
