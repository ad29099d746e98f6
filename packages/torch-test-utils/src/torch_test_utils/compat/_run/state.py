"""Records which jobs have finished and which project files they tested, so that a later command can skip them.

The record is a hidden file in the results folder.
"""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

from filelock import FileLock, Timeout

from ..._common.files import MIB, read_json, write_atomically
from ..._core.results import is_own_file
from ..._core.sources import HAND_WRITTEN_SUFFIXES, MAX_IGNORED_FILES, ignored_stamps, stamps, tracked_files
from .._cleanup import SCRATCH_PREFIX, remove_folder, uninterrupted
from .._command import say
from .._errors import CommandError
from .installation import Installation
from .job import Job

FORMAT = 3
_FILE = ".torch-compat-state"
_MAX_BYTES = 64 * MIB


class _Finished(TypedDict):
    key: str
    files: dict[str, str]
    """Maps the job's results file, and each file or folder outside the project that the job used, to its hash."""


class State:
    """The record of the jobs that earlier commands finished in one results folder.

    The record is discarded on loading if any of the project's files has changed since it was saved.
    """

    def __init__(self, folder: Path, installation: Installation) -> None:
        self.finished: dict[str, _Finished] = {}
        """The finished jobs, by name. They all tested the project's files as they are now."""
        self.interrupted: list[str] = []
        """The names of the jobs that finished before their ``torch-compat run`` was interrupted.

        The next run skips them.
        """
        self.changed: str | None = None
        """The name of a changed file that prevents resuming the interrupted run, if there is one."""
        self.scratch = ""
        """The running job's temporary folder. If this process is killed, the next run removes it."""
        self._path, self._installation = folder / _FILE, installation
        self._sources = self._stamps()
        self._ignored = ignored_stamps(installation.project.root, installation.outputs)
        # This file is only a cache, so ignore it if it is damaged or has another format.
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
        earlier, now = saved["sources"] | (saved["ignored"] or {}), self._sources | (self._ignored or {})
        # A file that the last run replaced with its report, such as an empty page, is not a changed source file.
        root = self._installation.project.root
        kept = {name: text for name, text in earlier.items() if name in now or not is_own_file(root / name)}
        changed = _first_change(kept, now)
        if changed is None:
            self.finished, self.interrupted = dict(saved["finished"]), list(saved["interrupted"])
        elif saved["interrupted"]:
            self.changed = changed

    def _stamps(self) -> dict[str, str]:
        """Fingerprint the project's files, and any files that the user keeps in the results folder."""
        folder = self._path.parent
        others = stamps(folder, self._installation.outputs).items()
        return self._installation.stamps() | {str(folder / name): text for name, text in others if name[0] != "."}

    def record(self, job: Job, *, is_final: bool = True) -> None:
        """Record that ``job`` has ended.

        Pass ``is_final=False``, as after a failed install, to make the next run redo it.
        """
        files = {str(path): self._installation.built_from(path) for path in (job.results, *job.outside_inputs)}
        earlier = self.finished.get(job.name, _Finished(key="", files={}))["files"]
        self.finished[job.name] = _Finished(key=job.key if is_final else "", files=earlier | files)

    def is_done(self, job: Job) -> bool:
        """Tell whether ``job`` has run with the same options on the same files, and its results file is unchanged."""
        saved = self.finished.get(job.name)
        if saved is None or saved["key"] != job.key:
            return False
        if self._ignored is None:
            say(
                f"{job.cell} runs again: the project has more than {MAX_IGNORED_FILES:,} files that git ignores, "
                "too many to check for changes."
            )
            return False
        return all(self._installation.built_from(Path(path)) == text for path, text in saved["files"].items())

    def forget(self, job: str) -> None:
        self.finished.pop(job, None)
        self.interrupted = [name for name in self.interrupted if name != job]

    def accept_outputs(self) -> None:
        """Update the saved fingerprints of the files that the tests may have written, such as coverage data.

        A change to those during the run must not make the results count as out of date. Source code, documentation and
        files that git tracks keep their fingerprints from before the run, so an edit during the run is noticed later.
        """
        root = self._installation.project.root
        tracked = tracked_files(root)

        def is_input(name: str) -> bool:
            return name in tracked or name.endswith(HAND_WRITTEN_SUFFIXES)

        inputs = {name: text for name, text in self._sources.items() if is_input(name)}
        self._sources = inputs | {name: text for name, text in self._stamps().items() if not is_input(name)}
        if self._ignored is not None:
            self._ignored = ignored_stamps(root, self._installation.outputs)

    def save(self) -> None:
        members = {"finished": self.finished, "interrupted": self.interrupted, "scratch": self.scratch}
        files = {"sources": self._sources, "ignored": self._ignored}
        write_atomically(self._path, json.dumps({"format": FORMAT, **members, **files}))


def _first_change(old: dict[str, str], new: dict[str, str]) -> str | None:
    return next((name for name in sorted(old.keys() | new.keys()) if old.get(name) != new.get(name)), None)


@contextlib.contextmanager
def locked_state(folder: Path, installation: Installation) -> Iterator[State]:
    """Lock the results ``folder`` and yield its `State`. The state is saved on exit, even after an error or Ctrl-C."""
    # Add a .gitignore only to a new folder, since an existing one may hold files that belong in git.
    if not folder.exists():
        write_atomically(folder / ".gitignore", "*\n")
    lock = FileLock(folder / f"{_FILE}.lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise CommandError(f"another run is writing to {folder}; wait for it, or choose another --results") from None
    try:
        state = State(folder, installation)
        try:
            yield state
        finally:
            with uninterrupted():
                state.scratch = ""
                state.accept_outputs()
                state.save()
    finally:
        lock.release()
