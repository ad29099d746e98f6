"""Gives each cell (a torch release on a Python) its environment: a temporary one, or one kept for the next run."""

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
    """The folder to run the tests in: the project's, or this cell's copy of it."""
    has_project: bool
    """Whether the project itself is installed."""
    is_reused: bool = False

    def discard(self) -> None:
        """Make sure that a kept environment is not used again."""
        (self.venv.path / _MARKER).unlink(missing_ok=True)


def temporary_environment(
    installation: Installation, recipes: list[Recipe], torch: str, folder: Path, log: Path
) -> Environment:
    """Make the environment with the first recipe that works. If none does, raise the error of the last."""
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
    """Reuse the environment in ``folder`` if it was made for this ``key``, or else replace it."""
    installer = recipes[0].installer
    # The kept environments share one cache, and so the files that they have in common. pytest skips a dot folder.
    # The nightly build would add to that cache every day, so its cache lies in its own folder and is replaced with it.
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

    with FileLock(folder / "lock"):  # the shards of one cell may start together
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
