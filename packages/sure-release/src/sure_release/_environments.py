"""Throwaway virtual environments, made with uv."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name
from uv import find_uv_bin

from ._commands import GIT_LOCATION_VARIABLES, run
from ._errors import ReleaseError

_CREDENTIALS = ("TWINE_", "UV_PUBLISH_", "ACTIONS_ID_TOKEN_")


def plain_variables() -> dict[str, str]:
    """Return the environment variables for a build or check.

    They are those of this process, without upload credentials and without variables such as PYTHONPATH that could make
    the subprocess use the user's checkout.
    """
    dropped = (*_CREDENTIALS, *GIT_LOCATION_VARIABLES, "PYTHONPATH", "PYTHONHOME", "PYTEST_")
    return {name: value for name, value in os.environ.items() if not name.startswith(dropped)}


@dataclass(frozen=True)
class Environment:
    python: Path
    outside: Path
    """The working directory for commands.

    It is outside the checkout, so that Python cannot import the project's modules from there and uv does not read the
    project's settings.
    """

    @classmethod
    def create(cls, folder: Path, base_python: str) -> "Environment":
        folder.mkdir()
        environment = cls(folder / "venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python"), folder)
        failure = f"Making a virtual environment for {base_python} failed. Check --python."
        environment._uv("venv", "--no-project", "--python", base_python, folder / "venv", failure=failure)
        return environment

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables that a shell would have after activating this virtual environment."""
        path = os.pathsep.join([str(self.python.parent), os.environ.get("PATH", os.defpath)])
        return plain_variables() | {"VIRTUAL_ENV": str(self.python.parent.parent), "PATH": path}

    def install(self, *arguments: str | Path, failure: str) -> None:
        self._uv("pip", "install", "--python", self.python, *arguments, failure=failure)

    def supports(self, wheel: Path) -> bool:
        """Return whether `wheel` is for this environment's platform and Python version."""
        try:
            self.install("--dry-run", "--no-deps", "--no-index", "--", wheel, failure="")
        except ReleaseError:
            return False
        return True

    def installed(self) -> dict[str, str]:
        """Return the version of each installed distribution, by its canonical name."""
        listing = self._uv("pip", "list", "--format=json", "--python", self.python, failure="Listing packages failed.")
        return {canonicalize_name(each["name"]): each["version"] for each in json.loads(listing)}

    def _uv(self, *arguments: str | Path, failure: str) -> bytes:
        command = [find_uv_bin(), "--color=never", "--quiet", *arguments]
        return run(command, failure=failure, cwd=self.outside, env=plain_variables())
