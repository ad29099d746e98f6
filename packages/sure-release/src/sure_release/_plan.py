"""Decides which packages to release, and in which order."""

from collections.abc import Sequence
from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ._errors import ReleaseError
from ._tags import Tag, find_tags
from ._workspace import Package, Workspace


@dataclass(frozen=True)
class Decision:
    package: Package
    build: bool
    reason: str


def decide(workspace: Workspace, named: Sequence[str]) -> list[Decision]:
    """Decide whether to release each package in `named`, or each package of the workspace if `named` is empty.

    The result is in upload order: a package comes after the packages that it depends on.
    """
    known = workspace.packages
    if unknown := [name for name in named if canonicalize_name(name) not in known]:
        raise ReleaseError(f"HEAD has no package {', '.join(unknown)}. Choose from {', '.join(known)}, or commit it.")
    wanted = {canonicalize_name(name) for name in named}
    decisions = {
        name: _decide(workspace, package, is_named=bool(wanted))
        for name, package in known.items()
        if name in wanted or not wanted
    }
    # If several packages share tags such as v1.2, a new tag marks all of them as released. So if one of them is
    # released, release the others too.
    shared = {each.package.tag_patterns[0]: name for name, each in decisions.items() if each.build}
    for name, each in decisions.items():
        if not (each.build or each.package.member.unpublished) and (other := shared.get(each.package.tag_patterns[0])):
            decisions[name] = Decision(each.package, True, f"it shares its tags with {other}")
    return [decisions[name] for name in _dependencies_first(workspace, decisions)]


def newest_tag(workspace: Workspace, package: Package) -> Tag | None:
    """Return the release tag of `package` with the highest version that is not above the package's version at HEAD."""
    version = workspace.stated_version(package)
    tags = find_tags(workspace.history, package.tag_patterns)
    return next((tag for tag in reversed(tags) if version is None or tag.version <= version), None)


def changed_since(workspace: Workspace, package: Package, tag: Tag) -> bool:
    paths = [package.folder, *(workspace.project.folder / path for path in package.settings.extra_paths)]
    others = (other.folder for other in workspace.packages.values() if other is not package)
    nested = [folder for folder in others if folder.is_relative_to(package.folder)]
    return workspace.history.differs(tag.commit, paths, but=nested)


def is_optional(requirement: Requirement) -> bool:
    return "extra ==" in str(requirement.marker)


def _decide(workspace: Workspace, package: Package, *, is_named: bool) -> Decision:
    history, last = workspace.history, newest_tag(workspace, package)
    if package.member.unpublished and not is_named:
        return Decision(package, False, f"{package.member.unpublished}. Name it to release it")
    if any(tag.commit == history.head.hash for tag in find_tags(history, package.tag_patterns)):
        # HEAD is already tagged, but the index may still lack the release. The tag may come from a release to another
        # index, or the user may have set it so that the build gets its version from it.
        return Decision(package, True, "HEAD has its tag, so only what the index lacks is uploaded")
    if last is None:
        hint = ". This clone is shallow: `git fetch --unshallow --tags` gets any" if history.is_shallow else ""
        return Decision(package, True, f"no earlier release tag, so no API to compare with{hint}")
    if changed_since(workspace, package, last):
        return Decision(package, True, f"changed since {last.name}")
    return Decision(package, is_named or bool(workspace.as_version), f"unchanged since {last.name}")


def _dependencies_first(workspace: Workspace, decisions: dict[str, Decision]) -> list[str]:
    """Return the package names so that each follows those that it requires. The order within a cycle is arbitrary."""
    ordered: list[str] = []
    seen: set[str] = set()

    def visit(name: str) -> None:
        if name in decisions and name not in seen:
            seen.add(name)
            if decisions[name].build:
                for requirement in workspace.on_siblings(decisions[name].package):
                    if not is_optional(requirement):
                        visit(canonicalize_name(requirement.name))
            ordered.append(name)

    for name in decisions:
        visit(name)
    return ordered
