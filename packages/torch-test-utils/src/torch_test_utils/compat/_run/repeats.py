"""Runs failing tests again, so that the results can show which of them fail only by chance."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from ..._common.selector import function_of
from ..._common.text import counted
from ..._core.problems import Kind
from ..._core.results import FAILURES, OUTCOMES, Result, Run
from .._command import say
from .progress import Selection
from .tester import Tester


def failing_functions(result: Run) -> set[str]:
    """Return the test functions that failed or passed unexpectedly in ``result``, and so are worth repeating.

    Crashes are left out, because ``suggest`` skips a crashing test whether it crashes always or only sometimes.
    """
    return {
        function_of(name)
        for name, test in result.tests.items()
        if test.outcome in (*FAILURES, "xpassed") and test.phase not in ("collect", "crash")
    }


def flaky_functions(result: Run) -> set[str]:
    return {function_of(name) for name, test in result.tests.items() if test.is_flaky}


def not_yet_repeated(result: Run, functions: Collection[str]) -> set[str]:
    """Return those of ``functions`` that ran exactly once in ``result``. Return none if pytest did not finish."""
    if any(problem.kind is not Kind.COLLECTION for problem in result.problems):
        return set()
    return {function_of(name) for name, test in result.tests.items() if _can_repeat(test)}.intersection(functions)


def _can_repeat(test: Result) -> bool:
    return test.repeats is None and test.outcome != "skipped" and test.phase not in ("collect", "crash")


def repeated(tester: Tester, result: Run, functions: Collection[str], times: int) -> Run:
    """Run all cases of the test ``functions`` another ``times`` times, each time in a new pytest process.

    Return ``result`` with each test's worst outcome, and its other outcomes in `Result.repeats`.
    """
    seen = {name: [test] for name, test in result.tests.items() if function_of(name) in functions and _can_repeat(test)}
    say(f"  running {counted(len(seen), 'test')} again, {counted(times, 'time')}")
    for _ in range(times):
        again = tester.run(Selection(tests=sorted(seen)), tester.scratch / "cache-of-repeats")
        for name in seen.keys() & again.tests.keys():
            if again.tests[name].outcome not in ("not run", "skipped"):
                seen[name].append(again.tests[name])
        if problem := next((each for each in again.problems if each.kind is not Kind.COLLECTION), None):
            say(f"  the repeats end here: {problem}")
            break
    tests = dict(result.tests)
    for name, outcomes in seen.items():
        worst, *others = sorted(_distinct(outcomes), key=lambda test: -OUTCOMES.index(test.outcome))
        tests[name] = replace(worst, repeats=others)
    return replace(result, tests=tests)


def _distinct(outcomes: list[Result]) -> Iterator[Result]:
    first: dict[object, Result] = {}
    for test in outcomes:
        first.setdefault((test.outcome, test.cause), test)
    return iter(first.values())
