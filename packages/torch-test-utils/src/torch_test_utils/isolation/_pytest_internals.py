"""The private names of pytest and Python that isolation needs. All are the same in pytest 8 and 9."""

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
    """Returns a folder that is kept as long as any `tmp_path`, unless pytest's plugin for those is switched off."""
    factory: pytest.TempPathFactory | None = getattr(config, "_tmp_path_factory", None)
    return factory.mktemp(name) if factory else None


def interpreter_flags() -> list[str]:
    """Returns such flags as -O, -W and -X, the way multiprocessing hands them down."""
    return list(subprocess._args_from_interpreter_flags())  # type: ignore[attr-defined]
