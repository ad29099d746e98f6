"""Throwaway virtual environments, made as torch-compat makes its own."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tools.errors import ToolError
from torch_test_utils.compat._cleanup import scratch_folder
from torch_test_utils.compat._envs.venv import Installer, Venv, find_uv
from torch_test_utils.compat._errors import CommandError, NoResult


@dataclass(frozen=True)
class Environment:
    venv: Venv

    @property
    def path(self) -> Path:
        return self.venv.path

    @property
    def python(self) -> Path:
        return self.venv.python

    @property
    def variables(self) -> dict[str, str]:
        """As if it were activated, with nothing that reaches the checkout and no upload credentials."""
        foreign = ("PYTHONPATH", "PYTHONHOME", "PYTEST_", "TWINE_", "ACTIONS_ID_TOKEN_")
        return {name: value for name, value in self.venv.variables.items() if not name.startswith(foreign)}

    def install(self, *arguments: str | Path) -> None:
        try:
            self.venv.install(*arguments)
        except (CommandError, NoResult) as error:
            raise ToolError(f"Installing into a clean environment failed.\n{error}") from None


@contextmanager
def temporary_environment() -> Iterator[Environment]:
    """An empty environment of the running Python, outside the checkout."""
    with scratch_folder() as folder:
        venv = Venv(Installer(find_uv(), use_default_cache=True), sys.executable, folder)
        try:
            venv.create()
        except CommandError as error:
            raise ToolError(f"Making a virtual environment failed.\n{error}") from None
        yield Environment(venv)
