"""Reads the options that ``run``, ``bisect`` and ``suggest --narrow`` share."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path

from ..._common.project import read_project
from ..._common.releases import python_name
from .._command import run
from .._envs.options import installer_of, requirement_files
from .._errors import CommandError, quoted
from .._project.settings import read_settings, requirement_line
from .installation import Installation


def installation_of(options: argparse.Namespace, root: Path, outputs: Sequence[Path] = ()) -> Installation:
    """Return the `Installation` for the project in ``root``, from its pyproject.toml and the command-line
    ``options``.
    """
    project = read_project(root)
    settings = read_settings(project)
    try:
        added = [requirement_line(text, root) for text in options.extras]
    except ValueError as error:
        raise CommandError(f"--with: {error}") from error
    added += [f"-r {file}" for file in requirement_files(options)]
    return Installation(project, settings, installer_of(options), added, outputs)


def interpreter_of(text: str) -> tuple[str, str | None]:
    """Parse a ``--python`` value into a Python version and an interpreter path.

    The path is None if ``text`` is a version.
    """
    version, path = text, None
    if not re.fullmatch(r"[0-9.]+", text):
        try:
            asked = run([text, "-c", "import sys; print('\\n%d.%d' % sys.version_info[:2])"], os.environ)
        except OSError as error:
            raise CommandError(f"--python: cannot run {text}: {error.strerror}; give a version or a path") from error
        if asked.status != 0:
            raise CommandError(f"--python: {text} does not work:{quoted(asked.output)}")
        version, path = asked.output.strip().rpartition("\n")[2], os.path.abspath(text) if os.sep in text else text
    try:
        return python_name(version), path
    except ValueError as error:
        raise CommandError(f"--python: {error}") from error
