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
    """Command-line options for uv that choose the package indexes, such as ``--index-url``."""
    cache: str | None = None
    """The cache folder that the user chose for uv's downloads, if any."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """Environment variables to set for uv.

    They are derived from command-line options, so they override the ``env`` of ``[tool.torch-compat]``.
    """
    has_named_index: bool = False
    """True if the user gave an index option on the command line. A nightly build is then taken from that index."""

    @property
    def chosen_cache(self) -> str | None:
        return self.cache or os.environ.get("UV_CACHE_DIR")


@dataclass(frozen=True)
class Venv:
    """A virtual environment. ``folder`` holds the environment itself, uv's cache and uv's temporary files."""

    installer: Installer
    base_python: str
    """The path of an interpreter, or a version such as 3.12."""
    folder: Path
    log: Path | None = None
    """A file to append the installer's output to."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """Environment variables for uv and the builds that it runs. An empty value unsets the variable."""
    settings: Table = field(default_factory=dict)
    """The settings that uv uses instead of the project's own ``[tool.uv]``."""
    cwd: Path | None = None
    """uv's working directory, against which relative paths in requirements are resolved."""

    @property
    def path(self) -> Path:
        return self.folder / "venv"

    @property
    def python(self) -> Path:
        return self.path / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

    @property
    def own_cache(self) -> Path:
        """The folder in which uv caches downloads, unless the user chose another."""
        return self.folder / "cache"

    @property
    def site_packages(self) -> Path:
        return next(self.path.glob("lib/*/site-packages"), self.path / "Lib" / "site-packages")

    def activated(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Return a copy of the environment ``variables``, changed as by this virtual environment's activate script."""
        path = os.pathsep.join([str(self.python.parent), variables.get("PATH", os.defpath)])
        variables = {**variables, "VIRTUAL_ENV": str(self.path), "PATH": path}
        # Ignore PYTHONDONTWRITEBYTECODE, because every start of Python would spend seconds recompiling torch. The user
        # still gets no .pyc files in the project, since we redirect them into the virtual environment.
        if variables.pop("PYTHONDONTWRITEBYTECODE", ""):
            variables["PYTHONPYCACHEPREFIX"] = str(self.path / "bytecode")
        return variables

    def create(self) -> None:
        """Create the virtual environment, replacing any existing one. Raise CommandError if uv fails."""
        remove_folder(self.path)
        is_version = re.fullmatch(r"3\.[0-9]+", self.base_python)
        python = _in_pyenv(self.base_python) if is_version else self.base_python
        created = self._run(["venv", "--quiet", "--no-project", "--python", python or self.base_python, self.path])
        if created.status != 0:
            raise CommandError(f"cannot create an environment for Python {self.base_python}:{quoted(_errors(created))}")

    def install(self, *arguments: str | Path) -> None:
        """Run ``uv pip install`` with ``arguments``. Raise NoResult if it fails."""
        installed = self._run(["pip", "install", "--python", self.python, *self.installer.index_arguments, *arguments])
        if installed.status != 0:
            raise NoResult("the install failed", _errors(installed))

    def _run(self, arguments: list[str | Path]) -> Finished:
        # uv leaves its temporary files behind if it is killed. So give it a temporary folder that we delete ourselves.
        temporary = self.folder / "tmp"
        write_atomically(temporary / "settings" / "pyproject.toml", settings_text(self.settings))
        # uv hard-links files from its cache into the environment, so a cache on the same disk takes no extra space.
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
        # Clear PYTHONPATH, or a build might import a different torch from it. UV_NO_WRAP stops uv from wrapping a URL
        # over several lines, where we could no longer find and hide a password in it.
        variables |= {"PYTHONPATH": "", "UV_NO_WRAP": "1", **self.variables, **self.installer.variables}
        try:
            set_only = {name: value for name, value in variables.items() if value}
            return run([*command, *arguments], set_only, doing="installing", cwd=self.cwd, log=self.log)
        except OSError as error:
            raise CommandError(f"cannot run {self.installer.uv}: {error.strerror}") from error
        finally:
            remove_folder(temporary)


def _in_pyenv(version: str) -> str | None:
    """Return the path of pyenv's newest interpreter for a ``version`` such as "3.12", or None if it has none.

    uv cannot rely on pyenv's shims on PATH, because they only run the versions that are currently selected.
    """
    versions = Path(os.environ.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv"), "versions")
    found = [path for path in versions.glob(f"{version}.*") if re.fullmatch(r"3\.[0-9]+\.[0-9]+", path.name)]
    return str(max(found, key=lambda path: release_of(path.name)) / "bin" / "python") if found else None


def _errors(finished: Finished) -> str:
    """Return uv's output without the progress lines before its first error."""
    first = _FIRST_ERROR.search(finished.output)
    return finished.output[first.start() if first else 0 :]
