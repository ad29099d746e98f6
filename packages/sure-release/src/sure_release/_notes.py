"""Finds a package's changelog, and gets its release notes from there."""

import re
from pathlib import PurePosixPath

from packaging.utils import canonicalize_name
from packaging.version import Version

from . import _changelog
from ._console import warn
from ._errors import ReleaseError
from ._files import parse
from ._history import LINK_MODE
from ._settings import TABLE
from ._tags import UNNAMED_PATTERNS, Tag
from ._workspace import Package, Workspace

NO_NOTES = "No changes are listed in the changelog."
_FILE_NAME = re.compile(r"(change_?log|changes|history|news|releases?([-_]notes)?)(\.md|\.rst|\.txt)?", re.IGNORECASE)


def release_notes(workspace: Workspace, package: Package, version: Version, previous: Tag | None) -> str:
    """Return the release notes for `version` of `package`, taken from its changelog.

    A changelog that cannot be parsed gives only a warning, unless the setting `require-changelog` is on.
    """
    path = _find(workspace, package)
    if path is None:
        if package.settings.require_changelog or package.settings.changelog:
            raise ReleaseError(
                f"HEAD has no changelog for {package.name}. Commit {package.settings.changelog or 'CHANGELOG.md'}, or "
                f"correct `changelog` and `require-changelog` under [{TABLE}] in {workspace.project.settings.file}."
            )
        return NO_NOTES
    try:
        notes = _read(workspace, package, path, version, previous)
    except ReleaseError as error:
        if package.settings.require_changelog:
            raise
        warn(f"{package.name} gets no release notes. {error}")
        return NO_NOTES
    if not notes:
        warn(f"{path} lists nothing new for {package.name}.")
    return notes or NO_NOTES


def _find(workspace: Workspace, package: Package) -> PurePosixPath | None:
    entries, project = workspace.history.entries(workspace.history.head.hash), workspace.project.folder
    if package.settings.changelog:
        path = project / package.settings.changelog
        return path if path in entries else None
    found = [path for path in entries if _FILE_NAME.fullmatch(path.name) and entries[path].mode != LINK_MODE]
    folders = (top / below for top in (package.folder, project) for below in ("", "docs", "doc", "docs/source"))
    return next((path for folder in folders for path in found if path.parent == folder), None)


def _read(workspace: Workspace, package: Package, path: PurePosixPath, version: Version, previous: Tag | None) -> str:
    history = workspace.history
    text = parse(history.read(history.head.hash, path), str(path), str)
    is_own = package.folder != workspace.project.folder and path.is_relative_to(package.folder)
    alone = is_own or len(workspace.packages) == 1

    def is_package(name: str) -> bool:
        # Also accept the name of a package that has since been removed, because its old items stay in the changelog.
        return name in workspace.packages or name in history.former_folder_names

    def is_for_package(title: str) -> bool:
        words = {canonicalize_name(re.sub(r"[-@]v?\d+\..*", "", word)) for word in re.findall(r"[\w.@-]+", title)}
        named = words & workspace.packages.keys()
        return alone or (package.name in named if named else package.tag_patterns[0] in UNNAMED_PATTERNS)

    if _changelog.is_dated(text):
        before = history.read(previous.commit, path).decode("utf-8-sig", "replace") if previous else ""
        return _changelog.dated_notes(str(path), package.name, text, before, is_package, alone=alone)
    if package.settings.by_commit_time and "unreleased" not in text.lower():
        raise ReleaseError(
            f"{path} has no heading `## YYYY-MM-DD`. Use those, since a commit cannot hold its own version."
        )
    return _changelog.version_notes(str(path), text, version, is_for_package)
