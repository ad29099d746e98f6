"""Reads and writes the file format of the shipped API database and of ``torch-api record``.

The file is a zip archive with one *recording*, a listing of the API, for each torch release. ``index.json`` gives the
format, the releases, and the first namespace (module or class) of each chunk. The chunks ``0.json``, ``1.json``, ...
hold the namespaces in sorted order, so a check reads only the few chunks that it needs.

A chunk is ``{namespace: [[releases, {entry: "member member ..."}], ...]}``. ``releases`` has one bit for each release
in the index, and ``entry`` is a string that describes the members. The docstring of `_recorder` gives its syntax.
"""

import bisect
import io
import json
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .._common.files import write_atomically
from .._errors import CheckError
from .releases import Release, numbers

FORMAT = 1
SHIPPED = Path(__file__).with_name("torch-api.zip")
MAX_BYTES = 64 * 2**20
_CHUNK_BYTES = 200_000

Namespaces = dict[str, dict[str, str]]
"""The API of one torch release, as ``{module or class: {member: description}}`` (see `_recorder`)."""


class Archive:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._chunks: dict[int, dict[str, Any]] = {}
        try:
            if path.stat().st_size > MAX_BYTES:
                raise ValueError(f"it is larger than {MAX_BYTES >> 20} MB")
            self._zip = zipfile.ZipFile(io.BytesIO(path.read_bytes()))
            if sum(member.file_size for member in self._zip.infolist()) > MAX_BYTES:
                raise ValueError(f"it unpacks to more than {MAX_BYTES >> 20} MB")
            index = self._read("index.json")
            if index["format"] != FORMAT:
                raise CheckError(f"{path} has format {index['format']!r}, not {FORMAT}. Upgrade torch-api-check.")
            self.releases = [Release(str(label), str(version)) for label, version in index["releases"]]
            self._starts: list[str] = list(map(str, index["chunks"]))
        except (OSError, ValueError, LookupError, TypeError, zipfile.BadZipFile) as error:
            raise self._unreadable(error) from None

    def _unreadable(self, error: Exception) -> CheckError:
        return CheckError(f"{self.path} is not a readable recording: {error}. Make it with `torch-api record`.")

    def _read(self, name: str) -> Any:
        try:
            return json.loads(self._zip.read(name))
        except (ValueError, KeyError, RecursionError, zipfile.BadZipFile, zlib.error) as error:
            raise self._unreadable(error) from None

    def _chunk(self, number: int) -> dict[str, Any]:
        if number not in self._chunks:
            self._chunks[number] = self._read(f"{number}.json")
        return self._chunks[number]

    def names(self) -> Iterator[str]:
        for number in range(len(self._starts)):
            yield from self._chunk(number)

    def members(self, namespace: str) -> Iterator[tuple[str, str, int]]:
        """Yield ``(member, description, bit mask over self.releases)`` for the module or class `namespace`."""
        chunk = self._chunk(max(bisect.bisect_right(self._starts, namespace) - 1, 0))
        for releases, entries in chunk.get(namespace, ()):
            for entry, members in entries.items():
                for member in members.split():
                    yield member, entry, releases

    def recordings(self) -> dict[Release, Namespaces]:
        """Return the API of every torch release in the file, in the form that `write` takes."""
        found: list[Namespaces] = [{} for _ in self.releases]
        for namespace in self.names():
            for member, entry, releases in self.members(namespace):
                for bit, recording in enumerate(found):
                    if releases >> bit & 1:
                        recording.setdefault(namespace, {})[member] = entry
        return dict(zip(self.releases, found, strict=True))


def write(path: Path, recordings: Mapping[Release, Namespaces]) -> None:
    """Write the API of each torch release in `recordings` to `path`. The same input always gives the same bytes."""
    releases = sorted(recordings, key=lambda release: numbers(release.version))
    masks: dict[str, dict[tuple[str, str], int]] = defaultdict(lambda: defaultdict(int))
    for bit, release in enumerate(releases):
        for namespace, members in recordings[release].items():
            merged = masks[namespace]
            for member_and_entry in members.items():
                merged[member_and_entry] |= 1 << bit

    starts: list[str] = []
    chunks: list[list[str]] = []
    size = _CHUNK_BYTES
    for namespace in sorted(masks):
        groups: dict[int, dict[str, str]] = defaultdict(dict)
        for (member, entry), mask in sorted(masks[namespace].items()):
            if member.isidentifier() or member.startswith("<"):
                groups[mask][entry] = f"{groups[mask].get(entry, '')} {member}".lstrip()
        if size >= _CHUNK_BYTES:
            starts.append(namespace)
            chunks.append([])
            size = 0
        chunks[-1].append(f"{json.dumps(namespace)}:{json.dumps(sorted(groups.items()), separators=(',', ':'))}")
        size += len(chunks[-1][-1])

    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        texts = {f"{number}.json": "{" + ",".join(chunk) + "}" for number, chunk in enumerate(chunks)}
        texts["index.json"] = json.dumps({"format": FORMAT, "releases": releases, "chunks": starts})
        for name, text in texts.items():
            archive.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_DEFLATED, compresslevel=9)
    try:
        write_atomically(path, content.getvalue())
    except OSError as error:
        raise CheckError(f"cannot write {path}: {error.strerror}. Free some space, or name another file.") from None
