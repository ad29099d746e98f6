"""Keeps one test that crashes the interpreter from losing the results of all the other tests.

pytest is started again with that test isolated. The test then has an outcome like any other, and `suggest` can skip it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..._common.text import listed
from ..._core.problems import Kind, Problem
from ..._core.results import Run
from .._command import Finished
from .progress import Selection

_MAX_RESTARTS = 8
CRASHED = "torch_test_utils.Crashed"


def can_restart(finished: Finished, running: Sequence[str], selection: Selection) -> bool:
    """Tell whether one test is to blame for the end of pytest, and there are restarts left."""
    # SIGKILL comes from outside, most often for lack of memory.
    crashed = finished.crash is not None and finished.crash.name != "SIGKILL"
    return crashed and len(running) == 1 and len(selection.isolated) < _MAX_RESTARTS


def with_crashes(result: Run, selection: Selection) -> Run:
    """Record the crashes of the isolated tests as failures, even under a gate: without isolation they end the run."""
    crashes = {
        name: replace(test, outcome="failed", phase="crash")
        for name, test in result.tests.items()
        if selection.isolates(name) and test.cause.error_class == CRASHED
    }
    problems = list(result.problems)
    if survivors := [name for name in selection.isolated if name in result.tests and name not in crashes]:
        text = f"pytest died in {listed(survivors, 3)}, which does not crash alone; check the tests before it"
        problems.append(Problem(text, Kind.CRASH))
    return replace(result, tests=result.tests | crashes, problems=problems)
