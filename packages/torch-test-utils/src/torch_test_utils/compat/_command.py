"""Runs a subprocess, such as uv or pytest, and makes sure that it and all its descendants are gone afterwards."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from .._common.secrets import without_secrets
from ..processes._crashes import Crash, name_crash
from ..processes._tree import ProcessTree
from ._cleanup import uninterrupted

_KEPT_BYTES = 1024 * 1024
_POLL_SECONDS = 0.25
_REMINDER_SECONDS = 30


@dataclass(frozen=True)
class Finished:
    status: int | None
    """The program's exit status, or None if it timed out."""
    output: str
    """The last MiB of the program's combined stdout and stderr."""

    @property
    def crash(self) -> Crash | None:
        return None if self.status is None else name_crash(self.status, self.output)


def say(text: str) -> None:
    """Print a progress message to stderr, with passwords hidden. stdout is reserved for the command's result."""
    print(without_secrets(text), file=sys.stderr, flush=True)


def run(
    command: Sequence[str | Path],
    env: Mapping[str, str],
    timeout: float | None = None,
    doing: str = "",
    *,
    cwd: Path | None = None,
    log: Path | None = None,
    watch: Callable[[], None] | None = None,
) -> Finished:
    """Run a program, wait for it to exit, and then kill any processes that it left behind.

    Args:
        command: The program and its arguments.
        env: The program's environment variables.
        timeout: The number of seconds after which the program is killed.
        doing: A word such as "installing". If it is given, "still installing" is printed every 30 seconds.
        cwd: The program's working directory.
        log: A file to which the output is appended as it arrives.
        watch: A callback that is called several times a second while the program runs, and once after it exits.
    """
    # Send the output to a file. With a pipe, a grandchild process could keep it open, and reading would never finish.
    with log.open("a+b") if log else tempfile.TemporaryFile() as file:
        start = file.tell()
        tree = ProcessTree(Path(command[0]).name)
        try:
            with uninterrupted():
                child = tree.start(
                    command,
                    env={**env, "PYTHONIOENCODING": "utf-8"},
                    cwd=cwd,
                    stdin=subprocess.DEVNULL,
                    stdout=file,
                    stderr=file,
                    start_new_session=True,
                )
            status = _wait(child, timeout, doing, watch)
        finally:
            with uninterrupted():
                tree.kill()
                if watch is not None:
                    watch()
                if log:
                    _hide_secrets(file, start)
        file.seek(max(start, file.seek(0, os.SEEK_END) - _KEPT_BYTES))
        return Finished(status, without_secrets(file.read().decode("utf-8", "replace")))


def _hide_secrets(file: IO[bytes], start: int) -> None:
    """Hide the passwords in the log ``file``, from offset ``start`` on. It may be huge, so it is read line by line."""
    with tempfile.TemporaryFile() as cleaned:
        file.seek(start)
        cleaned.writelines(without_secrets(line.decode("latin-1")).encode("latin-1") for line in file)
        file.seek(start)
        file.truncate()
        cleaned.seek(0)
        shutil.copyfileobj(cleaned, file)


def _wait(
    child: subprocess.Popen[bytes], timeout: float | None, doing: str, watch: Callable[[], None] | None
) -> int | None:
    started, reminders = time.monotonic(), 0
    while timeout is None or time.monotonic() - started < timeout:
        # Wait in short steps, because Ctrl-C does not interrupt a wait on Windows.
        with contextlib.suppress(subprocess.TimeoutExpired):
            return child.wait(_POLL_SECONDS)
        if watch is not None:
            watch()
        if doing and time.monotonic() - started >= (reminders + 1) * _REMINDER_SECONDS:
            reminders += 1
            say(f"  still {doing} after {reminders * _REMINDER_SECONDS} s")
    return None
