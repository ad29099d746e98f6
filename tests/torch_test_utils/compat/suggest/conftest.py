from pathlib import Path

import pytest

from torch_test_utils._common.registry import load_registry
from torch_test_utils._core.build import Build
from torch_test_utils._core.results import Result, Run, write_run


@pytest.fixture
def save(project):
    """Return a function that writes a results file. `tests` maps names to a `Result`, outcome or failure message."""

    def result(value):
        if isinstance(value, Result):
            return value
        return Result(value) if value in ("passed", "skipped", "not run") else Result("failed", value)

    def save(version, tests, *, python="3.11.7", platform="linux", device="cpu", name=None, **members):
        tests = {test: result(value) for test, value in tests.items()}
        run = Run(Build(version), python, platform, "x86_64", device, None, "2025-01-02", [], tests, **members)
        write_run(run, Path("results", f"{name or f'{version}-{python}-{platform}-{device}'}.json"))

    return save


@pytest.fixture
def suggest(torch_compat):
    """Run `suggest --write`, check that a second run changes nothing, and return the output and the gates."""

    def suggest(*arguments):
        status, out, err = torch_compat("suggest", "results", "--write", *arguments)
        assert (status, err) == (0, "")
        path = Path("upstream-issues.toml")
        if not path.exists():
            return out, []
        written = path.read_bytes()
        again = torch_compat("suggest", "results", "--write")[1]
        assert "Nothing to change" in again, again
        assert path.read_bytes() == written
        return out, load_registry(path, path.name).gates

    return suggest
