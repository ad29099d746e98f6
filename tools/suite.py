"""Builds the install and pytest arguments for the nox sessions that run tests, such as `tests` and `compat`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from common.releases import is_release
from tools.workspace import ROOT, Package

TORCH_FREE_TESTS = (
    "tests/torch_test_utils/compat",
    "tests/tools",
    "tests/sure_release",
    "tests/common",
    "tests/torch_api_check",
)
"""Tests that do not depend on the torch version, so they run once, in `nox -s packaging`.

The folders run in this order. The longest tests come first, so that no xdist worker starts a long test when the
other workers are nearly done.
"""

SKIP_TORCH_FREE = "--skip-torch-free"
_PYTHON_DEPENDENT_TESTS = (
    *(f"frontend_hooks/test_{name}.py" for name in ("against_a_model", "calls", "capture", "changes_during_calls")),
    *(f"frontend_hooks/test_{name}.py" for name in ("copies", "many_hooks", "methods", "objects", "other_patches")),
    "torch_test_utils/core",
    *(f"torch_test_utils/gates/test_{name}.py" for name in ("conditions", "registry", "selectors")),
    "torch_test_utils/isolation",
    *(f"torch_test_utils/processes/test_{name}.py" for name in ("api", "crash_names", "descendants", "exit", "tree")),
)
"""Tests that depend on the Python version but not on torch. `--skip-torch-free` and `nox -s compat` leave them out."""

# Use one thread per xdist worker. Allow .pyc files, or each test that starts a subprocess compiles torch's sources
# again.
VARIABLES = {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}
_XDIST = ("--numprocesses=logical", "--maxprocesses=8", "--dist=loadfile")
_SUITE_OPTIONS = (*_XDIST, *(f"--ignore={folder}" for folder in TORCH_FREE_TESTS))
_ONLY_TORCH_DEPENDENT = tuple(f"--ignore=tests/{name}" for name in _PYTHON_DEPENDENT_TESTS)


def requirements(name: str) -> list[str]:
    return ["-r", str(ROOT / "tools" / "requirements" / f"{name}.txt")]


def wheel_of(package: Package, folder: Path) -> Path | None:
    """Return the newest wheel of `package` in `folder`, or None if there is none."""
    return max(folder.glob(f"{package.file_prefix}-*.whl"), key=lambda wheel: wheel.stat().st_mtime, default=None)


def pytest_arguments(extra: Sequence[str]) -> list[str]:
    skipped = _ONLY_TORCH_DEPENDENT if SKIP_TORCH_FREE in extra else ()
    return ["-m", "pytest", *_SUITE_OPTIONS, *skipped, *(word for word in extra if word != SKIP_TORCH_FREE)]


def packaging_arguments(extra: Sequence[str]) -> list[str]:
    return ["-m", "pytest", *_XDIST, "--no-loadscope-reorder", "-o", f"testpaths={' '.join(TORCH_FREE_TESTS)}", *extra]


def compat_arguments(
    given: Sequence[str], python: str, minors: Sequence[str], packages: Sequence[Package]
) -> list[str]:
    """Turn the arguments of `nox -s compat` into those of `torch-compat run`. A bare `2.4` means `--torch=2.4`."""
    cut = given.index("--") if "--" in given else len(given)
    options = [
        f"--torch={word}" if word in minors and previous not in ("--torch", "--timeout") else word
        for previous, word in zip(["", *given], given[:cut], strict=False)
    ]
    if not any(word.startswith("--torch") for word in options):
        # Only a run of every minor may write docs/compatibility.md, so that an untested minor cannot look like a pass.
        options += [*(f"--torch={minor}" for minor in minors), "--markdown=docs/compatibility.md"]
    options += ["--skip-passed"] * ("--fresh" not in options)
    options += [f"--python={python}", *(f"--with={package.path}" for package in packages)]
    return [*options, "--", *_SUITE_OPTIONS, *_ONLY_TORCH_DEPENDENT, *given[cut + 1 :]]


def check_torch(wanted: str) -> None:
    """Exit unless the installed torch matches `wanted`, which is a minor version or "nightly"."""
    import torch

    found = str(torch.__version__)
    if not is_release(found, wanted):
        sys.exit(
            f"error: asked for torch {wanted}, but {torch.__file__} is {found}. "
            "Unset PYTHONPATH and any uv override, and run again without reusing the environment."
        )


if __name__ == "__main__":
    check_torch(sys.argv[1])
