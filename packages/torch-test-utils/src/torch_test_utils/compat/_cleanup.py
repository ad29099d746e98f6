"""Signal handling and temporary folders, so that the command cleans up even after Ctrl-C or SIGTERM."""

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
    """Raised when the command receives a signal such as SIGINT or SIGTERM. ``number`` is the signal's number."""

    def __init__(self, number: int) -> None:
        self.number = number


@contextlib.contextmanager
def _handled_by(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    # If SIGHUP is already ignored, as under nohup, leave it ignored.
    numbers = [n for n in _STOP_SIGNALS if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


def stoppable() -> contextlib.AbstractContextManager[None]:
    """Return a context manager in which SIGINT, SIGTERM and SIGHUP raise `Stopped`, so that ``finally`` blocks run."""

    def stop(number: int, frame: FrameType | None) -> None:
        raise Stopped(number)

    return _handled_by(stop)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Delay stop signals such as Ctrl-C until the ``with`` block ends, and then raise `Stopped`.

    This protects cleanup code: deleting an environment of several gigabytes takes long enough for the user to press
    Ctrl-C a second time.
    """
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
    # Anything that rmtree left behind is read-only, so make the folders writable and try again. Files are made writable
    # only on Windows, which cannot delete them otherwise. We avoid it elsewhere because a file may be a hard link into
    # uv's cache, and chmod would change the cached file too.
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in folders + (files if os.name == "nt" else [])):
            if not path.is_symlink():
                with contextlib.suppress(OSError):
                    path.chmod(stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        print(f"warning: could not remove all of {folder}", file=sys.stderr)
