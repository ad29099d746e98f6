"""The baselines file: JSON that several processes may read and update at once."""

from __future__ import annotations

import hashlib
import json
import os
import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from ._errors import MeasurementError

if TYPE_CHECKING:
    from filelock import BaseFileLock

FORMAT = 1
FIGURES = ("peak", "retained")

Baseline: TypeAlias = dict[str, dict[str, int]]  # the bytes of each figure, by device
_Baselines: TypeAlias = dict[str, dict[str, Baseline]]  # by name, then by torch minor


def read_baseline(path: Path, name: str, minor: str) -> Baseline:
    """What is stored for one name and torch minor, which may be nothing."""
    with _lock(path):  # Windows cannot replace a file that someone is reading
        return _load(path).get(name, {}).get(minor, {})


def write_baseline(path: Path, name: str, minor: str, baseline: Baseline) -> None:
    """Store the figures of the given devices, and leave all else as it is."""
    path = path.resolve()
    with _lock(path):
        baselines = _load(path)
        baselines.setdefault(name, {}).setdefault(minor, {}).update(baseline)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
        draft.write_text(_dump(baselines), encoding="utf-8", newline="\n")
        os.replace(draft, path)


def _lock(path: Path) -> BaseFileLock:
    from filelock import FileLock  # slow to import

    # Beside the file, the lock would litter the repository and need a writable checkout.
    digest = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:16]
    return FileLock(Path(tempfile.gettempdir(), f"torch-memory-{digest}.lock"), mode=0o666)


def _dump(baselines: _Baselines) -> str:
    """Sorted, with a line for each torch minor, so that diffs are small and branches merge."""
    blocks = []
    for name, by_minor in sorted(baselines.items()):
        minors = sorted(by_minor, key=lambda minor: tuple(map(int, minor.split("."))))
        lines = ",\n".join(f'      "{minor}": {json.dumps(by_minor[minor], sort_keys=True)}' for minor in minors)
        blocks.append(f"    {json.dumps(name)}: {{\n{lines}\n    }}")
    body = ",\n".join(blocks)
    return f'{{\n  "format": {FORMAT},\n  "baselines": {{\n{body}\n  }}\n}}\n'


def _load(path: Path) -> _Baselines:
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return {}
    if not data.strip():
        return {}
    try:
        document = json.loads(data, object_pairs_hook=_without_duplicates)
        version = document.get("format") if isinstance(document, dict) else None
        if type(version) is int and version > FORMAT:
            raise MeasurementError(
                f"{path} has format {version}, but this torch-test-utils reads up to format {FORMAT}. Upgrade it."
            )
        if version != FORMAT or set(document) != {"format", "baselines"}:
            raise ValueError(f'it must hold "format": {FORMAT} and "baselines", and nothing else')
        return _validated(document["baselines"])
    except ValueError as error:
        conflict = " It has an unresolved merge conflict." if re.search(rb"^<{7} ", data, re.MULTILINE) else ""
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


def _validated(baselines: Any) -> _Baselines:
    for name, by_minor in _members(baselines, "baselines").items():
        for minor, by_device in _members(by_minor, name).items():
            if not re.fullmatch(r"[0-9]+\.[0-9]+", minor):
                raise ValueError(f"{minor!r} in {name} is not a torch minor such as '2.8'")
            for device, figures in _members(by_device, f"{name}, torch {minor}").items():
                where = f"{name}, torch {minor}, {device}"
                sizes = _members(figures, where)
                if set(sizes) != set(FIGURES) or any(type(size) is not int or size < 0 for size in sizes.values()):
                    raise ValueError(f"{where} must hold peak and retained as whole bytes, not {json.dumps(sizes)}")
    return dict(baselines)


def _members(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{where} must be a JSON object, not {json.dumps(value)}")
    return value
