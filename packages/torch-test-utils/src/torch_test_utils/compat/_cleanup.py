"""Makes sure that a command cleans up, however it is told to stop, and gives it scratch folders."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType

SCRATCH_PREFIX = "torch-compat-"
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


class Stopped(KeyboardInterrupt):
    """Raised when the command receives a signal to stop. ``number`` is the signal's number."""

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
    """Return a context in which each signal to stop raises `Stopped`, so that cleanup code runs."""

    def stop(number: int, frame: FrameType | None) -> None:
        raise Stopped(number)

    return _handled_by(stop)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off a request to stop until the block is done. Removing gigabytes takes long enough for a second Ctrl-C."""
    received: list[int] = []
    with _handled_by(lambda number, frame: received.append(number)):
        yield
    if received:
        raise Stopped(received[0])


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Make a temporary folder that is removed when the block ends, even on a second Ctrl-C."""
    folder = None
    try:
        with uninterrupted():
            folder = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX))
        yield folder
    finally:
        if folder is not None:
            with uninterrupted():
                remove_folder(folder)


def remove_folder(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    # Whatever is left is read-only. A file may be a hard link into a cache, whose permissions must not change,
    # so files are made writable only on Windows, which cannot delete them otherwise.
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in folders + (files if os.name == "nt" else [])):
            if not path.is_symlink():
                with contextlib.suppress(OSError):
                    path.chmod(stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        print(f"warning: could not remove all of {folder}", file=sys.stderr)
