"""Gives each cell its environment: a temporary one, or one that is kept for the next run."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from ..._core.files import read_bytes, write_atomically
from .._cleanup import remove_folder
from .._command import say
from .._envs.environment import Recipe, create_environment
from .._envs.venv import Venv
from .._errors import NoResult

# Written last, so that an environment whose install was interrupted is never used.
_MARKER = "complete"


def temporary_venv(recipes: Sequence[Recipe], torch: str, folder: Path, log: Path) -> Venv:
    """Make the environment with the first recipe that works. If none does, raise the error of the last."""
    *earlier, last = recipes
    for recipe in earlier:
        try:
            create_environment(recipe, torch, folder, log)
            break
        except NoResult:
            say("  that failed, and the project names no build system: installing only its dependencies")
    else:
        create_environment(last, torch, folder, log)
    return Venv(last.installer, last.python, folder)


def kept_venv(recipes: Sequence[Recipe], torch: str, folder: Path, key: str, log: Path) -> tuple[Venv, bool]:
    """Reuse the environment in ``folder`` if it was made for this ``key``, or else replace it. Say if it was reused."""
    installer = recipes[0].installer
    if installer.uv and not installer.chosen_cache:
        # One cache for all kept environments, so that they share what they have in common. pytest skips a dot folder.
        installer = replace(installer, cache=str(folder.parent / ".cache"))
    venv = Venv(installer, recipes[0].python, folder)
    write_atomically(folder / ".gitignore", "*\n")
    marker = venv.path / _MARKER
    with FileLock(folder / "lock"):  # the shards of one cell may start together
        with contextlib.suppress(OSError, ValueError):
            if read_bytes(marker) == key.encode() and venv.python.exists():
                return venv, True
        discard(venv)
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
