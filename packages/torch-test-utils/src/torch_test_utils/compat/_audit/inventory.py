"""Collects the gates (version-dependent skips and xfails) on a project's tests, and the issues cited in its source."""

from __future__ import annotations

import os
import pickle
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..._common.files import MIB, read_bytes
from ..._common.gate import GITHUB_ISSUE, Gate
from ..._common.registry import Registry
from ..._common.text import shown
from .._cleanup import scratch_folder
from .._command import run
from .._errors import CommandError, quoted

FILE_VARIABLE = "TORCH_COMPAT_INVENTORY"
_OK, _NO_TESTS_COLLECTED = 0, 5  # pytest's exit statuses
_MAX_SOURCE_BYTES = 64 * MIB
_SOURCE_SUFFIXES = (".py", ".pyi", ".pyx", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh")
# The lookbehind keeps the search linear on a long word, such as a line of embedded data.
_CITATION = re.compile(
    rf"github\.com/([\w.-]+/[\w.-]+)/(?:issues|pull)/([0-9]+)|(?<![\w.-]){GITHUB_ISSUE.pattern}", re.ASCII
)


@dataclass(frozen=True)
class Inventory:
    registry: Registry
    tests: dict[Gate, list[str]]
    root: Path
    """pytest's root directory. The file names in the following fields are relative to it."""
    collected: set[str]
    """The files of which pytest collected every test."""
    skipped_modules: list[str]
    test_files: list[str]
    """pytest's ``python_files`` setting: the patterns that the names of test modules match."""
    has_options: bool
    """True if a conftest file adds command-line options. Other values of those might give other tests or markers."""
    generated: set[str]
    """The ids of test functions that a hook or fixture parametrizes. Their cases may depend on command-line options."""


def collect_inventory(pytest_arguments: Sequence[str]) -> Inventory:
    """Run ``pytest --collect-only`` in a subprocess, and return the gates that it finds on the tests.

    Reading the test files would not be enough, since markers can be computed, inherited or added by a conftest file.
    """
    with scratch_folder() as folder:
        file = folder / "inventory.pickle"
        command = [sys.executable, "-m", "pytest", "-p", "torch_test_utils.compat._audit.plugin"]
        command += ["--collect-only", "-qq", "--color=no", "--torch-results=", *pytest_arguments]
        finished = run(command, os.environ | {FILE_VARIABLE: str(file)})
        if finished.status not in (_OK, _NO_TESTS_COLLECTED) or not file.exists():
            raise CommandError(f"pytest could not collect the tests:{quoted(finished.output, 40)}")
        inventory: Inventory = pickle.loads(file.read_bytes())
        return inventory


def find_citations(sources: Sequence[Path], registry: Registry) -> dict[str, list[str]]:
    """Map each GitHub issue that the files in ``sources`` mention to the ``file:line`` of each mention.

    Only issues of pytorch/pytorch, and of repositories that appear in ``registry``, are included.
    """
    repositories = {"pytorch/pytorch", *(issue.partition("#")[0] for issue in registry.entries)}
    places: dict[str, list[str]] = {}
    for path in dict.fromkeys(path for source in sources for path in source_files(source)):
        for number, line in enumerate(read_source(path).split("\n"), start=1):
            for found in _CITATION.finditer(line) if "/" in line else ():
                repository, issue = filter(None, found.groups())
                if repository in repositories:
                    places.setdefault(f"{repository}#{issue}", []).append(f"{shown(path, Path.cwd())}:{number}")
    return places


def read_source(path: Path) -> str:
    try:
        return read_bytes(path, _MAX_SOURCE_BYTES).decode("utf-8", "replace")
    except (OSError, ValueError) as error:
        raise CommandError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error


def source_files(source: Path) -> Iterator[Path]:
    if not source.exists():
        raise CommandError(f"--source: there is no {source}")
    if source.is_file():
        yield source.absolute()
    for parent, folders, files in os.walk(source.absolute()):
        folders[:] = sorted(name for name in folders if not _is_foreign(Path(parent, name)))
        yield from (Path(parent, name) for name in sorted(files) if name.endswith(_SOURCE_SUFFIXES))


def _is_foreign(folder: Path) -> bool:
    """Tell whether ``folder`` is a virtual environment, hidden folder or build output, rather than the project's
    code.
    """
    if (folder / "__init__.py").exists():
        return False
    named = folder.name.startswith(".") or folder.name in ("build", "dist", "node_modules", "site-packages")
    return named or (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()
