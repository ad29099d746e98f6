"""Finding and naming release tags. A tag *pattern* is a tag name with `{version}` in it, such as `v{version}`."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from ._history import History

UNNAMED_PATTERNS = ("v{version}", "{version}", "v.{version}", "release-{version}", "release/{version}")


@dataclass(frozen=True)
class Tag:
    name: str
    version: Version
    commit: str
    pattern: str


def named_patterns(package: str) -> list[str]:
    """Return the common tag patterns that include the name `package`. The first, `NAME-v{version}`, is the default."""
    spellings = dict.fromkeys([package, package.replace("-", "_"), package.replace("-", ".")])
    joints = ("-v", "-", "@", "@v", "==", "/v", "/", "_v")
    return [f"{spelling}{joint}{{version}}" for spelling in spellings for joint in joints]


def find_tags(history: History, patterns: Iterable[str]) -> list[Tag]:
    """Return the repository's tags that match one of `patterns`, lowest version first."""
    found: dict[str, Tag] = {}
    for pattern in patterns:
        prefix, _, suffix = pattern.partition("{version}")
        for name, commit in history.tags.items():
            text = name[len(prefix) : len(name) - len(suffix)]
            # A tag that is only a number or a date, such as 2024 or 2024-07, does not count as a version.
            if name.startswith(prefix) and name.endswith(suffix) and re.match(r"\d" if prefix else r"\d+\.", text):
                try:
                    found.setdefault(name, Tag(name, Version(text), commit, pattern))
                except InvalidVersion:
                    continue
    return sorted(found.values(), key=lambda tag: tag.version)


def in_project_style(history: History, patterns: Sequence[str]) -> list[str]:
    """Reorder `patterns` so that the one that matches the newest tag is first. New tags use the first pattern."""
    tags = find_tags(history, patterns)
    return sorted(patterns, key=lambda pattern: not (tags and pattern == tags[-1].pattern))


def tag_for(history: History, patterns: Sequence[str], version: str) -> str:
    """Return the tag name for releasing HEAD as `version`: HEAD's existing tag for that version, or else a new name."""
    on_head = (tag for tag in find_tags(history, patterns) if tag.commit == history.head.hash)
    existing = next((tag.name for tag in on_head if tag.version == Version(version)), None)
    return existing or patterns[0].replace("{version}", version)


def last_release(history: History, patterns: Sequence[str], version: Version) -> Tag | None:
    """Return the tag of the release before `version`, for comparing the API and the changelog. It may be None.

    If `version` is a final release, pre-releases are skipped, unless there is no earlier final release.
    """
    earlier = [
        tag
        for tag in find_tags(history, patterns)
        if tag.version < version or (tag.version == version and tag.commit != history.head.hash)
    ]
    finals = [tag for tag in earlier if version.is_prerelease or not tag.version.is_prerelease]
    return next(reversed(finals or earlier), None)
