"""Decides from pytest's results on one torch release whether the bisected test passed, failed or gave no answer."""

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
    """The names of the exception classes that the test raised, as ``raises=`` would spell them. Empty if it passed."""
    message: str = ""
    needs_isolation: bool = False
    issue: str | None = None
    """The issue named by the test's existing version marker, if it has one."""
    table: str | None = None
    """The TOML table heading of the test's existing entry in the registry file, if it has one."""

    @property
    def failed(self) -> bool:
        return bool(self.errors)

    def __str__(self) -> str:
        first_line = self.message.strip().partition("\n")[0]
        return f"fails ({first_line[:150]})" if self.failed else "passes"


def outcome_of(run: Run, notes: Notes) -> Outcome:
    """Return a single `Outcome` for all the tests in ``run``, such as the parametrized cases of one function.

    Raises:
        NoResult: The test neither passed nor failed, for example because it was skipped.
        CommandError: Some of the tests passed and others failed, or the wrong torch or project was imported.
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
        # The tests passed but pytest crashed. Count that as a failure, since memory corruption often shows only at
        # exit.
        failed = [_death(run)]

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
    # If a torch submodule is missing, the test really fails on this release. If any other module is missing, the
    # environment is incomplete, and we learn nothing about the release.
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
