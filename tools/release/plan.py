"""Which packages to release, and what in the repository forbids an upload."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone

from packaging.utils import canonicalize_name
from packaging.version import Version

from tools.errors import ToolError
from tools.release.history import History, Tag
from tools.workspace import Package

_CLOCK_SKEW = 60
NEW_COMMIT = "Make a new commit (`git commit --allow-empty` will do) and release that."


@dataclass(frozen=True)
class Decision:
    package: Package
    previous: Tag | None
    """The last release before this version."""
    build: bool
    reason: str


def decide(history: History, packages: Sequence[Package], named: Sequence[str]) -> list[Decision]:
    """One decision for each package that was named, or for all if none was."""
    known = [package.name for package in packages]
    if not known:
        raise ToolError("HEAD has no packages, so there is nothing to release. Commit a folder under packages/.")
    if unknown := [name for name in named if canonicalize_name(name) not in known]:
        raise ToolError(f"HEAD has no package {', '.join(unknown)}. Choose from {', '.join(known)}, or commit it.")
    wanted = {canonicalize_name(name) for name in named}
    version = Version(history.head.stamp.version)

    decisions = []
    for package in packages:
        if wanted and package.name not in wanted:
            continue
        tags = history.tags(package.name)
        previous = next((tag for tag in reversed(tags) if tag.version < version), None)
        if any(tag.version == version and tag.commit == history.head.hash for tag in tags):
            # Built all the same: the tag may stem from another index, such as a test one.
            build, reason = True, "unchanged since its release from this commit, so only missing files are uploaded"
        elif previous is None:
            build, reason = True, "no earlier release tag, so no API to compare with"
        elif history.changed_since(previous, package.name):
            build, reason = True, f"changed since {previous.name}"
        else:
            build, reason = bool(wanted), f"unchanged since {previous.name}"
        decisions.append(Decision(package, previous, build, reason))
    return decisions


def local_refusals(history: History, names: Sequence[str]) -> Iterator[str]:
    """Reasons not to upload these packages that need no index to find."""
    if uncommitted := history.uncommitted():
        yield "\n  ".join(["The tree is dirty, and only HEAD is built. Commit, stash or remove:", *uncommitted])

    head = history.head
    if head.time > time.time() + _CLOCK_SKEW:
        yield (
            f"HEAD is dated in the future ({datetime.fromtimestamp(head.time, timezone.utc)}), so its version would "
            "outrank every release until then. Correct the clock and run `git commit --amend --no-edit`."
        )

    version = Version(head.stamp.version)
    for name in names:
        for tag in history.tags(name)[-1:]:
            if tag.version > version:
                yield f"Version {version} is below the newest published, {tag.name}. Merge that release. {NEW_COMMIT}"
            elif tag.version == version and tag.commit != head.hash:
                yield f"{tag.name} is taken by commit {tag.commit[:7]}, made in the same second as HEAD. {NEW_COMMIT}"
