"""Runs the test in one environment, and tells a result from a run that proves nothing."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..._core.results import MISUSE
from .._command import Finished, run
from .._envs.environment import Environment
from .._errors import CommandError, NoResult, quoted

LOG_VARIABLE = "TORCH_COMPAT_TRIAL_LOG"
CRASH = "torch_test_utils.Crashed"
HANG = "torch_test_utils.Hung"
_WITH = "Give what the test needs with --with or --requirements."

Event = dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    errors: tuple[str, ...] = ()
    """The exception classes as a gate would name them. There are none if the test passed."""
    message: str = ""
    needs_isolation: bool = False
    issue: str | None = None
    """What the test's present gate names."""
    table: str | None = None
    """The heading of that gate in the registry, if it is there."""

    @property
    def failed(self) -> bool:
        return bool(self.errors)

    def __str__(self) -> str:
        first_line = self.message.strip().partition("\n")[0]
        return f"fails ({first_line[:150]})" if self.failed else "passes"


def run_trial(environment: Environment, test: str, arguments: Sequence[str], timeout: float) -> Outcome:
    log = environment.folder / "trial.jsonl"
    log.touch()
    command = [str(environment.python), "-m", "pytest", test, "-p", "torch_test_utils.compat._bisect.plugin"]
    command += ["--torch-ignore-gates", "--runxfail", "--torch-results=", "--color=no", "--tb=short"]
    command += ["-o", f"cache_dir={environment.folder / 'pytest-cache'}", f"--basetemp={environment.folder / 't'}"]
    finished = run([*command, *arguments], environment.variables | {LOG_VARIABLE: str(log)}, timeout, "testing")
    events = [json.loads(line) for line in log.read_text(encoding="utf-8").splitlines() if line.endswith("}")]
    return _outcome(events, finished, timeout)


def _outcome(events: list[Event], finished: Finished, timeout: float) -> Outcome:
    tests = list(dict.fromkeys(event["test"] for event in events if event["event"] == "start"))
    if not tests:
        raise NoResult(_why_nothing_ran(events, finished, timeout))
    if any(event["event"] == "abandoned" for event in events):
        raise NoResult(f"pytest stopped early:{quoted(finished.output)}")

    outcomes: dict[str, Outcome] = {}
    skipped = ""
    for test in tests:
        reports = [event for event in events if event["event"] == "report" and event["test"] == test]
        if failures := [report for report in reports if report["outcome"] == "failed"]:
            outcomes[test] = _failure(failures[0])
        elif not any(report["when"] == "teardown" for report in reports):
            outcomes[test] = _death(finished, timeout)
        elif any(report["when"] == "call" and report["outcome"] == "passed" for report in reports):
            outcomes[test] = Outcome()
        else:
            skipped = max((report["message"] for report in reports), key=len)
    if not outcomes:
        raise NoResult(f"the test was skipped: {skipped}")
    failed = [outcome for outcome in outcomes.values() if outcome.failed]
    if failed and len(failed) < len(outcomes):
        listing = "\n".join(f"{test} {outcome}" for test, outcome in outcomes.items())
        raise CommandError(f"the tests selected do not agree, so name one of them:{quoted(listing)}")
    if not failed and finished.crash:
        failed = [_death(finished, timeout)]  # memory that the test corrupted often shows only at exit

    gate = next((event for event in events if event["event"] == "gate" and event["test"] in outcomes), {})
    return Outcome(
        errors=tuple(dict.fromkeys(error for outcome in failed for error in outcome.errors)),
        message=failed[0].message if failed else "",
        needs_isolation=any(outcome.needs_isolation for outcome in failed),
        issue=gate.get("issue"),
        table=gate.get("table"),
    )


def _why_nothing_ran(events: list[Event], finished: Finished, timeout: float) -> str:
    for event in events:
        if event["event"] == "uncollected" and event["failed"]:
            return f"{event['test']} could not be imported:{quoted(event['message'])}\n  {_WITH}"
    for event in events:
        if event["event"] == "uncollected":
            return f"{event['test']} was skipped: {event['message']}"
    if finished.status is None:
        return f"pytest did not reach the test in {timeout:g} s"
    hint = f"\n  {_WITH}" if "No module named" in finished.output or "unrecognized arg" in finished.output else ""
    return f"pytest ran no test (exit status {finished.status}):{quoted(finished.output)}{hint}"


def _failure(report: Event) -> Outcome:
    error = report["error"]
    if report["when"] == "teardown" or (report["when"] == "setup" and error is None):
        raise NoResult(f"the test's {report['when']} failed:{quoted(report['message'])}")
    if error is None:
        if report["when"] == "call":
            return Outcome(("AssertionError",), report["message"])
        return Outcome((CRASH,), report["message"], needs_isolation=True)  # an xdist worker died
    # That torch itself has lost or gained a module is a result.
    if error["import_of"] is not None and error["import_of"].partition(".")[0] != "torch":
        raise NoResult(f"an import failed in the test:{quoted(report['message'])}\n  {_WITH}")
    if error["kind"] == "pytest.FixtureLookupError":
        raise NoResult(f"a fixture is missing:{quoted(report['message'])}\n  {_WITH}")
    if error["kind"] == MISUSE:
        raise NoResult(f"pytest cannot run the test as it is written:{quoted(report['message'])}")
    return Outcome((error["kind"],), report["message"])


def _death(finished: Finished, timeout: float) -> Outcome:
    """Describe a pytest that ended in the middle of a test."""
    if finished.status is None:
        return Outcome((HANG,), f"still running after {timeout:g} s", needs_isolation=True)
    cause = finished.crash.name if finished.crash else f"exit status {finished.status}"
    if cause == "SIGKILL":
        raise NoResult("pytest was killed (SIGKILL), perhaps for lack of memory")
    return Outcome((CRASH,), f"crashed with {cause}", needs_isolation=True)
