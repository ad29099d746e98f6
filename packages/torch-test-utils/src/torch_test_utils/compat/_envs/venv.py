"""Makes a virtual environment with uv or pip, and installs into it."""

from __future__ import annotations

import os
import re
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from ..._common.versions import release_of
from .._cleanup import remove_folder
from .._command import Finished, run
from .._errors import CommandError, NoResult, quoted

_FIRST_ERROR = re.compile(r"^\s*(error|ERROR|×)", re.MULTILINE)  # noqa: RUF001


def find_uv() -> str | None:
    return shutil.which("uv", path=sysconfig.get_path("scripts")) or shutil.which("uv")


@dataclass(frozen=True)
class Installer:
    uv: str | None
    """The program, or None for pip."""
    index_arguments: tuple[str, ...] = ()
    """Options that say where packages come from, which uv and pip spell alike."""
    cache: str | None = None
    """The folder that the user has chosen for downloads."""
    use_default_cache: bool = False
    """Whether downloads may go to the installer's usual cache, to which each torch release would add gigabytes."""

    @property
    def name(self) -> str:
        return "uv" if self.uv else "pip"

    @property
    def chosen_cache(self) -> str | None:
        return self.cache or os.environ.get(f"{self.name.upper()}_CACHE_DIR")


@dataclass(frozen=True)
class Venv:
    """A virtual environment. It lies in ``folder``, together with the installer's cache and temporary files."""

    installer: Installer
    base_python: str
    """The path of an interpreter, or a version such as 3.12."""
    folder: Path
    log: Path | None = None
    """A file to append the installer's output to."""
    build_variables: tuple[tuple[str, str], ...] = ()
    """Environment variables for the installer, and so for the builds that it starts."""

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

    @property
    def variables(self) -> dict[str, str]:
        """This process's environment variables, as they would be after activating the environment."""
        path = os.pathsep.join([str(self.python.parent), os.environ.get("PATH", os.defpath)])
        variables = os.environ | {"VIRTUAL_ENV": str(self.path), "PATH": path}
        # Without bytecode, each start compiles torch for seconds. It goes where it cannot litter the user's folders.
        if variables.pop("PYTHONDONTWRITEBYTECODE", ""):
            variables["PYTHONPYCACHEPREFIX"] = str(self.path / "bytecode")
        return variables

    def create(self) -> None:
        """Make the environment, in place of any that is there. Raise CommandError if that is impossible."""
        remove_folder(self.path)
        is_version = re.fullmatch(r"3\.[0-9]+", self.base_python)
        python = _in_pyenv(self.base_python) if is_version else self.base_python
        command: list[str | Path]
        if self.installer.uv:
            command = [self.installer.uv, "venv", "--quiet", "--no-project", *self._cache_arguments()]
            command += ["--python", python or self.base_python]
        else:
            command = [python or f"python{self.base_python}", "-m", "venv"]
            command += ["--without-pip"] * self._borrows_pip()
        created = self._run([*command, self.path])
        if created.status != 0:
            raise CommandError(f"cannot create an environment for Python {self.base_python}:{_errors(created)}")

    def install(self, *arguments: str | Path) -> None:
        """Install what the arguments name, resolving all of it together. Raise NoResult if that fails."""
        command: list[str | Path]
        if self.installer.uv:
            command = [self.installer.uv, "pip", "install", "--color=never", "--python", self.python]
        else:
            pip: list[str | Path] = [sys.executable, "-m", "pip", "--python", self.python]
            command = pip if self._borrows_pip() else [self.python, "-m", "pip"]
            command += ["install", "--no-input", "--no-compile", "--disable-pip-version-check"]
        installed = self._run([*command, *self._cache_arguments(), *self.installer.index_arguments, *arguments])
        if installed.status != 0:
            raise NoResult(f"the install failed:{_errors(installed)}")

    def _cache_arguments(self) -> list[str]:
        if cache := self.installer.chosen_cache:
            return ["--cache-dir", cache]
        if self.installer.use_default_cache:
            return []
        # uv links files from its cache into the environment, so a cache beside the environment takes no more space.
        return ["--cache-dir", str(self.own_cache)] if self.installer.uv else ["--no-cache-dir"]

    def _borrows_pip(self) -> bool:
        """Tell whether this interpreter's pip can do the installing, which saves the seconds of putting one in."""
        try:
            return self.base_python == sys.executable and release_of(metadata.version("pip")) >= (23, 1)
        except metadata.PackageNotFoundError:
            return False

    def _run(self, command: list[str | Path]) -> Finished:
        # A killed installer leaves its temporary files behind, so they go into a folder that is removed here.
        temporary = self.folder / "tmp"
        temporary.mkdir(parents=True, exist_ok=True)
        variables = os.environ | dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(temporary))
        variables.update(self.build_variables)
        variables.pop("PYTHONPATH", None)  # pip would take what lies there as installed
        try:
            return run(command, variables, doing="installing", log=self.log)
        except OSError as error:
            raise CommandError(f"cannot run {command[0]}: {error.strerror}") from error
        finally:
            remove_folder(temporary)


def _in_pyenv(version: str) -> str | None:
    """Find pyenv's newest Python of a minor version. Its launchers on PATH start only the selected versions."""
    versions = Path(os.environ.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv"), "versions")
    found = [path for path in versions.glob(f"{version}.*") if re.fullmatch(r"3\.[0-9]+\.[0-9]+", path.name)]
    return str(max(found, key=lambda path: release_of(path.name)) / "bin" / "python") if found else None


def _errors(finished: Finished) -> str:
    """Quote an installer's output without the progress lines before its first error."""
    first = _FIRST_ERROR.search(finished.output)
    return quoted(finished.output[first.start() if first else 0 :])
