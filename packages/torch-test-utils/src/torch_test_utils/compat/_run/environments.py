"""Gives each cell its environment: a temporary one, or one that is kept for the next run."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from ..._common.files import read_bytes, write_atomically
from ..._common.releases import NIGHTLY
from .._cleanup import remove_folder
from .._command import say
from .._envs.environment import Recipe, create_environment
from .._envs.venv import Venv
from .._errors import NoResult

# Written last, so that an environment whose install was interrupted is never used.
_MARKER = "complete"
_TWO_PACKAGES = re.compile(r"top-level\s+packages\s+discovered\s+in\s+a\s+flat-layout:\s+\['(\w+)',\s+'(\w+)'\]")


def temporary_venv(recipes: Sequence[Recipe], torch: str, folder: Path, log: Path) -> Venv:
    """Make the environment with the first recipe that works. If none does, raise the error of the last."""
    say("  installing")
    *earlier, last = recipes
    for recipe in earlier:
        try:
            _create(recipe, torch, folder, log)
            break
        except NoResult:
            say("  that failed, and the project names no build system: installing only its dependencies")
    else:
        _create(last, torch, folder, log)
    return Venv(last.installer, last.python, folder)


def _create(recipe: Recipe, torch: str, folder: Path, log: Path) -> None:
    """Make the environment, even if setuptools stumbles over the results folder, in which ``log`` lies.

    If a project does not list its packages, setuptools takes each folder at the top for one, and refuses to build when
    it finds two. It reads extra settings from the file that DIST_EXTRA_CONFIG names, so the real package goes there.
    """
    try:
        create_environment(recipe, torch, folder, log)
    except NoResult:
        found = _TWO_PACKAGES.search(log.read_text(encoding="utf-8", errors="replace"))
        packages = [name for name in found.groups() if Path.cwd() / name not in log.parents] if found else []
        if len(packages) != 1:
            raise
        say(
            "  setuptools takes the results folder for a second package, so it is told which one is meant.\n"
            f'  For your own builds, add include = ["{packages[0]}*"] below [tool.setuptools.packages.find].'
        )
        settings = folder / "setuptools.cfg"
        finding = f"[options]\npackages = find_namespace:\n[options.packages.find]\ninclude = {packages[0]}*\n"
        write_atomically(settings, finding)
        create_environment(replace(recipe, build_variables=(("DIST_EXTRA_CONFIG", str(settings)),)), torch, folder, log)


def kept_venv(recipes: Sequence[Recipe], torch: str, folder: Path, key: str, log: Path) -> tuple[Venv, bool]:
    """Reuse the environment in ``folder`` if it was made for this ``key``, or else replace it. Say if it was reused."""
    installer = recipes[0].installer
    # One cache for the kept environments, so that they share what they have in common. pytest skips a dot folder.
    # The nightly build would add to that cache every day, so its cache lies in its own folder and is replaced with it.
    if installer.uv and not installer.chosen_cache and torch != NIGHTLY:
        installer = replace(installer, cache=str(folder.parent / ".cache"))
    venv = Venv(installer, recipes[0].python, folder)
    write_atomically(folder / ".gitignore", "*\n")
    marker = venv.path / _MARKER
    with FileLock(folder / "lock"):  # the shards of one cell may start together
        with contextlib.suppress(OSError, ValueError):
            if read_bytes(marker) == key.encode() and venv.python.exists():
                return venv, True
        discard(venv)
        remove_folder(venv.own_cache)
        try:
            temporary_venv([replace(recipe, installer=installer) for recipe in recipes], torch, folder, log)
        except BaseException:
            remove_folder(venv.path)
            raise
        write_atomically(marker, key)
    return venv, False


def discard(venv: Venv) -> None:
    """Make sure that a kept environment is not used again."""
    (venv.path / _MARKER).unlink(missing_ok=True)
