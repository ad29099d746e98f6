"""A temporary virtual environment with one torch release in it."""

from __future__ import annotations

import os
import re
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from ..._core.versions import Release, dotted, release_of
from .._children import run
from .._errors import CommandError, NoResult, quoted
from .own_wheel import build_own_wheel

_IMPORT_TORCH = "import torch; print('\\ntorch-compat:', torch.__version__, torch.__file__)"
_IMPORT_TIMEOUT = 600


@dataclass(frozen=True)
class Recipe:
    """What every environment of one bisection has in common."""

    python: str
    uv: str | None
    """The program, or None for pip."""
    arguments: tuple[str, ...]
    """Requirements and index options, which uv and pip spell alike."""
    cache: str | None


@dataclass(frozen=True)
class Environment:
    folder: Path
    python: Path
    variables: dict[str, str]
    release: Release


def find_uv() -> str | None:
    return shutil.which("uv", path=sysconfig.get_path("scripts")) or shutil.which("uv")


def create_environment(recipe: Recipe, wanted: Release, folder: Path) -> Environment:
    """Install a release, or the last one of a minor, in ``folder``. Raise NoResult unless it then imports."""
    venv = folder / "venv"
    python = venv / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    # A killed installer leaves its temporary files behind, so they go where they will be removed.
    (folder / "tmp").mkdir()
    variables = os.environ | dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(folder / "tmp"))
    variables.pop("PYTHONPATH", None)  # pip would take what lies there as installed
    create, install = _uv(recipe, venv, python) if recipe.uv else _pip(recipe, venv, python)

    try:
        created = run(create, variables)
    except OSError as error:
        raise CommandError(f"cannot run {create[0]}: {error.strerror}") from error
    if created.status != 0:
        raise CommandError(f"cannot create an environment for {recipe.python}:{quoted(created.output)}")
    pin = f"torch=={dotted(wanted)}" + (".*" if len(wanted) == 2 else "")
    # torch.compile imports setuptools, which old releases do not declare.
    installed = run(
        [*install, pin, "setuptools", build_own_wheel(folder), *recipe.arguments], variables, doing="installing"
    )
    if installed.status != 0:
        raise NoResult(f"the install failed:{quoted(installed.output)}")

    path = os.pathsep.join([str(python.parent), os.environ.get("PATH", os.defpath)])
    variables = os.environ | {"VIRTUAL_ENV": str(venv), "PATH": path}
    return Environment(folder, python, variables, _imported_release(python, variables, wanted))


def _uv(recipe: Recipe, venv: Path, python: Path) -> tuple[list[str | Path], list[str | Path]]:
    assert recipe.uv is not None
    # Each release would add gigabytes to the default cache. One beside the environment costs nothing: files are linked.
    cache = ["--cache-dir", recipe.cache or os.environ.get("UV_CACHE_DIR") or str(venv.parent / "cache")]
    return (
        [recipe.uv, "venv", "--quiet", "--no-project", *cache, "--python", recipe.python, venv],
        [recipe.uv, "pip", "install", "--quiet", *cache, "--python", python],
    )


def _pip(recipe: Recipe, venv: Path, python: Path) -> tuple[list[str | Path], list[str | Path]]:
    cache = recipe.cache or os.environ.get("PIP_CACHE_DIR")
    options = ["install", "--no-input", "--no-compile", "--disable-pip-version-check", "--quiet"]
    options += ["--cache-dir", cache] if cache else ["--no-cache-dir"]
    if recipe.python == sys.executable and _pip_serves_other_environments():
        return (
            [recipe.python, "-m", "venv", "--without-pip", venv],
            [sys.executable, "-m", "pip", "--python", python, *options],
        )
    return [recipe.python, "-m", "venv", venv], [python, "-m", "pip", *options]


def _pip_serves_other_environments() -> bool:
    """Using this interpreter's pip saves the seconds it takes to put one into each environment."""
    try:
        return release_of(metadata.version("pip")) >= (23, 1)
    except metadata.PackageNotFoundError:
        return False


def _imported_release(python: Path, variables: dict[str, str], wanted: Release) -> Release:
    imported = run([python, "-c", _IMPORT_TORCH], variables, _IMPORT_TIMEOUT)
    found = re.search(r"^torch-compat: (\S+) (.*)", imported.output, re.MULTILINE)
    if imported.status != 0 or found is None:
        raise NoResult(f"it was installed, but `import torch` failed:{quoted(imported.output)}")
    release = release_of(found[1])
    if release[: len(wanted)] != wanted:
        raise CommandError(
            f"asked for torch {dotted(wanted)}, but `import torch` gives {found[1]} from {found[2].strip()}. "
            "Check PYTHONPATH, the current folder and the installer's overrides."
        )
    return release
