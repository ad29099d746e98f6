"""Runs another program, such as uv or pytest, so that neither it nor anything that it starts is left running."""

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
    """Standard output and standard error together; only their last MiB."""

    @property
    def crash(self) -> Crash | None:
        return None if self.status is None else name_crash(self.status, self.output)


def say(text: str) -> None:
    """Print progress. It goes to standard error, so that standard output holds only a command's result."""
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
    """Run a program to its end, then end whatever it left running.

    Args:
        command: the program and its arguments.
        env: its environment variables.
        timeout: the seconds after which it is killed.
        doing: a word such as "installing", for a reminder that is printed while the program takes long.
        cwd: the folder to run it in.
        log: a file to append the output to, as it arrives.
        watch: called several times a second while the program runs, and once after its end.
    """
    # The output goes to a file and not to a pipe, because a grandchild could hold a pipe open for ever.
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
    """Take passwords out of what the program has appended to a log, line by line, since a log may be huge."""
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
