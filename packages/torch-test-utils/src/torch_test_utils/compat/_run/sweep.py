"""Runs the test jobs one after another.

It continues after a failure, and can reuse the results of an earlier command.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from ..._common.text import shown
from ..._core.results import OUTCOMES, Result, Run, read_run
from .._cleanup import scratch_folder
from .._command import say
from .._errors import NoResult
from .job import Job
from .repeats import failing_functions, flaky_functions, not_yet_repeated
from .state import State


def sweep(jobs: Sequence[Job], state: State, *, fresh: bool = False, skip_passed: bool = False) -> list[Run]:
    """Run ``jobs``, and return the results of each.

    If the previous command was interrupted, the jobs that it finished are not run again, unless ``fresh`` is set. With
    ``skip_passed``, any job whose last results were clean is also skipped, if nothing has changed since.
    """
    if state.changed and not fresh:
        say(f"The last run was interrupted, but {state.changed} has changed since, so this one starts afresh.")
    shared: dict[str, Result] = {}
    earlier = {job.name: None if fresh else _earlier_run(job, state, skip_passed, shared) for job in jobs}
    for name, result in earlier.items():
        if result is None:
            state.forget(name)
    runs: list[Run] = []
    for number, job in enumerate(jobs, start=1):
        heading = f"[{number}/{len(jobs)}] {job.cell}"
        if result := earlier[job.name]:
            say(
                f"{heading}: {'passed' if result.clean else 'ran'} earlier, and nothing has changed ({_totals(result)})"
            )
        else:
            say(heading)
            suspects = {function for run in runs if job.repeats for function in failing_functions(run)}
            result = _run(job, state, shared, suspects)
        runs.append(result)
    # A test that proved flaky in a later job may have passed only by luck in an earlier one, so repeat it there too.
    flaky = {function for run in runs if jobs[0].repeats for function in flaky_functions(run)}
    for index, job in enumerate(jobs):
        if flaky and (functions := not_yet_repeated(runs[index], flaky)):
            say(f"{job.cell}, for the tests that proved flaky in another cell")
            runs[index] = _repeat(job, runs[index], functions, state)
    state.interrupted = [name for name in state.interrupted if name not in earlier]
    return runs


def _earlier_run(job: Job, state: State, skip_passed: bool, shared: dict[str, Result]) -> Run | None:
    resumable = job.name in state.interrupted
    if not (resumable or skip_passed) or not state.is_done(job):
        return None
    try:
        result = read_run(job.results, shared)
    except (OSError, ValueError):
        return None
    return result if resumable or result.clean else None


@contextlib.contextmanager
def _recorded_scratch(state: State) -> Iterator[Path]:
    with scratch_folder() as scratch:
        state.scratch = str(scratch)
        state.save()
        yield scratch


def _repeat(job: Job, result: Run, functions: Collection[str], state: State) -> Run:
    with _recorded_scratch(state) as scratch:
        try:
            result = job.repeat(result, functions, scratch)
        except NoResult as problem:
            say(f"  {problem}")
    state.record(job)
    return result


def _run(job: Job, state: State, shared: dict[str, Result], suspects: Collection[str]) -> Run:
    started = time.monotonic()
    with _recorded_scratch(state) as scratch:
        try:
            result = job.run(scratch, shared, suspects)
        except NoResult as problem:
            say(f"  {problem}")
            state.record(job, is_final=False)  # the cause may be temporary, such as a network failure
            return read_run(job.results)
        state.record(job)
        state.interrupted.append(job.name)
        state.accept_outputs()
        state.save()
    log = "" if result.clean else f"; see {shown(job.log, Path.cwd())}"
    version = f"{result.torch.version}: " if result.torch and result.tests else ""
    say(f"  {version}{_totals(result)} ({time.monotonic() - started:.0f} s){log}")
    return result


def _totals(result: Run) -> str:
    totals = result.totals
    counts = [f"{totals[outcome]:,} {outcome}" for outcome in reversed(OUTCOMES) if totals[outcome]]
    return ", ".join(counts) or (result.problems[-1] if result.problems else "no tests")
