"""Lists the jobs of the GitHub workflows, and decides whether a workflow run passed."""

import json
from collections.abc import Mapping
from typing import TypedDict

from tools.errors import ToolError
from tools.matrix import Matrix, session_name

LINUX = "ubuntu-latest"
OTHER_RUNNERS = ("macos-latest", "windows-latest")
# A run still passes if these jobs are skipped. `cuda` is skipped without a CUDA runner, and for a fork's pull request.
OPTIONAL_JOBS = ("cuda",)


class Job(TypedDict):
    session: str
    python: str
    runner: str
    slug: str
    """A name for the job that is unique within its list, and safe to use in a file name."""


def job_lists(matrix: Matrix) -> dict[str, list[Job]]:
    """Return the `strategy.matrix.include` list for each matrix job in the workflows."""

    def job(python: str, torch: str, runner: str = LINUX) -> Job:
        session = "nightly" if torch == "nightly" else session_name(python, torch)
        return Job(session=session, python=python, runner=runner, slug=f"{runner}-{python}-{torch}")

    python = matrix.ci_python
    minors = [minor.version for minor in matrix.minors_for(python)]
    pairs = [job(each, minor.version) for minor in matrix.ci_minors for each in minor.pythons]
    # A torch minor that has no wheels for `ci_python` runs on the oldest Python that it has wheels for.
    daily = [
        job(python if each.version in minors else each.pythons[0], each.version) for each in matrix.minors.values()
    ]
    return {
        "cpu": [*pairs, *(job(python, minors[-1], runner) for runner in OTHER_RUNNERS)],
        "cuda": [job(python, torch, "cuda") for torch in (minors[0], minors[-1])],
        "upstream": [*daily, job(matrix.minors[list(matrix.minors)[-1]].pythons[0], "nightly")],
        "release": [job(python, torch) for torch in (minors[0], minors[-1])],
    }


def step_outputs(matrix: Matrix) -> str:
    """Return the job lists as `name=JSON` lines, the format of GitHub's $GITHUB_OUTPUT file."""
    return "".join(f"{name}={json.dumps(jobs)}\n" for name, jobs in job_lists(matrix).items())


def require_success(needs: Mapping[str, Mapping[str, object]]) -> None:
    """Raise unless each job in a workflow's `needs` context passed, or is optional and was skipped.

    GitHub's branch protection is not enough for this, because it counts a skipped required check as passed.
    """
    if not needs:
        raise ToolError("There are no job results. Pass `toJSON(needs)` in the NEEDS variable.")
    bad = [
        f"{name} ({job['result']})"
        for name, job in needs.items()
        if job["result"] != "success" and not (job["result"] == "skipped" and name in OPTIONAL_JOBS)
    ]
    if bad:
        raise ToolError(f"These jobs did not pass: {', '.join(bad)}")
