"""Provides the virtual environment for one torch and Python: a temporary one, or with ``--keep`` a reusable one."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from ..._common.files import read_json, write_atomically
from ..._common.releases import NIGHTLY
from .._cleanup import remove_folder
from .._command import say
from .._envs.environment import Recipe, create_environment
from .._envs.source_copy import SourceCopy
from .._envs.venv import Venv
from .._errors import NoResult
from .installation import Installation

# This file marks an environment as complete. It is written last, so an interrupted install is never used.
_MARKER = "complete"


@dataclass(frozen=True)
class Environment:
    venv: Venv
    root: Path
    """The folder in which to run the tests: the project's own, or a copy of it if the project has compiled code."""
    has_project: bool
    """Whether the project itself is installed."""
    is_reused: bool = False

    def discard(self) -> None:
        """Mark the environment as incomplete, so that a later ``run --keep`` rebuilds it."""
        (self.venv.path / _MARKER).unlink(missing_ok=True)


def temporary_environment(
    installation: Installation, recipes: list[Recipe], torch: str, folder: Path, log: Path
) -> Environment:
    """Create an environment in ``folder`` with the first of ``recipes`` that works.

    If all fail, raise the last error.
    """
    say("  installing")
    *earlier, last = recipes
    for recipe in earlier:
        try:
            return _create(installation, recipe, torch, folder, log)
        except NoResult:
            say("  that failed, and the project names no build system: installing only its dependencies")
    return _create(installation, last, torch, folder, log)


def _create(installation: Installation, recipe: Recipe, torch: str, folder: Path, log: Path) -> Environment:
    root, copy = installation.project.root, _copy_for(installation, recipe, folder)
    if copy:
        remove_folder(copy.top)
        copy.update()
    venv = create_environment(recipe, torch, folder, copy.path if copy else root, log)
    if copy:
        copy.link_ignored_files()
    return Environment(venv, copy.path if copy else root, recipe.has_project)


def _copy_for(installation: Installation, recipe: Recipe, folder: Path) -> SourceCopy | None:
    if not recipe.is_compiled:
        return None
    return SourceCopy(installation.project.root, folder, installation.stamps())


def kept_environment(
    installation: Installation, recipes: list[Recipe], torch: str, folder: Path, key: str, log: Path
) -> Environment:
    """Return the environment in ``folder``, first rebuilding it unless it was made for the same ``key``.

    ``key`` is a hash of everything that decides what gets installed.
    """
    installer = recipes[0].installer
    # Environments made with --keep share one uv cache, so the files that they have in common are stored once. Its name
    # starts with a dot so that pytest does not collect from it. A nightly build would grow that cache every day, so it
    # gets a cache in its own folder, which is deleted when the environment is rebuilt.
    if not installer.chosen_cache and torch != NIGHTLY:
        installer = replace(installer, cache=str(folder.parent / ".cache"))
    recipes = [replace(recipe, installer=installer) for recipe in recipes]
    venv = Venv(installer, recipes[0].python, folder)
    write_atomically(folder / ".gitignore", "*\n")
    marker = venv.path / _MARKER

    def description(has_project: bool) -> dict[str, object]:
        local = installation.local_dependencies(venv)
        built = {str(path): installation.built_from(path, is_editable) for path, is_editable in local.items()}
        return {"key": key, "has_project": has_project, "local_dependencies": built}

    with FileLock(folder / "lock"):  # Several shards may try to create this environment at the same time.
        saved = None
        with contextlib.suppress(OSError, ValueError):
            saved = read_json(marker) if venv.python.exists() else None
        for recipe in recipes if saved else ():
            if saved == description(recipe.has_project):
                if copy := _copy_for(installation, recipe, folder):
                    copy.update()
                    copy.link_ignored_files()
                return Environment(venv, copy.path if copy else installation.project.root, recipe.has_project, True)
        marker.unlink(missing_ok=True)
        remove_folder(venv.own_cache)
        try:
            environment = temporary_environment(installation, recipes, torch, folder, log)
        except BaseException:
            remove_folder(venv.path)
            raise
        write_atomically(marker, json.dumps(description(environment.has_project)))
    return environment
