"""Explains why pytest ended abnormally, using its exit code, its output and the events that our plugin logged."""

from __future__ import annotations

import re
from dataclasses import replace

from ..._common.text import listed
from ..._core.problems import Kind, Problem
from ..._core.results import Result, Run
from .._command import Finished
from .._errors import one_line
from .progress import Progress

_USAGE_ERROR, _NO_TESTS_COLLECTED = 4, 5  # exit statuses of pytest
# The lines in which pytest says why it gave up: an import error in a conftest file, or a usage error.
_ERROR_LINE = re.compile(r"^(?:E +|ERROR: (?!usage:)|.*(?:pytest|__main__\.py): error: )(.+)", re.MULTILINE)


def concluded(result: Run, finished: Finished, progress: Progress, timeout: float | None) -> Run:
    """Return ``result`` with a `Problem` that explains how pytest ended, if it did not end normally.

    If pytest died before writing its results, the outcomes of the finished tests are recovered from ``progress``.
    """
    has_finished = not result.problem(Kind.NOT_STARTED, Kind.UNFINISHED)
    if not has_finished:
        interrupted = Result(message="was running when pytest ended", phase="interrupted")
        result = replace(result, tests=result.tests | progress.results | dict.fromkeys(progress.running, interrupted))
    kept = result.problems if has_finished else []
    during = f" during {listed(progress.running, 8)}" if progress.running else ""
    if progress.collecting and not has_finished:
        during = f" while it imported {progress.collecting}"

    if finished.status is None:
        problems = [Problem(f"pytest was stopped after {timeout:g} s{during}", Kind.TIMEOUT), *kept]
    elif crash := finished.crash:
        kind = Kind.KILLED if crash.name == "SIGKILL" else Kind.CRASH
        problems = [Problem(f"pytest crashed with {crash.name}{during}", kind, crash.name), *kept]
    elif during and not has_finished:
        status = f"status {finished.status}"
        problems = [Problem(f"pytest exited with {status}{during}", Kind.CRASH, f"exit {status}")]
    elif not result.tests and finished.status not in (0, _NO_TESTS_COLLECTED):
        problems = [_refusal("pytest could not start", finished.output)]
    elif finished.status == _USAGE_ERROR:  # For example, pytest found an invalid marker after collecting the tests.
        problems = [_refusal("pytest refused to run the tests", finished.output)]
    elif finished.status != 0 and result.clean:
        problems = [Problem(f"pytest ended with exit status {finished.status}", Kind.EXIT_STATUS)]
    elif result.problem(Kind.NOT_STARTED):
        problems = [Problem("pytest ran without the torch-test-utils plugin, or ran no session", Kind.NOT_STARTED)]
    else:
        problems = result.problems
    return replace(result, problems=problems)


def _refusal(lead: str, output: str) -> Problem:
    """Build a `Problem` from the error in pytest's ``output``, with ``lead`` as the start of the message.

    We have to parse the output, because an error that happens before our plugin starts is recorded nowhere else.
    """
    lines = _ERROR_LINE.findall(output)
    reason = one_line(lines[-1] if lines else output.strip().rpartition("\n")[2])
    if found := re.search(r"No module named '([\w.]+)'", reason):
        return Problem(f"{lead}: {reason}", Kind.MISSING_MODULE, found[1])
    if found := re.match(r"unrecognized arguments: (.*)", reason):
        return Problem(f"{lead}: {reason}", Kind.UNKNOWN_OPTIONS, found[1])
    return Problem(f"{lead}: {reason}", Kind.PYTEST_ERROR)
