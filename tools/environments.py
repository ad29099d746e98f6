"""Throwaway virtual environments, made with uv."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tools.commands import run

_UV = (sys.executable, "-m", "uv", "--quiet")


def install(python: str | Path, *arguments: str) -> None:
    run([*_UV, "pip", "install", "--python", python, *arguments], failure="Installing into a clean environment failed.")


@contextmanager
def temporary_python() -> Iterator[Path]:
    """Create an empty virtual environment outside the checkout, and yield the path of its interpreter."""
    with tempfile.TemporaryDirectory(prefix="environment-") as folder:
        command = [*_UV, "venv", "--no-project", "--python", sys.executable, folder]
        run(command, failure="Making a virtual environment failed.")
        yield Path(folder, "Scripts/python.exe" if os.name == "nt" else "bin/python")
