"""Remembers, in the results folder, which jobs have finished and on what files, so that a later run can resume."""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from ..._common.files import MIB, read_json, write_atomically
from .._cleanup import SCRATCH_PREFIX, remove_folder, uninterrupted
from .._errors import CommandError
from .sources import CODE_SUFFIXES, stamps

FORMAT = 1
_FILE = ".torch-compat-state"
_MAX_BYTES = 64 * MIB


class State:
    """What earlier runs left in one results folder, as far as it holds for the project's present files."""

    def __init__(self, folder: Path, root: Path, outputs: Sequence[Path]) -> None:
        self.finished: dict[str, str] = {}
        """The key of each job whose results file is current, by the job's name."""
        self.interrupted: list[str] = []
        """The finished jobs of a run that did not reach its end."""
        self.changed: str | None = None
        """The file because of which an interrupted run cannot be resumed."""
        self.scratch = ""
        """The running job's temporary folder. If this process is killed, the next run removes it."""
        self._path, self._root, self._outputs = folder / _FILE, root, outputs
        self._sources: dict[str, str | None] = dict(stamps(root, outputs))
        # The state only saves time, so a file that is damaged or of another format is simply not used.
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
            self._load()

    def _load(self) -> None:
        saved = read_json(self._path, _MAX_BYTES)
        if saved["format"] != FORMAT:
            return
        left = Path(saved["scratch"])
        if (
            left.name.startswith(SCRATCH_PREFIX)
            and left.parent == Path(tempfile.gettempdir())
            and not left.is_symlink()
        ):
            remove_folder(left)
        changed = _first_change(saved["sources"], self._sources)
        if changed is None:
            self.finished, self.interrupted = dict(saved["finished"]), list(saved["interrupted"])
            self._sources |= {name: None for name, stamp in saved["sources"].items() if stamp is None}
        elif saved["interrupted"]:
            self.changed = changed

    def forget(self, job: str) -> None:
        self.finished.pop(job, None)
        self.interrupted = [name for name in self.interrupted if name != job]

    def accept_outputs(self) -> None:
        """Take the files other than code that have changed during the run for its output, such as coverage data."""
        now = stamps(self._root, self._outputs)
        for name in self._sources.keys() | now.keys():
            if name.endswith(CODE_SUFFIXES) or self._sources.get(name, "") in (None, now.get(name)):
                continue
            # A file at the top may be where this command's own output is going, so it is ignored from now on.
            self._sources[name] = now.get(name) if "/" in name else None

    def save(self) -> None:
        members = {"finished": self.finished, "interrupted": self.interrupted, "scratch": self.scratch}
        write_atomically(self._path, json.dumps({"format": FORMAT, **members, "sources": self._sources}))


def _first_change(old: dict[str, str | None], new: dict[str, str | None]) -> str | None:
    for name in sorted(old.keys() | new.keys()):
        is_new_output = name not in old and "/" not in name and not name.endswith(CODE_SUFFIXES)
        if old.get(name, "") not in (None, new.get(name)) and not is_new_output:
            return name
    return None


@contextlib.contextmanager
def locked_state(folder: Path, root: Path, outputs: Sequence[Path]) -> Iterator[State]:
    """Take a results folder for this run alone, and save its state however the run ends."""
    if not folder.exists():  # a folder that was there before may hold files that belong in git
        write_atomically(folder / ".gitignore", "*\n")
    lock = FileLock(folder / f"{_FILE}.lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise CommandError(f"another run is writing to {folder}; wait for it, or choose another --results") from None
    try:
        state = State(folder, root, outputs)
        try:
            yield state
        finally:
            with uninterrupted():
                state.scratch = ""
                state.accept_outputs()
                state.save()
    finally:
        lock.release()
