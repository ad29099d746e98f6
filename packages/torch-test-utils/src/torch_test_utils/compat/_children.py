"""Child processes and scratch folders that do not outlive the command, however it is told to stop."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import psutil

_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


class Stopped(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.number = number


@contextlib.contextmanager
def _handled_by(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    # Under nohup, a hang-up stays ignored.
    numbers = [n for n in _STOP_SIGNALS if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


def stoppable() -> contextlib.AbstractContextManager[None]:
    """Turn every request to stop into Stopped, so that cleanup runs."""

    def stop(number: int, frame: FrameType | None) -> None:
        raise Stopped(number)

    return _handled_by(stop)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Put off a request to stop until the block is done. Removing gigabytes takes long enough for a second Ctrl-C."""
    received: list[int] = []
    with _handled_by(lambda number, frame: received.append(number)):
        yield
    if received:
        raise Stopped(received[0])


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    folder = None
    try:
        with _uninterrupted():
            folder = Path(tempfile.mkdtemp(prefix="torch-compat-"))
        yield folder
    finally:
        if folder is not None:
            with _uninterrupted():
                _remove(folder)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    # What is left is read-only. Files may be hard links into a cache, so only Windows, which must, changes those.
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in folders + (files if os.name == "nt" else [])):
            if not path.is_symlink():
                with contextlib.suppress(OSError):
                    path.chmod(stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        print(f"warning: could not remove all of {folder}", file=sys.stderr)


@dataclass(frozen=True)
class Finished:
    status: int | None
    """None if the time ran out."""
    output: str


def run(
    command: Sequence[str | Path], env: Mapping[str, str], timeout: float | None = None, doing: str = ""
) -> Finished:
    """Run a command to its end, then end whatever it left running. If it takes long, say what it is ``doing``."""
    # A file rather than a pipe, which a grandchild could hold open for ever.
    with tempfile.TemporaryFile() as log:
        child = None
        try:
            with _uninterrupted():
                child = subprocess.Popen(
                    command,
                    env={**env, "PYTHONIOENCODING": "utf-8"},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            status = _wait(child, timeout, doing)
        finally:
            if child is not None:
                with _uninterrupted():
                    _kill_family(child)
        log.seek(0)
        return Finished(status, log.read().decode("utf-8", "replace"))


def _wait(child: subprocess.Popen[bytes], timeout: float | None, doing: str) -> int | None:
    waited = 0.0
    while timeout is None or waited < timeout:
        # In steps, because Ctrl-C does not interrupt a wait on Windows.
        with contextlib.suppress(subprocess.TimeoutExpired):
            return child.wait(0.25)
        waited += 0.25
        if doing and waited % 30 == 0:
            print(f"  still {doing} after {waited:.0f} s", file=sys.stderr, flush=True)
    return None


def _kill_family(child: subprocess.Popen[bytes]) -> None:
    descendants = []
    if child.poll() is None:
        with contextlib.suppress(psutil.Error):
            descendants = psutil.Process(child.pid).children(recursive=True)
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
    child.kill()
    for process in descendants:
        with contextlib.suppress(psutil.Error):
            process.kill()
    child.wait()
    if sys.platform == "win32":  # files stay locked until their process is gone
        psutil.wait_procs(descendants, timeout=10)
