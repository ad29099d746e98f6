"""Asks torch-api-check, if it is installed, which torch releases lack a name that the project's code uses."""

from __future__ import annotations

import importlib.util
import json
import re
import shutil
import subprocess
import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..._common.releases import MINORS, OLDEST_TORCH
from ..._common.versions import Ranges, dotted, parse_release
from ..._core.results import LibraryUse
from .scopes import ranges_for

_TIMEOUT = 300


@dataclass(frozen=True)
class Boundary:
    lacking: Ranges
    """The releases that lack the name."""
    advice: str
    """The message that torch-api-check gives for this use."""


def find_boundaries(uses: Collection[LibraryUse]) -> dict[LibraryUse, Boundary]:
    """Return the torch releases that lack the name in each of ``uses``, according to torch-api-check.

    If that tool is not installed or fails, return an empty dictionary. ``suggest`` works without it, only less
    precisely.
    """
    paths = {Path(use.place.rpartition(":")[0]).resolve() for use in uses}
    # The paths come from results files, which are untrusted. Ignore any path outside the project.
    findings = _findings(sorted(path for path in paths if path.is_relative_to(Path.cwd().resolve()) and path.is_file()))
    boundaries = {}
    for use in uses:
        path, _, line = use.place.rpartition(":")
        word = re.compile(rf"\b{re.escape(use.name.rpartition('.')[2])}\b")
        fitting = [each for each in findings if Path(each["path"]) == Path(path) and word.search(each["message"])]
        if fitting and line.isdigit():
            # For a call that spans several lines, Python and torch-api-check may report different lines. Take the
            # nearest.
            nearest = min(fitting, key=lambda each: abs(each["line"] - int(line)))
            lacking = {parse_release(version)[:2] for version in nearest["versions"]}
            inside, outside = ([(*minor, 0) for minor in minors] for minors in (lacking, MINORS.keys() - lacking))
            boundaries[use] = Boundary(ranges_for(inside, outside), nearest["message"])
    return boundaries


def _findings(paths: list[Path]) -> list[dict[str, Any]]:
    if importlib.util.find_spec("torch_api_check"):
        program = [sys.executable, "-m", "torch_api_check"]
    else:
        program = list(filter(None, [shutil.which("torch-api")]))
    if not (program and paths):
        return []
    command = [*program, "check", "--format", "json", "--torch", f">={dotted(OLDEST_TORCH)}", *map(str, paths)]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT, check=False)
        return [each for each in json.loads(done.stdout)["findings"] if each["rule"].startswith("missing-")]
    except (OSError, subprocess.TimeoutExpired, ValueError, KeyError):
        return []
