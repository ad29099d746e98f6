"""Bringing an index in line with a build. The index is the only record of progress, so any run can resume another."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from tools.errors import ToolError
from tools.release.index import Index, PublishedFile
from tools.release.manifest import Release
from tools.release.plan import NEW_COMMIT

_RESUME = "Run the same command again: it uploads only what is missing."


@dataclass(frozen=True)
class Comparison:
    missing: list[str]
    refusals: list[str]


def compare(index: Index, release: Release) -> Comparison:
    published = index.files(release.name)
    missing = [name for name in release.files if name not in published]
    return Comparison(missing, list(_refusals(index, release, published)))


def _refusals(index: Index, release: Release, published: dict[str, PublishedFile]) -> Iterator[str]:
    version = Version(release.version)
    newest = max((file.version for file in published.values() if file.version), default=version)
    if newest > version:
        yield f"{release.name} {version} is below the newest published, {newest}. {NEW_COMMIT}"
    for name, file in published.items():
        if file.version == version and (file.sha256 or index.served_sha256(file)) != release.files.get(name):
            yield f"{name} is already published with other contents, and can never be replaced. {NEW_COMMIT}"


def upload(index: Index, release: Release, dist: Path, missing: list[str]) -> None:
    for name in missing:
        try:
            index.upload(dist / name)
        except ToolError as error:
            if not _arrived(index, release, name):
                raise ToolError(f"{error}\n{_RESUME}") from None


def _arrived(index: Index, release: Release, name: str) -> bool:
    """A server can store a file and still answer with an error."""
    try:
        return name in index.files(release.name)
    except ToolError:
        return False


def confirm(index: Index, release: Release, patience: float) -> None:
    """Raise unless, within `patience` seconds, the index serves exactly the bytes that were built."""
    deadline = time.monotonic() + patience
    while True:
        try:
            served = _served(index, release)
            break
        except ToolError as error:
            # A large index takes a while to show a new file everywhere.
            if time.monotonic() >= deadline:
                raise ToolError(f"The release of {release.name} is not confirmed: {error}\n{_RESUME}") from None
            time.sleep(min(3, patience))
    for name, digests in served.items():
        if wrong := digests - {release.files[name]}:
            raise ToolError(
                f"The index serves {name} with sha256 {min(wrong)}, but {release.files[name]} was built. "
                f"Yank or delete that file. {NEW_COMMIT}"
            )


def _served(index: Index, release: Release) -> dict[str, set[str]]:
    """For each file, the hash that the index lists and the hash of a download."""
    published = index.files(release.name)
    if absent := [name for name in release.files if name not in published]:
        raise ToolError(f"{index.index_url} does not list {', '.join(absent)}. Is that the right --index-url?")
    files = {name: published[name] for name in release.files}
    return {name: set(filter(None, (file.sha256, index.served_sha256(file)))) for name, file in files.items()}
