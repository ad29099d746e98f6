"""Throwaway virtual environments, made with uv."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tools.commands import run


@dataclass(frozen=True)
class Environment:
    path: Path

    @property
    def python(self) -> Path:
        return self.path / "Scripts" / "python.exe" if os.name == "nt" else self.path / "bin" / "python"

    @property
    def variables(self) -> dict[str, str]:
        """As if it were activated, with nothing that reaches the checkout and no upload credentials."""
        foreign = ("PYTHONPATH", "PYTHONHOME", "PYTHONDONTWRITEBYTECODE", "PYTEST_", "TWINE_", "ACTIONS_ID_TOKEN_")
        kept = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
        path = os.pathsep.join([str(self.python.parent), kept.get("PATH", "")])
        return kept | {"PATH": path, "VIRTUAL_ENV": str(self.path)}

    def install(self, *arguments: str | Path) -> None:
        command = [sys.executable, "-m", "uv", "pip", "install", "--python", self.python, *arguments]
        run(command, failure="Installing into a clean environment failed.")


@contextmanager
def temporary_environment() -> Iterator[Environment]:
    """An empty environment of the running Python, outside the checkout."""
    with tempfile.TemporaryDirectory(prefix="environment-") as folder:
        command = [sys.executable, "-m", "uv", "venv", "--no-project", "--python", sys.executable, folder]
        run(command, failure="Making a virtual environment failed.")
        yield Environment(Path(folder))
