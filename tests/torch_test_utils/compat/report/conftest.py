from pathlib import Path

import pytest

from torch_test_utils._core.build import Build
from torch_test_utils._core.problems import Problem
from torch_test_utils._core.results import Result, Run, write_run


@pytest.fixture
def save(project):
    """Return a function that writes a results file under runs/. `tests` maps names to a `Result` or an outcome."""

    def save(version, tests, *, python="3.11.7", platform="linux", device="cpu", problems=(), warnings=None):
        tests = {name: Result(result) if isinstance(result, str) else result for name, result in tests.items()}
        setup = (python, platform, "x86_64", device, "L4" if device == "cuda" else None)
        path = Path("runs", platform, f"{len(list(Path().rglob('*.json')))}.json")
        write_run(
            Run(version and Build(version), *setup, "2026-01-02", [*map(Problem, problems)], tests, warnings), path
        )
        return path

    return save
