"""Uploads the built files that an index does not have yet, and verifies what the index then serves.

No progress is stored locally. Each run asks the index what it has, so any run can resume an interrupted one.
"""

import tempfile
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from packaging.version import Version

from . import _api
from ._archives import Wheel
from ._console import progress, warn
from ._errors import ReleaseError
from ._index import AlreadyThere, Index, PublishedFile, Rejected
from ._manifest import Release
from ._settings import Settings
from ._tags import Tag

_RESUME = "Run the same command again: it uploads only what is missing."
_CORRECT = (
    "The index will refuse this upload every time. If the fault is in the package, commit a fix and release that. "
    "If it is in the address or in the project's settings on the index, correct that first."
)


def installable(published: Mapping[str, PublishedFile]) -> set[Version]:
    """Return the versions among the `published` files that pip can choose, that is, those that are not yanked."""
    return {file.version for file in published.values() if file.version and not file.yanked}


def conflicts(
    index: Index, release: Release, published: Mapping[str, PublishedFile], settings: Settings
) -> Iterator[str]:
    """Yield reasons not to upload: the index has this version already, but yanked or with other contents."""
    version = Version(release.version)
    if any(file.yanked and file.version == version for file in published.values()):
        yield f"{release.name} {version} was yanked, so installers would pass over it. {settings.new_version}"
    for name, file in published.items():
        if file.version == version and (file.sha256 or index.served_sha256(file)) != release.files.get(name):
            yield (
                f"{name} is already published with other contents, and can never be replaced. {settings.new_version} "
                "To complete an upload that stopped, use --prebuilt with the dist/ folder of that run."
            )


def untagged_api_breaks(
    index: Index,
    release: Release,
    published: Mapping[str, PublishedFile],
    dist: Path,
    tags: Sequence[Tag],
    settings: Settings,
    accepted: Collection[str],
) -> Iterator[str]:
    """Yield the API breaks since the index's last release, if this clone has no git tag for that release.

    The usual API check compares with the last tag. Without that tag, the published wheel is downloaded instead.
    """
    if index.is_test_pypi or "api" in settings.skip_checks:  # nobody relies on the API of a TestPyPI upload
        return
    version = Version(release.version)
    tagged = max((tag.version for tag in tags if tag.version < version and not tag.version.is_prerelease), default=None)
    wheels = [
        (file.version, name)
        for name, file in published.items()
        if name.endswith(".whl") and file.version and file.version < version
        if not (file.version.is_prerelease or file.yanked or (tagged and file.version <= tagged))
    ]
    if not wheels:
        return
    last, name = max(wheels)
    warn(f"This clone has no tag for {name}. The release notes may repeat old items; try `git fetch --tags`.")
    if _api.announces_breaks(last, version, settings):
        return
    with tempfile.TemporaryDirectory(prefix="published-") as folder, progress(f"Comparing the API with {name}"):
        with (download := Path(folder, Path(name).name)).open("wb") as file:
            file.writelines(index.download(published[name]))
        ours = next(dist / each for each in release.files if each.endswith(".whl"))
        breaks = _api.find_breaks(Wheel(download).sources, Wheel(ours), accepted)
    if breaks:
        yield _api.describe(breaks, name, settings)


def warn_if_absent(index: Index, package: str, tag: Tag) -> None:
    """Warn if `index` lacks the release `tag` of `package`, which is being skipped because it has not changed.

    That happens if the release was uploaded to a different index.
    """
    if all(file.version != tag.version for file in index.files(package).values()):
        warn(f"{package} is skipped, but this index does not have {tag.name}. Name the package to publish it here.")


def upload(index: Index, release: Release, dist: Path, missing: list[str]) -> None:
    for name in missing:
        try:
            # `announce=False`, because twine prints its own "Uploading" line and, on a terminal, a progress bar.
            with progress(f"Uploading {name} ({(dist / name).stat().st_size / 2**20:.1f} MiB)", announce=False):
                index.upload(dist / name)
        except AlreadyThere:
            continue  # `confirm` later checks that the file on the index has the same hash as ours
        except ReleaseError as error:
            if not _arrived(index, release, name):
                raise ReleaseError(f"{error}\n{_CORRECT if isinstance(error, Rejected) else _RESUME}") from None


def _arrived(index: Index, release: Release, name: str) -> bool:
    """Return whether the index lists the file `name` after a failed upload.

    A server can store a file and still answer with an error.
    """
    try:
        return name in index.files(release.name)
    except ReleaseError:
        return False


def confirm(index: Index, release: Release, patience: float, settings: Settings) -> None:
    """Download the files of `release` from `index`, and raise `ReleaseError` unless they match the built files.

    Keep trying for up to `patience` seconds while a file is not available yet.
    """
    deadline = time.monotonic() + patience
    pause = 0.25
    while True:
        try:
            served = _served(index, release)
            break
        except ReleaseError as error:
            # Retry until the deadline, because a large index takes a while to show a new file on all of its servers.
            if time.monotonic() >= deadline:
                raise ReleaseError(f"The release of {release.name} is not confirmed: {error}\n{_RESUME}") from None
            time.sleep(pause := min(2 * pause, 5, patience))
    for name, digests in served.items():
        if wrong := digests - {release.files[name]}:
            raise ReleaseError(
                f"The index serves {name} with sha256 {min(wrong)}, but {release.files[name]} was built. "
                f"Yank the whole release {release.name} {release.version} there. {settings.new_version}"
            )


def _served(index: Index, release: Release) -> dict[str, set[str]]:
    """Return, for each file of `release`, a set with the sha256 that the index lists and the sha256 of a download."""
    published = index.files(release.name)
    if absent := [name for name in release.files if name not in published]:
        raise ReleaseError(f"{index.index_url} does not list {', '.join(absent)}. Is that the right --index-url?")
    files = {name: published[name] for name in release.files}
    return {name: set(filter(None, (file.sha256, index.served_sha256(file)))) for name, file in files.items()}
