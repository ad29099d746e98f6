"""Reads and writes the JSON file of memory baselines, with a lock so that several processes can use it at once."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from .._common import files
from .._common.versions import parse_release
from ._errors import MeasurementError

if TYPE_CHECKING:
    from filelock import BaseFileLock

FORMAT = 1
FIGURES = ("peak", "retained")
MAX_BYTES = 64 * files.MIB

Baseline: TypeAlias = dict[str, dict[str, int]]
"""The peak and retained bytes on each device, such as ``{"cpu": {"peak": 8, "retained": 4}}``."""
Baselines: TypeAlias = dict[str, dict[str, Baseline]]
"""The content of a baselines file: ``baselines[name of the test or block][torch minor version]``."""


class BaselineFile:
    """A file of memory baselines, which need not exist yet. Any problem with it raises `MeasurementError`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> Baselines:
        """Return the baselines. The file is read only once and the result is cached, so do not modify it."""
        if isinstance(self._first_read, str):
            raise MeasurementError(self._first_read)
        return self._first_read

    @functools.cached_property
    def _first_read(self) -> Baselines | str:
        try:
            # Lock even for reading, because on Windows a writer cannot replace a file that is open.
            with self._explained("read"), self._lock():
                return _load(self.path)
        except MeasurementError as error:
            return str(error)

    @contextmanager
    def editing(self) -> Iterator[Baselines]:
        """Lock the file, yield its current baselines for the caller to modify, and save them if they changed."""
        with self._explained("write"), self._lock():
            baselines = _load(self.path)
            before = _dump(baselines)
            yield baselines
            if (after := _dump(baselines)) != before:
                files.write_atomically(self.path, after)

    def check_writable(self) -> None:
        """Raise `MeasurementError` if the file's folder is read-only, so that `editing` would fail."""
        with self._explained("write"):
            folder = next(parent for parent in self.path.resolve().parents if parent.exists())
            tempfile.TemporaryFile(dir=folder).close()

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise MeasurementError(
                f"cannot {verb} the memory baselines at {self.path}: {error.strerror or error}. Check the "
                "permissions of the file and its folder, or choose another file with -o torch_memory_baselines=PATH."
            ) from None

    def _lock(self) -> BaseFileLock:
        from filelock import FileLock  # slow to import

        # Keep the lock file in the temporary folder. Next to the baselines file it would clutter the repository, and
        # could not be created in a read-only checkout.
        digest = hashlib.sha256(os.fsencode(self.path.resolve())).hexdigest()[:16]
        return FileLock(Path(tempfile.gettempdir(), f"torch-memory-{digest}.lock"), mode=0o666)


def store(baselines: Baselines, name: str, minor: str, baseline: Baseline) -> None:
    """Store ``baseline`` under ``name`` and the torch version ``minor``. Entries for other devices are kept."""
    baselines.setdefault(name, {}).setdefault(minor, {}).update(baseline)


def _dump(baselines: Baselines) -> str:
    """Format ``baselines`` as sorted JSON with one line per torch version, so that diffs are small and merge
    cleanly.
    """
    blocks = []
    for name, by_minor in sorted(baselines.items()):
        minors = sorted(by_minor, key=parse_release)
        lines = ",\n".join(f'      "{minor}": {json.dumps(by_minor[minor], sort_keys=True)}' for minor in minors)
        blocks.append(f"    {json.dumps(name)}: {{\n{lines}\n    }}")
    body = ",\n".join(blocks)
    return f'{{\n  "format": {FORMAT},\n  "baselines": {{\n{body}\n  }}\n}}\n'


def _load(path: Path) -> Baselines:
    text = ""
    try:
        text = files.read_text(path, MAX_BYTES)
        if not text.strip():
            return {}
        document = files.parse_json(text, object_pairs_hook=_without_duplicates)
        version = document.get("format") if isinstance(document, dict) else None
        if type(version) is int and version > FORMAT:
            raise MeasurementError(
                f"{path} has format {version}, but this torch-test-utils reads up to format {FORMAT}. Upgrade it."
            )
        if version != FORMAT or set(document) != {"format", "baselines"}:
            raise ValueError(f'it must hold "format": {FORMAT} and "baselines", and nothing else')
        return _validated(document["baselines"])
    except FileNotFoundError:
        return {}
    except ValueError as error:
        conflict = " It has an unresolved merge conflict." if re.search(r"^<{7} ", text, re.MULTILINE) else ""
        raise MeasurementError(
            f"{path} is not a valid baselines file: {error}.{conflict} Repair it, or delete it and record again."
        ) from None


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"{key!r} appears twice")
        members[key] = value
    return members


def _validated(baselines: Any) -> Baselines:
    for name, by_minor in _members(baselines, "baselines").items():
        for minor, by_device in _members(by_minor, name).items():
            if not re.fullmatch(r"[0-9]{1,9}\.[0-9]{1,9}", minor):
                raise ValueError(f"{minor!r} in {name} is not a torch minor such as '2.8'")
            for device, figures in _members(by_device, f"{name}, torch {minor}").items():
                where = f"{name}, torch {minor}, {device}"
                sizes = _members(figures, where)
                if set(sizes) != set(FIGURES) or any(type(size) is not int or size < 0 for size in sizes.values()):
                    raise ValueError(f"{where} must hold peak and retained as whole bytes, not {json.dumps(sizes):.80}")
    return dict(baselines)


def _members(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{where} must be a JSON object, not {json.dumps(value):.80}")
    return value
