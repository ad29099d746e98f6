"""Finds the project that the command was started in, and the folders of its packages, without running any build."""

import configparser
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from ._errors import ReleaseError
from ._files import parse_toml, table
from ._history import History
from ._layout import PROJECT_FILES
from ._settings import TABLE, ProjectSettings, Settings, read_settings

PYPROJECT = "pyproject.toml"


@dataclass(frozen=True)
class Member:
    """A folder that holds one package, with the facts that can be read from its files without running a build."""

    folder: PurePosixPath
    pyproject: dict[str, Any]
    name: str | None
    unpublished: str | None
    """The reason why the package is released only if the user names it, such as a `Private ::` classifier.

    It is None for an ordinary package.
    """


class Project:
    """The project as it is committed in HEAD. Its `folder` is relative to the root of the repository."""

    def __init__(self, start: Path) -> None:
        self.history = History(start)
        self._files = self.history.entries(self.history.head.hash)
        self._folders = sorted({path.parent for path in self._files if path.name in PROJECT_FILES})
        here = PurePosixPath(start.resolve().relative_to(self.history.root.resolve()).as_posix())
        enclosing = [folder for folder in (here, *here.parents) if folder in self._folders]
        if not enclosing:
            raise ReleaseError(
                f"HEAD has no pyproject.toml or setup.py in {start} or above it. Commit one, or run the command in a "
                f"package's folder. For several packages, commit a pyproject.toml with `packages` under [{TABLE}]."
            )
        self.folder = enclosing[0]
        for outer in enclosing[1:]:
            if self.folder in self._listed_folders(outer):
                raise ReleaseError(
                    f"{self.folder} belongs to the workspace in {self.history.root / outer}. "
                    "Run the command there, and name a package to release only that."
                )
        self.settings = self._settings(self.folder)
        self.dist = self.history.root / self.folder / "dist"

    def members(self) -> list[Member]:
        """Return the project's packages.

        They are the folders in the setting `packages`, or else the members of uv's workspace, or else the project's own
        folder.
        """
        listed = self._listed_folders(self.folder)
        for pattern in self.settings.folders or ():
            if not self._matching(self.folder, [pattern]):
                raise ReleaseError(
                    f"{self.settings.file}: [{TABLE}] `packages` has {pattern!r}, but HEAD has no packages there. "
                    "Correct it, or commit a folder with a pyproject.toml or setup.py."
                )
        found = [self._member(folder, in_workspace=len(listed) > 1) for folder in listed or [self.folder]]
        members = [member for member in found if member.name or member.folder / "setup.py" in self._files]
        if not members:
            raise ReleaseError(
                f"HEAD has no packages: {self.settings.file} has no [project] table with a name, and there is no "
                f"setup.py. If the packages are in other folders, list those as `packages` under [{TABLE}]."
            )
        return members

    def check_paths(self, member: Member, settings: Settings) -> None:
        """Raise `ReleaseError` if `extra-paths` or `version-file` in `settings` names a path that HEAD does not have.

        Such a typo would otherwise go unnoticed: a change in the intended `extra-paths` would not trigger a release,
        and the version file would be written outside the package.
        """
        wanted = [("extra-paths", path, self.folder / path) for path in settings.extra_paths]
        if settings.version_file:
            wanted.append(("version-file", settings.version_file, (member.folder / settings.version_file).parent))
        for key, value, path in wanted:
            if not any(file.is_relative_to(path) for file in self._files):
                raise ReleaseError(
                    f"{self.settings.file}: [{TABLE}] `{key}` has {value!r}, but HEAD has no {path}. "
                    "Correct the path, which takes no wildcards, or commit it."
                )

    def pyproject(self, folder: PurePosixPath, commit: str | None = None) -> dict[str, Any]:
        path = folder / PYPROJECT
        return parse_toml(self.history.read(commit or self.history.head.hash, path), str(path))

    def _settings(self, folder: PurePosixPath) -> ProjectSettings:
        return read_settings(self.pyproject(folder), str(folder / PYPROJECT))

    def _listed_folders(self, root: PurePosixPath) -> list[PurePosixPath]:
        if patterns := self._settings(root).folders:
            return self._matching(root, patterns)
        if workspace := table(self.pyproject(root), "tool", "uv", "workspace"):
            excluded = self._matching(root, workspace.get("exclude", ()))
            return [each for each in self._matching(root, [".", *workspace.get("members", ())]) if each not in excluded]
        return []

    def _matching(self, root: PurePosixPath, patterns: Iterable[str]) -> list[PurePosixPath]:
        wanted = [PurePosixPath(pattern).parts for pattern in patterns]
        inside = (folder for folder in self._folders if folder.is_relative_to(root))
        return [folder for folder in inside if any(_fits(folder.relative_to(root).parts, each) for each in wanted)]

    def _member(self, folder: PurePosixPath, *, in_workspace: bool) -> Member:
        pyproject = self.pyproject(folder)
        if folder != self.folder and "sure-release" in table(pyproject, "tool"):
            raise ReleaseError(
                f"{folder / PYPROJECT}: [{TABLE}] would be ignored here. "
                f"Move it to {self.settings.file}, as [{TABLE}.package.NAME]."
            )
        name = table(pyproject, "project").get("name") or table(pyproject, "tool", "poetry").get("name")
        name = name or _name_in_setup_cfg(self.history.read(self.history.head.hash, folder / "setup.cfg"))
        unpublished = None
        if in_workspace and not self.settings.folders:
            if not table(pyproject, "tool", "uv").get("package", "build-system" in pyproject):
                unpublished = "uv does not treat it as a package"
            elif any(each.startswith("Private ::") for each in table(pyproject, "project").get("classifiers", ())):
                unpublished = "it has a `Private ::` classifier"
        return Member(folder, pyproject, name and str(name), unpublished)


def _fits(parts: tuple[str, ...], pattern: tuple[str, ...]) -> bool:
    """Match the parts of a path against those of a glob pattern, where `**` stands for any number of folders."""
    if pattern[:1] == ("**",):
        return any(_fits(parts[skipped:], pattern[1:]) for skipped in range(len(parts) + 1))
    if not (parts and pattern):
        return parts == pattern
    return fnmatchcase(parts[0], pattern[0]) and _fits(parts[1:], pattern[1:])


def _name_in_setup_cfg(content: bytes) -> str | None:
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read_string(content.decode(errors="replace"))
    except configparser.Error:
        return None  # the build back end will report the syntax error
    return parser.get("metadata", "name", fallback=None)
