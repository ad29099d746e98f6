"""A virtual environment with one torch release, pytest and our plugin in it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from ..._common.releases import NIGHTLY, NIGHTLY_INDEX, constraints_for, is_release, pin_of
from ..._common.versions import Release, release_of
from .._command import run, say
from .._errors import CommandError, NoResult, quoted
from .optional_torch import unmet_extras
from .own_wheel import build_own_wheel
from .venv import Installer, Venv

_IMPORT_TORCH = "import torch; print('\\ntorch-compat:', torch.__version__, torch.__file__)"
_IMPORT_TIMEOUT = 600
# The oldest versions of these accept any torch, so an installer would fall back on one if the right one had no wheel.
_COMPANION_LIMITS = ("torchaudio>=0.13", "torchvision>=0.14")


@dataclass(frozen=True)
class Recipe:
    """How to make an environment, and what to install beside torch."""

    installer: Installer
    python: str
    """The path of an interpreter, or a version such as 3.12."""
    arguments: tuple[str, ...] = ()
    """For the installer's command line."""
    lines: tuple[str, ...] = ()
    """For a requirements file."""
    build_requirements: tuple[str, ...] | None = None
    """Set if something must be built against the environment's own torch. These are then installed first."""
    overrides_own_package: bool = False
    """Whether something asks for torch-test-utils from another source, which would conflict with the running copy."""
    build_variables: tuple[tuple[str, str], ...] = ()
    """As for `Venv`."""


@dataclass(frozen=True)
class Environment:
    folder: Path
    python: Path
    variables: dict[str, str]
    release: Release


def create_environment(recipe: Recipe, torch: str, folder: Path, log: Path | None = None) -> Environment:
    """Make an environment in ``folder``. ``torch`` is a release, a minor (for its last patch) or "nightly".

    Torch is pinned and everything is resolved in one step. So no package can replace torch, and packages that depend
    on it, such as torchvision, are installed in the version that suits it.

    Raises:
        NoResult: the install failed, or torch does not import.
        CommandError: there is no such Python, or another torch hides the installed one.
    """
    venv = Venv(recipe.installer, recipe.python, folder, log, recipe.build_variables)
    venv.create()
    # torch.compile imports setuptools, which old releases do not declare.
    base = [*_torch_arguments(torch, recipe.installer), "setuptools"]
    wheel = build_own_wheel(folder)
    constraints = _saved(folder / "constraints.txt", [*constraints_for(torch), *_COMPANION_LIMITS])
    requirements = _saved(folder / "requirements.txt", [*recipe.lines, f"-c {constraints.as_uri()}"])
    arguments: list[str | Path] = [*base, wheel, *recipe.arguments, "-r", requirements.as_uri()]
    if recipe.overrides_own_package and recipe.installer.uv:
        arguments += [
            "--overrides",
            _saved(folder / "overrides.txt", [f"torch-test-utils @ {wheel.as_uri()}"]).as_uri(),
        ]
    if recipe.build_requirements is not None:
        venv.install(*base, "wheel", *recipe.build_requirements)
        arguments.append("--no-build-isolation")
    venv.install(*arguments)
    if extras := unmet_extras(venv.site_packages):
        say(f"  choosing versions of {', '.join(extras)} that support this torch")
        try:
            venv.install(*arguments, *extras)
        except NoResult:
            say("  the other requirements allow none, so the newest stay")
    return Environment(folder, venv.python, venv.variables, _imported_release(venv, torch))


def _torch_arguments(torch: str, installer: Installer) -> list[str]:
    if torch != NIGHTLY:
        return [pin_of(torch)]
    arguments = [pin_of(torch), "--pre"]
    if not installer.index_arguments:
        arguments.append(f"--extra-index-url={NIGHTLY_INDEX}")
    # The nightly index also has old copies of common packages. Like pip, uv must look at both indexes for the newest.
    return [*arguments, "--index-strategy=unsafe-best-match"] if installer.uv else arguments


def _saved(path: Path, lines: list[str]) -> Path:
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def _imported_release(venv: Venv, torch: str) -> Release:
    imported = run([venv.python, "-c", _IMPORT_TORCH], venv.variables, _IMPORT_TIMEOUT, log=venv.log)
    found = re.search(r"^torch-compat: (\S+) (.*)", imported.output, re.MULTILINE)
    if imported.status != 0 or found is None:
        raise NoResult(f"it was installed, but `import torch` failed:{quoted(imported.output)}")
    if not is_release(found[1], torch):
        raise CommandError(
            f"asked for torch {torch}, but `import torch` gives {found[1]} from {found[2].strip()}. "
            "Check PYTHONPATH, the current folder and the installer's overrides."
        )
    return release_of(found[1])
