"""All uses of private pytest and Python APIs by the isolation plugin. They work the same in pytest 8 and 9."""

from __future__ import annotations

import subprocess
from pathlib import Path
from typing import TextIO

import pytest
from _pytest.config import create_terminal_writer


def terminal_output_to(config: pytest.Config, file: TextIO) -> None:
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if reporter is not None:
        reporter._tw = create_terminal_writer(config, file)


def new_temporary_folder(config: pytest.Config, name: str) -> Path | None:
    """Create a folder that pytest keeps as long as a `tmp_path`. Return None if pytest's tmpdir plugin is disabled."""
    factory: pytest.TempPathFactory | None = getattr(config, "_tmp_path_factory", None)
    return factory.mktemp(name) if factory else None


def interpreter_flags() -> list[str]:
    """Return this interpreter's flags, such as -O, -W and -X, to pass to a subprocess as multiprocessing does."""
    return list(subprocess._args_from_interpreter_flags())  # type: ignore[attr-defined]
