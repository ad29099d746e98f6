"""The builds of one run: those of the packages to release, and those that only the checks need."""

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
        """Build the packages.

        With `verify`, a pure-Python package is built twice to see whether the bytes repeat, unless `dist` has an
        earlier build to compare with.
        """
        self._workspace, self._packages, self._dist, self._verify = workspace, packages, dist, verify
        self._history, self._head = workspace.history, workspace.history.head
        self._built = {package.name: self._for_release(package) for package in packages}

    def of(self, package: Package) -> Built:
        return self._built[package.name]

    def of_release(self, package: Package, tag: Tag) -> Wheel | None:
        """The wheel that an earlier release's commit gives, if that can still be built."""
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
        """The files in dist/ from an earlier build of this commit, if they can stand in for the new build.

        They can if they are intact, the sdist lists the same files, and the requirements on siblings are the same.
        """
        dist, wheel = self._dist.folder, built.wheel
        if not is_intact(dist / built.sdist.name, earlier.files.get(built.sdist.name, "")):
            return None
        if Sdist.names(dist / built.sdist.name) != Sdist.names(built.sdist):
            return None  # as when a submodule has been checked out since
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
        """The wheel of a sibling as users will get it: from this release, or else built from its last release tag."""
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
        """The wheels of the siblings that installing the package brings in, directly or not."""
        found = {package.name: self._built[package.name].wheel}
        pending: list[tuple[str, frozenset[str]]] = [(package.name, frozenset())]
        for name, extras in pending:
            for each in found[name].metadata.requirements:
                marker = each.marker
                is_wanted = not is_optional(each) or any(marker and marker.evaluate({"extra": e}) for e in extras)
                step = (_name(each), frozenset(each.extras))
                if is_wanted and step[0] in self._workspace.packages and step not in pending:
                    wheel = self._sibling_wheel(step[0])
                    # If the package asks for another version, that one comes from the index.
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
