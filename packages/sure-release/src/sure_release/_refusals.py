"""Checks that yield reasons not to upload a build. All of them run before the first file is uploaded."""

import time
from collections.abc import Collection, Iterator, Mapping
from datetime import datetime, timezone
from pathlib import Path
from urllib.parse import urlsplit

import trove_classifiers
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from ._archives import Wheel
from ._history import Commit
from ._manifest import Manifest, Release
from ._project import Project
from ._settings import TABLE, Settings
from ._tags import find_tags

_CLOCK_SKEW = 60


def dirty_tree(project: Project, wheels: Path | None) -> Iterator[str]:
    outputs = [project.dist, *(wheels.rglob("*.whl") if wheels else ())]
    if uncommitted := project.history.uncommitted(outputs):
        yield "\n  ".join(["The tree is dirty, and only HEAD is built. Commit, stash or remove:", *uncommitted])


def in_repository(project: Project, manifest: Manifest, *, backport: bool) -> Iterator[str]:
    """Yield the reasons not to upload that can be found without asking an index."""
    head = project.history.head
    by_commit_time = any(project.settings.of(release.name).by_commit_time for release in manifest.packages)
    if by_commit_time and head.time > time.time() + _CLOCK_SKEW:
        yield (
            f"HEAD is dated in the future ({datetime.fromtimestamp(head.time, timezone.utc)}), so its version would "
            "outrank every release until then. Correct the clock and run `git commit --amend --no-edit`."
        )
    for release in manifest.packages:
        yield from release.refusals
        settings, version = project.settings.of(release.name), Version(release.version)
        tags = find_tags(project.history, manifest.tag_patterns[release.name])
        if not backport:
            yield from outranked(release, {tag.version: tag.name for tag in tags}, settings)
        same = [tag for tag in tags if tag.version == version]
        if same and project.history.tags.get(release.tag) != head.hash:
            when = ", made in the same second as HEAD" * settings.by_commit_time
            others = " To release only the other packages, name them." * (len(manifest.packages) > 1)
            yield f"{same[0].name} is taken by commit {same[0].commit[:7]}{when}. {settings.new_version}{others}"


def outranked(release: Release, published: Mapping[Version, str], settings: Settings) -> Iterator[str]:
    """Yield a reason not to upload if the version of `release` is below the newest published version.

    `published` maps each published version to the text that names it in the message, such as its tag.
    """
    version = Version(release.version)
    # A final release is not compared with published pre-releases, because installers prefer it to them anyway.
    newest = max((each for each in published if version.is_prerelease or not each.is_prerelease), default=version)
    if newest <= version:
        return
    now = Version(settings.stamp(Commit("", int(time.time()))).version)
    if not settings.by_commit_time:
        remedy = f"{settings.new_version} For a fix to an older series, pass --backport."
    elif newest < now:
        remedy = f"{settings.new_version} If that release came from another branch, merge it first."
    else:
        remedy = f"No commit made now can pass it. Set leading-number = {newest.major + 1} under [{TABLE}]"
        # The newest published version encodes a time in the future. If it is less than a day ahead, it was probably
        # made from a local time, which can be up to 14 hours ahead of UTC. Then waiting is a remedy too.
        tomorrow = Version(settings.stamp(Commit("", int(time.time()) + 86400)).version)
        remedy += ", or commit again once the time in UTC has passed that version's." if newest < tomorrow else "."
    yield f"{release.name} {version} is below the newest published, {published[newest]}. {remedy}"


def unmet_siblings(release: Release, manifest: Manifest) -> Iterator[Requirement]:
    """Yield the requirements of `release` on other workspace packages that no package in `manifest` satisfies.

    The index must already have a matching version for each of them.
    """
    released = {each.name: each.version for each in manifest.packages}
    for requirement in map(Requirement, release.siblings):
        version = released.get(canonicalize_name(requirement.name))
        if version is None or not requirement.specifier.contains(version, prereleases=True):
            yield requirement


def missing_sibling(release: Release, requirement: Requirement, published: Collection[Version]) -> Iterator[str]:
    if not any(requirement.specifier.contains(version, prereleases=True) for version in published):
        yield (
            f"{release.name} requires `{requirement}`, which this index does not have and this release does not bring. "
            f"Release {requirement.name} with it, by naming both, or correct the requirement."
        )


def is_pypi(upload_url: str) -> bool:
    """Whether an address belongs to PyPI or TestPyPI."""
    return f".{urlsplit(upload_url).hostname}".endswith((".pypi.org", ".pypi.python.org"))


def by_pypi(release: Release, dist: Path) -> Iterator[str]:
    """Yield the reasons for which PyPI would reject a file of `release`.

    Checking in advance avoids a release in which some files are uploaded and the next one is rejected.
    """
    wheels = [name for name in release.files if name.endswith(".whl")]
    for name in wheels:
        platforms = {tag.platform for tag in parse_wheel_filename(name)[3]}
        if any(each.startswith("linux_") and not each.startswith("linux_armv") for each in platforms):
            yield (
                f"PyPI does not take {name}, since a plain Linux wheel may run only where it was built. Build "
                "manylinux wheels, as cibuildwheel does, and pass --wheels FOLDER --no-local-wheel."
            )
    for metadata in (Wheel(dist / name).metadata for name in wheels[:1]):
        if metadata.version.local:
            yield f"PyPI does not take {release.name} {release.version}, since the version has a +local part."
        if any(each.startswith("Private ::") for each in metadata.classifiers):
            yield f"PyPI does not take {release.name}, since it has a `Private ::` classifier. Name another index."
        for unknown in sorted(set(metadata.classifiers) - trove_classifiers.classifiers):
            if not unknown.startswith("Private ::"):
                yield (
                    f"PyPI does not take {release.name}, since it does not know the classifier {unknown!r}. Correct "
                    "that or, if the classifier is new, upgrade trove-classifiers."
                )
        for requirement in metadata.requirements:
            if requirement.url:
                yield f"PyPI does not take {release.name}, since it requires {requirement.name} by URL. Give a version."
