"""What a run of the test suite installs and how it calls pytest. Shared by the matrix and the compatibility sweep."""

import sys
from collections.abc import Sequence
from pathlib import Path

from common.releases import is_release
from tools.workspace import ROOT, Package

TORCH_FREE_TESTS = ("tests/common", "tests/tools", "tests/torch_api_check", "tests/torch_test_utils/compat")
"""These do not depend on the torch version, so they run once, in `nox -s packaging`."""

# One thread per xdist worker. Bytecode must be written, or each subprocess test compiles torch again.
VARIABLES = {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}
_XDIST = ("--numprocesses=logical", "--maxprocesses=8", "--dist=loadfile")
PYTEST = ("-m", "pytest", *_XDIST)
_SUITE_OPTIONS = (*_XDIST, *(f"--ignore={folder}" for folder in TORCH_FREE_TESTS))


def requirements(name: str) -> list[str]:
    return ["-r", str(ROOT / "tools" / "requirements" / f"{name}.txt")]


def package_arguments(packages: Sequence[Package], wheels: Path | None = None) -> list[str]:
    """uv arguments that install each package afresh: from its wheel in `wheels` if it has one, else newly built."""
    arguments = []
    for package in packages:
        built = sorted(wheels.glob(f"{package.file_prefix}-*.whl")) if wheels else []
        # A dirty tree keeps its version while its code changes.
        arguments += [f"--reinstall-package={package.name}", *map(str, built or [package.path])]
    return arguments


def pytest_arguments(extra: Sequence[str]) -> list[str]:
    return ["-m", "pytest", *_SUITE_OPTIONS, *extra]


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
        # Only a run of every minor may write the page, so that a gap cannot look like a pass.
        options += [*(f"--torch={minor}" for minor in minors), "--markdown=docs/compatibility.md"]
    options += ["--skip-passed"] * ("--fresh" not in options)
    options += [f"--python={python}", *(f"--with={package.path}" for package in packages)]
    return [*options, "--", *_SUITE_OPTIONS, *given[cut + 1 :]]


def check_torch(wanted: str) -> None:
    """Exit unless the torch that this interpreter imports is of the wanted minor version, or "nightly"."""
    import torch

    found = str(torch.__version__)
    if not is_release(found, wanted):
        sys.exit(
            f"error: asked for torch {wanted}, but {torch.__file__} is {found}. "
            "Unset PYTHONPATH and any uv override, and run again without reusing the environment."
        )


if __name__ == "__main__":
    check_torch(sys.argv[1])
