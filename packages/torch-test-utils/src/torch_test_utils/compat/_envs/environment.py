"""Creates a virtual environment that contains one torch release, pytest and our pytest plugin."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..._common.files import write_atomically
from ..._common.releases import NIGHTLY, NIGHTLY_INDEX, constraints_for, is_release, pin_of
from .._cleanup import remove_folder
from .._command import run, say
from .._errors import NoResult
from .optional_torch import unmet_extras
from .own_wheel import build_own_wheel
from .uv_settings import Table, without_indexes
from .venv import Installer, Venv

_IMPORT_TORCH = "import torch; print('\\ntorch-compat:', torch.__version__, torch.__file__)"
_IMPORT_TIMEOUT = 600
# Older versions of torchaudio and torchvision accept any torch. If the version that matches our torch had no wheel, uv
# would silently install one of those old ones. These constraints prevent that.
_COMPANION_LIMITS = ("torchaudio>=0.13", "torchvision>=0.14")


@dataclass(frozen=True)
class Recipe:
    """Describes how to create a test environment, and what to install in it besides torch."""

    installer: Installer
    python: str
    """The path of an interpreter, or a version such as 3.12."""
    arguments: tuple[str, ...] = ()
    """Arguments for the installer's command line."""
    lines: tuple[str, ...] = ()
    """Requirement lines, which the installer gets in a requirements file."""
    has_project: bool = False
    """True if ``arguments`` installs the user's project itself, and not only its dependencies."""
    is_compiled: bool = False
    """True if installing the project compiles code.

    The project is then built in a copy, to keep the source tree clean.
    """
    build_requirements: tuple[str, ...] | None = None
    """The project's build requirements, if it must be built against the torch under test, and otherwise None.

    They are installed first, and the project is then built with ``--no-build-isolation``.
    """
    overrides_own_package: bool = False
    """True if the project itself requires torch-test-utils. uv is then told to override that requirement, since it
    could conflict with the copy that we install.
    """
    variables: Mapping[str, str] = field(default_factory=dict)
    """Environment variables from ``[tool.torch-compat]``."""
    uv_settings: Table = field(default_factory=dict)
    setuptools_settings: str = ""
    """Extra setuptools configuration for the project's build, in the format of setup.cfg."""


def create_environment(recipe: Recipe, torch: str, folder: Path, root: Path, log: Path) -> Venv:
    """Create an environment in ``folder`` for the project in ``root``. ``torch`` is a release, such as "2.4".

    torch is pinned, and all requirements are resolved together. So no other package can replace torch, and packages
    such as torchvision are installed in the version that matches it.

    Raises:
        NoResult: The installation failed, torch cannot be imported, or another torch shadows the installed one.
        CommandError: The requested Python is not available.
    """
    inputs = folder / "inputs"
    variables = dict(recipe.variables)
    if torch == NIGHTLY:
        variables["UV_TORCH_BACKEND"] = ""  # If this variable were set, uv would take torch from the stable index.
    try:
        if recipe.setuptools_settings:
            variables["DIST_EXTRA_CONFIG"] = str(_saved(inputs / "setup.cfg", [recipe.setuptools_settings]))
        venv = Venv(recipe.installer, recipe.python, folder, log, variables, recipe.uv_settings, root)
        venv.create()
        _install(venv, recipe, torch, inputs)
    finally:
        remove_folder(inputs)  # These files may contain a URL with a password.
    _check_import(venv, recipe, torch)
    return venv


def _install(venv: Venv, recipe: Recipe, torch: str, inputs: Path) -> None:
    constraints = _saved(inputs / "constraints.txt", [*constraints_for(torch), *_COMPANION_LIMITS])
    requirements = _saved(inputs / "requirements.txt", list(recipe.lines))
    # Install setuptools too: torch.compile imports it, but old torch releases do not declare that dependency.
    base = [*_torch_arguments(torch, recipe.installer), "setuptools", "-c", constraints.as_uri()]
    wheel = build_own_wheel(inputs)
    arguments: list[str | Path] = [*base, wheel, *recipe.arguments, "-r", requirements.as_uri()]
    if recipe.overrides_own_package:
        arguments += [
            "--overrides",
            _saved(inputs / "overrides.txt", [f"torch-test-utils @ {wheel.as_uri()}"]).as_uri(),
        ]
    if without_indexes(venv.settings) != venv.settings:
        # The project has its own package indexes. uv uses only the first index that has any version of torch, and that
        # index may lack the release that we need. If so, install torch without the project's indexes.
        try:
            venv.install(*base)
        except NoResult:
            replace(venv, settings=without_indexes(venv.settings)).install(*base)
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


def _torch_arguments(torch: str, installer: Installer) -> list[str]:
    if torch != NIGHTLY:
        return [pin_of(torch)]
    index = [] if installer.has_named_index else [f"--extra-index-url={NIGHTLY_INDEX}"]
    # The nightly index also has old versions of common packages. By default uv would take them from there, so tell it
    # to pick the best version from all indexes, as pip does.
    return [pin_of(torch), "--pre", *index, "--index-strategy=unsafe-best-match"]


def _saved(path: Path, lines: list[str]) -> Path:
    write_atomically(path, "".join(f"{line}\n" for line in lines))
    return path


def _check_import(venv: Venv, recipe: Recipe, torch: str) -> None:
    variables = venv.activated({**os.environ, **recipe.variables})
    imported = run([venv.python, "-c", _IMPORT_TORCH], variables, _IMPORT_TIMEOUT, cwd=venv.cwd, log=venv.log)
    found = re.search(r"^torch-compat: (\S+) (.*)", imported.output, re.MULTILINE)
    if imported.status != 0 or found is None:
        last_line = imported.output.strip().rpartition("\n")[2]
        raise NoResult("it was installed, but `import torch` failed", f"import torch: {last_line}")
    if not is_release(found[1], torch):
        raise NoResult(
            f"asked for torch {torch}, but `import torch` gives {found[1]} from {found[2].strip()}. "
            "Check PYTHONPATH, the current folder and the installer's overrides."
        )
