"""Recovers from a test that crashes the interpreter, so that the remaining tests still get results.

pytest is restarted, and this time runs the crashing test in a subprocess. The crash is then reported as an ordinary
failure, and ``torch-compat suggest`` can add a skip for it.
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
    """Tell whether to restart pytest: it crashed while exactly one test was ``running``, and restarts are not used
    up.
    """
    # SIGKILL is not the test's own crash. It comes from outside, usually because memory ran out.
    crashed = finished.crash is not None and finished.crash.name != "SIGKILL"
    return crashed and len(running) == 1 and len(selection.isolated) < _MAX_RESTARTS


def with_crashes(result: Run, selection: Selection) -> Run:
    """Mark each test that crashed in its subprocess as failed, even if an xfail marker expected the crash.

    We isolated these tests only for this run. In a plain pytest run, the crash would end the whole session.
    """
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
