"""Bringing an index in line with a build. The index is the only record of progress, so any run can resume another."""

import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from tools.errors import ToolError
from tools.release.api import check_wheel_api
from tools.release.console import warn
from tools.release.history import Tag
from tools.release.index import AlreadyThere, Index, PublishedFile, Rejected
from tools.release.manifest import Release
from tools.release.plan import NEW_COMMIT

_RESUME = "Run the same command again: it uploads only what is missing."
_CORRECT = (
    "The index will refuse this upload every time. If the fault is in the package, commit a fix and release that. "
    "If it is in the address or in the project's settings on the index, correct that first."
)


@dataclass(frozen=True)
class Comparison:
    missing: list[str]
    refusals: list[str]
    published: dict[str, PublishedFile]


def compare(index: Index, release: Release) -> Comparison:
    published = index.files(release.name)
    missing = [name for name in release.files if name not in published]
    return Comparison(missing, list(_refusals(index, release, published)), published)


def check_untagged_api(
    index: Index,
    release: Release,
    published: dict[str, PublishedFile],
    dist: Path,
    tags: list[Tag],
    accepted: Collection[str],
) -> None:
    """Tags are local, so this clone may lack that of the index's last release. Its wheel then stands in for it."""
    if index.is_test_pypi:  # rehearsals promise nothing
        return
    newest_tagged = max((tag.version for tag in tags if tag.version < Version(release.version)), default=Version("0"))
    wheels = [
        (file.version, name, file)
        for name, file in published.items()
        if name.endswith(".whl") and file.version and newest_tagged < file.version < Version(release.version)
    ]
    if wheels:
        _, name, file = max(wheels)
        warn(f"This clone has no tag for {name}. The release notes may repeat old items; try `git fetch --tags`.")
        (ours,) = (dist / each for each in release.files if each.endswith(".whl"))
        check_wheel_api(index.download(file), ours.read_bytes(), name, accepted)


def warn_if_absent(index: Index, package: str, tag: Tag) -> None:
    """A tag does not say which index its release went to."""
    if all(file.version != tag.version for file in index.files(package).values()):
        warn(f"{package} is skipped, but this index does not have {tag.name}. Name the package to publish it here.")


def _refusals(index: Index, release: Release, published: dict[str, PublishedFile]) -> Iterator[str]:
    version = Version(release.version)
    # Installers pass over a yanked release, so it cannot outrank this one.
    newest = max((file.version for file in published.values() if file.version and not file.yanked), default=version)
    if any(file.yanked and file.version == version for file in published.values()):
        yield f"{release.name} {version} was yanked, so installers would pass over it. {NEW_COMMIT}"
    if newest > version:
        yield f"{release.name} {version} is below the newest published, {newest}. {NEW_COMMIT}"
    for name, file in published.items():
        if file.version == version and (file.sha256 or index.served_sha256(file)) != release.files.get(name):
            yield f"{name} is already published with other contents, and can never be replaced. {NEW_COMMIT}"


def upload(index: Index, release: Release, dist: Path, missing: list[str]) -> None:
    for name in missing:
        try:
            index.upload(dist / name)
        except AlreadyThere:
            continue  # `confirm` finds out whether those are our bytes
        except ToolError as error:
            if not _arrived(index, release, name):
                raise ToolError(f"{error}\n{_CORRECT if isinstance(error, Rejected) else _RESUME}") from None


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
                f"Yank the whole release {release.name} {release.version} there. {NEW_COMMIT}"
            )


def _served(index: Index, release: Release) -> dict[str, set[str]]:
    """For each file, the hash that the index lists and the hash of a download."""
    published = index.files(release.name)
    if absent := [name for name in release.files if name not in published]:
        raise ToolError(f"{index.index_url} does not list {', '.join(absent)}. Is that the right --index-url?")
    files = {name: published[name] for name in release.files}
    return {name: set(filter(None, (file.sha256, index.served_sha256(file)))) for name, file in files.items()}
