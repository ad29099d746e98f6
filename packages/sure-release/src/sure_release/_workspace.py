"""The packages of a project, with their names, versions, requirements and tag patterns."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from . import _stamping
from ._archives import Metadata
from ._backend import Backend, BuildEnvironments
from ._errors import ReleaseError
from ._files import table
from ._history import Commit
from ._project import PYPROJECT, Member, Project
from ._settings import TABLE, Settings
from ._tags import UNNAMED_PATTERNS, find_tags, in_project_style, named_patterns, tag_for
from ._tree import Tree

_READS_TAGS = re.compile(r"scm|vcs|dynamic.versioning|versioningit|versioneer|git.versioning|\bpbr\b", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Package:
    name: str
    member: Member
    settings: Settings
    tag_patterns: list[str]
    """The patterns that the package's release tags may have, such as `v{version}`. A new tag uses the first pattern."""

    @property
    def folder(self) -> PurePosixPath:
        return self.member.folder


def has_version_from_tag(member: Member) -> bool:
    requirements = " ".join(map(str, table(member.pyproject, "build-system").get("requires", ())))
    is_pdm_scm = table(member.pyproject, "tool", "pdm", "version").get("source") == "scm"
    return "version" not in table(member.pyproject, "project") and (
        is_pdm_scm or bool(_READS_TAGS.search(requirements))
    )


class Workspace:
    """All packages of the project at HEAD. A project with a single package is treated as a workspace of one."""

    def __init__(self, project: Project, scratch: Path, python: str, as_version: str | None = None) -> None:
        self.project, self.history, self.scratch = project, project.history, scratch
        self.environments = BuildEnvironments(scratch, python)
        self.as_version = as_version
        self._trees: dict[str, Tree] = {}
        self._metadata: dict[PurePosixPath, Metadata] = {}
        self.packages: dict[str, Package] = {}
        members = project.members()
        for member in members:
            name = canonicalize_name(member.name) if member.name else self._ask_for_name(member)
            if other := self.packages.get(name):
                raise ReleaseError(
                    f"{other.folder} and {member.folder} both hold a package named {name}. "
                    f"Rename one, or list the folders to release as `packages` under [{TABLE}]."
                )
            settings = project.settings.of(name)
            project.check_paths(member, settings)
            alone = all(each.unpublished for each in members if each is not member) and not member.unpublished
            self.packages[name] = Package(name, member, settings, self._tag_patterns(name, member, settings, alone))
        for name in project.settings.by_package.keys() - self.packages.keys():
            raise ReleaseError(
                f"{project.settings.file}: [{TABLE}.package.{name}] names no package. "
                f"Use one of {', '.join(self.packages)}."
            )

    def tree(self, commit: Commit) -> Tree:
        """Return a clean temporary checkout of `commit`.

        The checkout is cached and reset on each call, so a later call undoes any edits that an earlier caller made.
        """
        if commit.hash in self._trees:
            self._trees[commit.hash].reset()
        else:
            self._trees[commit.hash] = Tree(self.history, commit, self.scratch / f"tree-{len(self._trees)}")
        return self._trees[commit.hash]

    def stamped_tree(self, package: Package, commit: Commit) -> Tree:
        """Return a checkout of `commit` that is prepared so that building `package` gives the version to release."""
        tree = self.tree(commit)
        if package.settings.by_commit_time:
            self._stamp(tree, package.folder, package.name, package.settings)
        elif self.as_version and commit == self.history.head:
            tree.add_tag(tag_for(self.history, package.tag_patterns, self.as_version))
        return tree

    def backend(self, label: str, settings: Settings, commit: Commit, pins: Mapping[str, str] | None = None) -> Backend:
        return Backend(self.environments, label, commit.time, settings.build_isolation, pins or {})

    def stated_version(self, package: Package) -> Version | None:
        """Return the version of `package` at HEAD, or None if only running its build back end can tell."""
        if package.settings.by_commit_time:
            return Version(package.settings.stamp(self.history.head).version)
        return Version(self.as_version) if self.as_version else _static_version(package.member.pyproject)

    def version(self, package: Package) -> Version:
        return self.stated_version(package) or self._built_metadata(package).version

    def requirements(self, package: Package) -> list[Requirement]:
        """Return all requirements of `package` at HEAD, including those of its extras."""
        project = table(package.member.pyproject, "project")
        if not project or {"dependencies", "optional-dependencies"} & set(project.get("dynamic", ())):
            return list(self._built_metadata(package).requirements)
        try:
            found = [Requirement(line) for line in project.get("dependencies", ())]
            for extra, lines in table(project, "optional-dependencies").items():
                found += (_in_extra(Requirement(line), extra) for line in lines)
        except InvalidRequirement as error:
            raise ReleaseError(
                f"{package.folder / PYPROJECT} has an invalid requirement. Correct it.\n{error}"
            ) from None
        return found

    @functools.cache  # noqa: B019 (a workspace lives as long as the run)
    def on_siblings(self, package: Package) -> list[Requirement]:
        """Return the requirements of `package` on the other packages of the workspace."""
        others = self.packages.keys() - {package.name}
        return [each for each in self.requirements(package) if canonicalize_name(each.name) in others] if others else []

    def _built_metadata(self, package: Package) -> Metadata:
        if package.folder not in self._metadata:
            source = self.stamped_tree(package, self.history.head).root / package.folder
            backend = self.backend(package.name, package.settings, self.history.head)
            self._metadata[package.folder] = backend.metadata(source)
        return self._metadata[package.folder]

    def _ask_for_name(self, member: Member) -> str:
        """Ask the build back end for the name of a package, when only its setup.py states the name."""
        head, settings = self.history.head, self.project.settings.shared
        tree = self.tree(head)
        if settings.by_commit_time:
            self._stamp(tree, member.folder, None, settings)
        metadata = self.backend(str(member.folder / "setup.py"), settings, head).metadata(tree.root / member.folder)
        self._metadata[member.folder] = metadata
        return metadata.name

    def _stamp(self, tree: Tree, folder: PurePosixPath, name: str | None, settings: Settings) -> None:
        stamp = settings.stamp(tree.commit)
        _stamping.write_version(tree, folder, stamp.version)
        if file := _stamping.version_file(tree, folder, name, settings):
            tree.edit(file, stamp.source().encode())

    def _tag_patterns(self, name: str, member: Member, settings: Settings, alone: bool) -> list[str]:
        if settings.tag:
            return [settings.tag.replace("{name}", name)]
        patterns = named_patterns(name)
        if alone or (not find_tags(self.history, patterns) and self._follows_unnamed_tags(member, settings)):
            patterns = [*UNNAMED_PATTERNS, *patterns]
        return in_project_style(self.history, patterns)

    def _follows_unnamed_tags(self, member: Member, settings: Settings) -> bool:
        """Return whether tags without a package name, such as `v1.2`, mark releases of the package `member`."""
        tags = find_tags(self.history, UNNAMED_PATTERNS)
        if settings.by_commit_time or not tags:
            return False
        then = _static_version(self.project.pyproject(member.folder, tags[-1].commit))
        return (
            then == tags[-1].version if then else member.folder == self.project.folder or has_version_from_tag(member)
        )


def _static_version(pyproject: Mapping[str, object]) -> Version | None:
    try:
        return Version(str(table(pyproject, "project").get("version")))
    except InvalidVersion:
        return None


def _in_extra(requirement: Requirement, extra: str) -> Requirement:
    marker = f"({requirement.marker}) and " if requirement.marker else ""
    requirement.marker = None
    return Requirement(f'{requirement} ; {marker}extra == "{extra}"')
