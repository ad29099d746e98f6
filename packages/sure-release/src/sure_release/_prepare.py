"""Builds and checks the chosen packages, and fills `dist/` once all of them have passed."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import Version

from . import _api, _checks
from ._archives import Wheel
from ._build import Built, build
from ._console import progress, say, warn
from ._dist import Dist
from ._environments import Environment
from ._errors import ReleaseError
from ._manifest import Manifest, Release, is_intact, sha256
from ._notes import release_notes
from ._options import Options
from ._plan import changed_since, is_optional, newest_tag
from ._stamping import needs_lower_bound
from ._tags import Tag, last_release, tag_for
from ._tree import Tree
from ._workspace import Package, Workspace


class Preparation:
    def __init__(self, workspace: Workspace, packages: Sequence[Package], options: Options) -> None:
        self._workspace, self._packages, self._options = workspace, packages, options
        self._history, self._head = workspace.history, workspace.history.head
        self._added = _added_wheels(options.wheels, packages) if options.wheels else {}
        self._dist = Dist(workspace.project.dist, self._head.hash)
        self._built: dict[str, Built] = {}

    def run(self) -> Manifest:
        for package in self._packages:
            self._built[package.name] = self._build(package)
        checked = [self._check(package) for package in self._packages]
        patterns = {name: package.tag_patterns for name, package in self._workspace.packages.items()}
        manifest = Manifest(self._head.hash, [release for release, _ in checked], patterns)
        self._dist.fill(manifest, (file for _, files in checked for file in files))
        return manifest

    # Building

    def _build(self, package: Package) -> Built:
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
        elif self._options.upload:
            with progress(f"Building {package.name} again, to see whether its build repeats"):
                if _digests(build(self._workspace, package, self._head, bounds, {})) != _digests(built):
                    warn(f"The build of {package.name} does not repeat: two builds gave different bytes. {keep}")
        return built

    def _earlier_files(self, earlier: Release, built: Built) -> Built | None:
        """The files of an earlier build of this commit, if they are intact and differ from the new in bytes at most."""
        dist, wheel = self._dist.folder, built.wheel
        if not is_intact(dist / built.sdist.name, earlier.files.get(built.sdist.name, "")):
            return None
        if earlier.siblings != self._siblings(wheel):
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
        """A sibling as users will get it: from this release, or else built from the tag of its last."""
        if name not in self._built:
            sibling = self._workspace.packages[name]
            tag = newest_tag(self._workspace, sibling)
            if tag and changed_since(self._workspace, sibling, tag):
                warn(f"{name} has changed since {tag.name}, but is not in this release. The checks use {tag.name}.")
            with progress(f"Building {tag.name if tag else name}, which the checks need"):
                commit = self._history.commit(tag.commit) if tag else self._head
                self._built[name] = build(self._workspace, sibling, commit, {}, {})
        return self._built[name].wheel

    def _needed_siblings(self, package: Package) -> list[Path]:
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

    def _siblings(self, wheel: Wheel) -> list[str]:
        others = self._workspace.packages.keys() - {wheel.metadata.name}
        return [str(each) for each in wheel.metadata.requirements if _name(each) in others]

    # Checking

    def _check(self, package: Package) -> tuple[Release, list[Path]]:
        built, settings = self._built[package.name], package.settings
        version = self._workspace.stated_version(package) or built.sdist_metadata.version
        if self._options.as_version and built.sdist_metadata.version != Version(self._options.as_version):
            raise ReleaseError(
                f"{package.name} was built as {built.sdist_metadata.version}, in spite of --as-version. That option "
                "serves only a package that takes its version from a tag. Leave it out, or name such packages."
            )
        added = self._added.get(package.name, [])
        local = [] if added and self._options.no_local_wheel else [built.wheel]
        wheels = list({wheel.path.name: wheel for wheel in (*local, *added)}.values())
        files = [*(wheel.path for wheel in wheels), built.sdist]
        previous = last_release(self._history, package.tag_patterns, version)
        notes = release_notes(self._workspace, package, version, previous)
        installs = "install" not in settings.skip_checks or settings.extra_checks
        siblings = self._needed_siblings(package) if installs else []
        tree = self._workspace.tree(self._head)

        with progress(f"Checking {package.name} {version}"):
            _checks.check_identity(built.sdist, built.sdist_metadata, package.name, version)
            for wheel in wheels:
                _checks.check_identity(wheel.path, wheel.metadata, package.name, version)
                _checks.check_bounds(wheel, self._workspace.packages.keys() - {package.name})
                if "contents" not in settings.skip_checks:
                    _checks.check_contents(package, wheel, tree)
            for file in files if "metadata" not in settings.skip_checks else ():
                _checks.check_metadata(file)
            refusals = list(self._refusals(package, built, tree, previous))
        if installs:
            self._check_install(package, built, siblings, tree, previous)

        release = Release(
            name=package.name,
            version=str(version),
            long_version=settings.stamp(self._head).long_version if settings.by_commit_time else str(version),
            files={file.name: sha256(file) for file in files},
            notes=notes,
            tag=tag_for(self._history, package.tag_patterns, str(version)),
            build_tools=built.tools,
            siblings=self._siblings(built.wheel),
            refusals=refusals,
        )
        return release, files

    def _refusals(self, package: Package, built: Built, tree: Tree, previous: Tag | None) -> Iterator[str]:
        """Faults that forbid an upload, but that a dry run between two releases is expected to have."""
        settings, version = package.settings, built.wheel.metadata.version
        if "submodules" not in settings.skip_checks:
            yield from _checks.submodule_refusals(package, built.wheel, tree)
        is_tagged = tag_for(self._history, package.tag_patterns, str(version)) in self._history.tags
        is_guess = version.is_devrelease and "setuptools-scm" in built.tools and not is_tagged
        is_guess = is_guess and self._workspace.stated_version(package) is None
        if (version.local or is_guess) and "public-version" not in settings.skip_checks:
            yield (
                f"{package.name} {version} is not a version to publish. If the version comes from a tag, pass "
                "--as-version with the one to release, or tag HEAD. Otherwise remove its +local part."
            )
        if previous is None or "api" in settings.skip_checks:
            return
        old = _api.committed_sources(self._history, previous.commit, built.wheel, tree, package.folder)
        if not (breaks := _api.find_breaks(old, built.wheel, self._options.accept_api_change)):
            return
        # A pre-release promises nothing of its own, so the step is measured from the last final release.
        final = last_release(self._history, package.tag_patterns, Version(version.base_version)) or previous
        if (
            _api.announces_breaks(min(previous.version, final.version), version, settings)
            and version > previous.version
        ):
            say(f"{package.name} {version} announces its {len(breaks)} breaking changes since {previous.name}")
        elif version == previous.version or is_guess:
            yield _api.describe(breaks, previous.name, settings)  # the next version has not been chosen yet
        else:
            raise ReleaseError(_api.describe(breaks, previous.name, settings))

    def _check_install(
        self, package: Package, built: Built, siblings: Sequence[Path], tree: Tree, previous: Tag | None
    ) -> None:
        with progress(f"Installing {package.name} into a clean environment"):
            folder = self._workspace.scratch / f"install-{package.name}"
            environment = Environment.create(folder, self._workspace.environments.python)
            # Siblings are given by path, since on an index their names may belong to strangers.
            wanted: list[str | Path] = [built.wheel.path, *siblings, *package.settings.check_requirements]
            environment.install("--", *wanted, failure=f"{package.name} does not install. Correct its requirements.")
            if "install" not in package.settings.skip_checks:
                _checks.check_imports(package, built.wheel, environment)
        project = self._workspace.project.folder
        values = {
            "name": package.name,
            "version": built.wheel.metadata.version,
            "folder": package.folder.relative_to(project),
            "wheel": built.wheel.path,
            "sdist": built.sdist,
            "previous": previous.commit if previous else "",
        }
        _checks.run_extra_checks(package, environment, tree.root / project, values, self._options.accept_api_change)


def _name(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)


def _digests(built: Built) -> tuple[str, str]:
    return sha256(built.wheel.path), sha256(built.sdist)


def _added_wheels(folder: Path, packages: Sequence[Package]) -> dict[str, list[Wheel]]:
    """The wheels of `--wheels`, by package."""
    found: dict[str, list[Wheel]] = {}
    names: dict[str, Path] = {}
    for file in sorted(folder.rglob("*.whl")):
        try:
            name = parse_wheel_filename(file.name)[0]
        except InvalidWheelFilename as error:
            raise ReleaseError(f"{file} is not named as a wheel must be ({error}). Remove it.") from None
        if all(package.name != name for package in packages):
            raise ReleaseError(f"{file} is a wheel of {name}, which is not in this release. Remove it, or name {name}.")
        if sha256(names.setdefault(file.name, file)) != sha256(file):
            raise ReleaseError(f"{file} and {names[file.name]} have one name and different contents. Remove one.")
        found.setdefault(name, []).append(Wheel(file))
    if not found:
        raise ReleaseError(f"--wheels names {folder}, which holds no wheels. Correct the path.")
    return found
