"""Reads the test's outcome from the results of one release, and tells an outcome from a run that proves nothing."""

from __future__ import annotations

from dataclasses import dataclass

from ..._core.problems import Kind
from ..._core.results import FAILURES, MISUSE, Result, Run
from .._errors import CommandError, NoResult, quoted
from .._project.settings import TABLE
from .._run.crashes import CRASHED
from .._run.progress import Notes

HUNG = "torch_test_utils.Hung"
_WITH = f"To install what the test needs, give --with NAME or set requirements below [{TABLE}]"


@dataclass(frozen=True)
class Outcome:
    errors: tuple[str, ...] = ()
    """The exception classes as a gate would name them. There are none if the test passed."""
    message: str = ""
    needs_isolation: bool = False
    issue: str | None = None
    """The issue that the test's present gate names, if it has a gate."""
    table: str | None = None
    """The TOML heading of the test's present gate, if that gate is in the registry."""

    @property
    def failed(self) -> bool:
        return bool(self.errors)

    def __str__(self) -> str:
        first_line = self.message.strip().partition("\n")[0]
        return f"fails ({first_line[:150]})" if self.failed else "passes"


def outcome_of(run: Run, notes: Notes) -> Outcome:
    """Judge the selected tests together.

    Raises:
        NoResult: the run says nothing about the test.
        CommandError: several tests were selected and they disagree, or the wrong torch or project was imported.
    """
    if problem := run.problem(Kind.WRONG_IMPORT):
        raise CommandError(problem)
    if problem := run.problem(Kind.KILLED):
        raise NoResult(f"{problem}, perhaps for lack of memory")
    if run.problem(Kind.INTERRUPTED):
        raise NoResult("pytest stopped early")
    outcomes = {name: outcome for name, test in run.tests.items() if (outcome := _of_test(test, run))}
    if not outcomes:
        raise _why_nothing_ran(run)
    failed = [outcome for outcome in outcomes.values() if outcome.failed]
    if failed and len(failed) < len(outcomes):
        listing = "\n".join(f"{test} {outcome}" for test, outcome in outcomes.items())
        raise CommandError(f"the tests selected do not agree, so name one of them:{quoted(listing)}")
    if not failed and run.problem(Kind.CRASH):
        failed = [_death(run)]  # memory that the test corrupted often shows only at exit

    issue, table = next((notes.gates[name] for name in outcomes if name in notes.gates), (None, None))
    return Outcome(
        errors=tuple(dict.fromkeys(error for outcome in failed for error in outcome.errors)),
        message=failed[0].message if failed else "",
        needs_isolation=any(outcome.needs_isolation for outcome in failed),
        issue=issue,
        table=table,
    )


def _of_test(test: Result, run: Run) -> Outcome | None:
    if test.phase == "interrupted":
        return _death(run)
    if test.phase == "crash":
        return Outcome((CRASHED,), test.message, needs_isolation=True)
    if test.outcome == "passed":
        return Outcome()
    if test.outcome not in FAILURES or test.phase == "collect":
        return None
    if test.phase == "teardown":
        raise NoResult("the test's teardown failed", test.message)
    # A missing module of torch counts as a failure of the test. Any other missing module is a fault of the environment,
    # and says nothing about this release.
    if test.missing_module and test.missing_module.partition(".")[0] != "torch":
        raise NoResult("an import failed in the test", f"{test.message}\n{_WITH}")
    kind = test.cause.error_class
    if kind == "pytest.FixtureLookupError":
        raise NoResult("a fixture is missing", f"{test.message}\n{_WITH}")
    if kind == MISUSE:
        raise NoResult("pytest cannot run the test as it is written", test.message)
    return Outcome((kind or "AssertionError",), test.message)


def _death(run: Run) -> Outcome:
    """Return the outcome for a pytest process that crashed or timed out in the middle of a test."""
    if problem := run.problem(Kind.TIMEOUT):
        return Outcome((HUNG,), problem, needs_isolation=True)
    return Outcome((CRASHED,), run.problem(Kind.CRASH) or "", needs_isolation=True)


def _why_nothing_ran(run: Run) -> NoResult:
    for name, test in run.tests.items():
        if test.outcome in FAILURES:
            return NoResult(f"{name} could not be imported", f"{test.message}\n{_WITH}")
    if skipped := [test for test in run.tests.values() if test.outcome == "skipped"]:
        return NoResult(f"the test was skipped: {skipped[0].message}")
    hint = [_WITH] if run.problem(Kind.MISSING_MODULE, Kind.UNKNOWN_OPTIONS) else []
    return NoResult("pytest ran no test", "\n".join([*run.problems, *hint]))
