"""Builds the packages to release, and any other wheels that the checks need, such as those of dependencies."""

from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from ._archives import Sdist, Wheel
from ._build import Built, build
from ._console import progress, say, warn
from ._dist import Dist
from ._errors import ReleaseError
from ._manifest import Release, is_intact, sha256
from ._plan import changed_since, is_optional, newest_tag
from ._stamping import needs_lower_bound
from ._tags import Tag
from ._workspace import Package, Workspace


class Builds:
    def __init__(self, workspace: Workspace, packages: Sequence[Package], dist: Dist, *, verify: bool) -> None:
        """Build each of `packages` from HEAD.

        With `verify`, a pure-Python package is built twice to see whether its build is reproducible. The second build
        is skipped if `dist` has an earlier build of this commit to compare with.
        """
        self._workspace, self._packages, self._dist, self._verify = workspace, packages, dist, verify
        self._history, self._head = workspace.history, workspace.history.head
        self._built = {package.name: self._for_release(package) for package in packages}

    def of(self, package: Package) -> Built:
        return self._built[package.name]

    def of_release(self, package: Package, tag: Tag) -> Wheel | None:
        """Build and return the wheel of the earlier release `tag`. Return None if that commit no longer builds."""
        try:
            with progress(f"Building {tag.name}, to compare with"):
                return build(self._workspace, package, self._history.commit(tag.commit), {}, {}).wheel
        except ReleaseError:
            return None

    def _for_release(self, package: Package) -> Built:
        unbounded = filter(needs_lower_bound, self._workspace.on_siblings(package))
        bounds = {name: self._sibling_version(name) for name in sorted(map(_name, unbounded))}
        earlier = self._dist.earlier(package.name)
        with progress(f"Building {package.name}"):
            built = build(self._workspace, package, self._head, bounds, earlier.build_tools if earlier else {})
        if earlier and (kept := self._earlier_files(earlier, built)):
            if _digests(kept) != _digests(built):
                warn(
                    f"The build of {package.name} does not repeat: it gave other bytes than the earlier build of this "
                    "commit. The files in dist/ are kept, so that an upload can resume. Delete them to use a new build."
                )
            return kept
        keep = "If the upload stops, keep dist/: only those files can complete it."
        if not built.wheel.is_pure:
            say(f"{package.name} has compiled code, so its build may not repeat. {keep}")
        elif self._verify:
            with progress(f"Building {package.name} again, to see whether its build repeats"):
                if _digests(build(self._workspace, package, self._head, bounds, {})) != _digests(built):
                    warn(f"The build of {package.name} does not repeat: two builds gave different bytes. {keep}")
        return built

    def _earlier_files(self, earlier: Release, built: Built) -> Built | None:
        """Return the files in dist/ from an earlier build of this commit, or None if they cannot replace `built`.

        They can replace it if their hashes match the manifest, the sdist lists the same files, and the requirements on
        other packages of the workspace are the same.
        """
        dist, wheel = self._dist.folder, built.wheel
        if not is_intact(dist / built.sdist.name, earlier.files.get(built.sdist.name, "")):
            return None
        if Sdist.names(dist / built.sdist.name) != Sdist.names(built.sdist):
            return None  # for example, a submodule has been checked out since the earlier build
        if earlier.siblings != self.sibling_requirements(wheel):
            return None
        if is_intact(dist / wheel.path.name, earlier.files.get(wheel.path.name, "")):
            wheel = Wheel(dist / wheel.path.name)
        return Built(wheel, dist / built.sdist.name, built.sdist_metadata, built.tools)

    def _sibling_version(self, name: str) -> Version:
        sibling = self._workspace.packages[name]
        if sibling in self._packages:
            return self._workspace.version(sibling)
        tag = newest_tag(self._workspace, sibling)
        return tag.version if tag else self._workspace.version(sibling)

    def _sibling_wheel(self, name: str) -> Wheel:
        """Return the wheel that users will get for the workspace package `name`.

        That is the wheel of this release if the package is part of it. Otherwise it is built from the package's last
        release tag, or from HEAD if it has no tag.
        """
        if name not in self._built:
            sibling = self._workspace.packages[name]
            tag = newest_tag(self._workspace, sibling)
            if tag and changed_since(self._workspace, sibling, tag):
                warn(f"{name} has changed since {tag.name}, but is not in this release. The checks use {tag.name}.")
            with progress(f"Building {tag.name if tag else name}, which the checks need"):
                commit = self._history.commit(tag.commit) if tag else self._head
                self._built[name] = build(self._workspace, sibling, commit, {}, {})
        return self._built[name].wheel

    def needed_siblings(self, package: Package) -> list[Path]:
        """Return the wheels of the other workspace packages that `package` depends on, directly or indirectly."""
        found = {package.name: self._built[package.name].wheel}
        pending: list[tuple[str, frozenset[str]]] = [(package.name, frozenset())]
        for name, extras in pending:
            for each in found[name].metadata.requirements:
                marker = each.marker
                is_wanted = not is_optional(each) or any(marker and marker.evaluate({"extra": e}) for e in extras)
                step = (_name(each), frozenset(each.extras))
                if is_wanted and step[0] in self._workspace.packages and step not in pending:
                    wheel = self._sibling_wheel(step[0])
                    # If our wheel does not satisfy the requirement, leave it out. The installer then gets a matching
                    # version from the index.
                    if each.specifier.contains(wheel.metadata.version, prereleases=True):
                        found[step[0]] = wheel
                        pending.append(step)
        return [wheel.path for name, wheel in found.items() if name != package.name]

    def sibling_requirements(self, wheel: Wheel) -> list[str]:
        others = self._workspace.packages.keys() - {wheel.metadata.name}
        return [str(each) for each in wheel.metadata.requirements if _name(each) in others]


def _name(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)


def _digests(built: Built) -> tuple[str, str]:
    return sha256(built.wheel.path), sha256(built.sdist)
