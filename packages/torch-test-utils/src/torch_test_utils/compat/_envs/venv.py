"""Makes a virtual environment with uv, and installs into it."""

from __future__ import annotations

import os
import re
import shutil
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..._common.files import write_atomically
from ..._common.versions import release_of
from .._cleanup import remove_folder
from .._command import Finished, run
from .._errors import CommandError, NoResult, quoted
from .uv_settings import Table, settings_text

_FIRST_ERROR = re.compile(r"^\s*(error|ERROR|×)", re.MULTILINE)  # noqa: RUF001


def find_uv() -> str | None:
    return shutil.which("uv", path=sysconfig.get_path("scripts")) or shutil.which("uv")


@dataclass(frozen=True)
class Installer:
    uv: str
    """The path of the uv executable."""
    index_arguments: tuple[str, ...] = ()
    """Options that say where packages come from."""
    cache: str | None = None
    """The folder that the user has chosen for downloads."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """Further settings, as environment variables of uv.

    They come from command-line options, so they override those in ``[tool.torch-compat]``.
    """
    has_named_index: bool = False
    """Whether the user gave any of `index_arguments` on the command line. The nightly build then comes from there."""

    @property
    def chosen_cache(self) -> str | None:
        return self.cache or os.environ.get("UV_CACHE_DIR")


@dataclass(frozen=True)
class Venv:
    """A virtual environment. It lies in ``folder``, together with the installer's cache and temporary files."""

    installer: Installer
    base_python: str
    """The path of an interpreter, or a version such as 3.12."""
    folder: Path
    log: Path | None = None
    """A file to append the installer's output to."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """Environment variables for uv, and so for the builds that it starts. An empty one is unset."""
    settings: Table = field(default_factory=dict)
    """uv's settings, in place of the project's own."""
    cwd: Path | None = None
    """The folder from which relative paths in requirements start."""

    @property
    def path(self) -> Path:
        return self.folder / "venv"

    @property
    def python(self) -> Path:
        return self.path / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

    @property
    def own_cache(self) -> Path:
        """Where uv keeps downloads if the user has chosen no cache."""
        return self.folder / "cache"

    @property
    def site_packages(self) -> Path:
        return next(self.path.glob("lib/*/site-packages"), self.path / "Lib" / "site-packages")

    def activated(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Return the environment variables as they would be after activating the environment."""
        path = os.pathsep.join([str(self.python.parent), variables.get("PATH", os.defpath)])
        variables = {**variables, "VIRTUAL_ENV": str(self.path), "PATH": path}
        # Allow bytecode, or each start would compile torch for seconds. The bytecode goes to a folder of its own, so it
        # cannot litter the user's folders.
        if variables.pop("PYTHONDONTWRITEBYTECODE", ""):
            variables["PYTHONPYCACHEPREFIX"] = str(self.path / "bytecode")
        return variables

    def create(self) -> None:
        """Make the environment, in place of any that is there. Raise CommandError if that is impossible."""
        remove_folder(self.path)
        is_version = re.fullmatch(r"3\.[0-9]+", self.base_python)
        python = _in_pyenv(self.base_python) if is_version else self.base_python
        created = self._run(["venv", "--quiet", "--no-project", "--python", python or self.base_python, self.path])
        if created.status != 0:
            raise CommandError(f"cannot create an environment for Python {self.base_python}:{quoted(_errors(created))}")

    def install(self, *arguments: str | Path) -> None:
        """Install what the arguments name, resolving all of it together. Raise NoResult if that fails."""
        installed = self._run(["pip", "install", "--python", self.python, *self.installer.index_arguments, *arguments])
        if installed.status != 0:
            raise NoResult("the install failed", _errors(installed))

    def _run(self, arguments: list[str | Path]) -> Finished:
        # A killed uv leaves its temporary files behind, so they go into a folder that is removed here.
        temporary = self.folder / "tmp"
        write_atomically(temporary / "settings" / "pyproject.toml", settings_text(self.settings))
        # uv links files from its cache into the environment, so a cache beside the environment takes no more space.
        cache = os.path.abspath(self.installer.chosen_cache or self.own_cache)
        command: list[str | Path] = [
            self.installer.uv,
            "--color=never",
            "--cache-dir",
            cache,
            "--project",
            temporary / "settings",
        ]
        variables = os.environ | dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(temporary))
        # PYTHONPATH is cleared, since it could give a build another torch. UV_NO_WRAP keeps each address on one line of
        # uv's output, so that a password in it can be found and hidden.
        variables |= {"PYTHONPATH": "", "UV_NO_WRAP": "1", **self.variables, **self.installer.variables}
        try:
            set_only = {name: value for name, value in variables.items() if value}
            return run([*command, *arguments], set_only, doing="installing", cwd=self.cwd, log=self.log)
        except OSError as error:
            raise CommandError(f"cannot run {self.installer.uv}: {error.strerror}") from error
        finally:
            remove_folder(temporary)


def _in_pyenv(version: str) -> str | None:
    """Find pyenv's newest Python of a minor version. Its launchers on PATH start only the selected versions."""
    versions = Path(os.environ.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv"), "versions")
    found = [path for path in versions.glob(f"{version}.*") if re.fullmatch(r"3\.[0-9]+\.[0-9]+", path.name)]
    return str(max(found, key=lambda path: release_of(path.name)) / "bin" / "python") if found else None


def _errors(finished: Finished) -> str:
    """Return uv's output without the progress lines before its first error."""
    first = _FIRST_ERROR.search(finished.output)
    return finished.output[first.start() if first else 0 :]
