"""Builds and checks the chosen packages, and fills `dist/` once all of them have passed."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import Version

from . import _api, _checks, _contents
from ._archives import Wheel
from ._build import Built
from ._builds import Builds
from ._console import progress, say
from ._dist import Dist
from ._errors import ReleaseError
from ._installed import InstallChecks
from ._manifest import Manifest, Release, sha256
from ._notes import release_notes
from ._options import Options
from ._tags import Tag, find_tags, last_release, tag_for
from ._tree import Tree
from ._workspace import Package, Workspace, has_version_from_tag


class Preparation:
    """The constructor builds the packages. `run` then checks them and fills `dist/`."""

    def __init__(self, workspace: Workspace, packages: Sequence[Package], options: Options) -> None:
        self._workspace, self._packages, self._options = workspace, packages, options
        self._history, self._head = workspace.history, workspace.history.head
        self._added = _added_wheels(options.wheels, packages, workspace.project.dist) if options.wheels else {}
        self._dist = Dist(workspace.project.dist, self._head.hash)
        self._builds = Builds(workspace, packages, self._dist, verify=options.upload)

    def run(self) -> Manifest:
        checked = [self._check(package) for package in self._packages]
        patterns = {name: package.tag_patterns for name, package in self._workspace.packages.items()}
        manifest = Manifest(self._head.hash, [release for release, _ in checked], patterns)
        self._dist.fill(manifest, (file for _, files in checked for file in files))
        return manifest

    def _check(self, package: Package) -> tuple[Release, list[Path]]:
        built, settings = self._builds.of(package), package.settings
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
        siblings = self._builds.needed_siblings(package) if installs else []
        old_wheel = functools.cache(lambda: self._builds.of_release(package, previous) if previous else None)
        tree = self._workspace.tree(self._head)

        with progress(f"Checking {package.name} {version}"):
            _checks.check_identity(built.sdist, built.sdist_metadata, package.name, version)
            for wheel in wheels:
                _checks.check_identity(wheel.path, wheel.metadata, package.name, version)
                _checks.check_bounds(wheel, self._workspace.packages.keys() - {package.name})
                if "contents" not in settings.skip_checks:
                    _contents.check_contents(
                        package, wheel, tree, functools.partial(self._was_left_out, previous, old_wheel)
                    )
            for wheel in added if "contents" not in settings.skip_checks else ():
                _contents.check_same_code(wheel, built.wheel, tree, package.folder)
            for file in files if "metadata" not in settings.skip_checks else ():
                _checks.check_metadata(file)
            refusals = [*self._refusals(package, built, tree, previous), *self._workspace_refusals(package, built)]
        if installs:
            project = self._workspace.project.folder
            values = {
                "name": package.name,
                "version": built.wheel.metadata.version,
                "folder": package.folder.relative_to(project),
                "sdist": built.sdist,
                "previous": previous.commit if previous else "",
            }
            accepted = self._options.accept_api_change
            checks = InstallChecks(self._workspace, package, siblings, tree.root / project, values, accepted)
            checks.run(built.wheel, wheels)

        release = Release(
            name=package.name,
            version=str(version),
            long_version=settings.stamp(self._head).long_version if settings.by_commit_time else str(version),
            files={file.name: sha256(file) for file in files},
            notes=notes,
            tag=tag_for(self._history, package.tag_patterns, str(version)),
            build_tools=built.tools,
            siblings=self._builds.sibling_requirements(built.wheel),
            refusals=refusals,
        )
        return release, files

    def _was_left_out(
        self, previous: Tag | None, old_wheel: Callable[[], Wheel | None], path: PurePosixPath, name: PurePosixPath
    ) -> bool:
        """Return whether the last release also left this file out of its wheel, although the file was committed then.

        `path` is the file's path in the repository, and `name` the path that it would have in the wheel.
        """
        if previous is None or path not in self._history.entries(previous.commit):
            return False
        return (wheel := old_wheel()) is not None and name not in wheel.files

    def _refusals(self, package: Package, built: Built, tree: Tree, previous: Tag | None) -> Iterator[str]:
        """Yield the problems that forbid an upload but are normal between releases, such as a `.dev` version.

        A dry run only warns about them. An API break raises `ReleaseError` instead, if the version was already raised.
        """
        settings, version = package.settings, built.wheel.metadata.version
        if "submodules" not in settings.skip_checks:
            yield from _contents.submodule_refusals(package, built.wheel, tree)
        is_tagged = tag_for(self._history, package.tag_patterns, str(version)) in self._history.tags
        reads_tags = "setuptools-scm" in built.tools or has_version_from_tag(package.member)
        is_guess = reads_tags and (version.is_devrelease or version.is_postrelease) and not is_tagged
        is_guess = is_guess and self._workspace.stated_version(package) is None
        if (version.local or is_guess) and "public-version" not in settings.skip_checks:
            yield (
                f"{package.name} {version} is not a version to publish. If the version comes from a tag, pass "
                "--as-version with the one to release, or tag HEAD. Otherwise remove its +local part."
            )
        if previous is None or "api" in settings.skip_checks:
            return
        # A pre-release does not promise a stable API. So if the previous release is a pre-release, a change counts as a
        # break only if it also breaks the last final release.
        final = previous
        if previous.version.is_prerelease:
            final = last_release(self._history, package.tag_patterns, Version(version.base_version)) or previous
        breaks = self._breaks(package, built, tree, previous)
        if breaks and final != previous:
            breaks &= self._breaks(package, built, tree, final)
        if not breaks:
            return
        if (
            _api.announces_breaks(min(previous.version, final.version), version, settings)
            and version > previous.version
        ):
            say(f"{package.name} {version} announces that it breaks the API of {previous.name} ({len(breaks)} found)")
        elif version == previous.version or is_guess:
            # The user has not chosen the next version yet, and may still choose a major one. So do not fail a dry run.
            yield _api.describe(breaks, previous.name, settings)
        else:
            raise ReleaseError(_api.describe(breaks, previous.name, settings))

    def _breaks(self, package: Package, built: Built, tree: Tree, release: Tag) -> set[_api.Break]:
        old = _api.committed_sources(self._history, release.commit, built.wheel, tree, package.folder)
        return _api.find_breaks(old, built.wheel, self._options.accept_api_change)

    def _workspace_refusals(self, package: Package, built: Built) -> Iterator[str]:
        """Yield reasons why `package` must not be uploaded without a workspace package that this release omits."""
        metadata = built.wheel.metadata
        tag = tag_for(self._history, package.tag_patterns, str(metadata.version))
        required = {canonicalize_name(each.name) for each in metadata.requirements}
        for name, other in self._workspace.packages.items():
            if other in self._packages:
                continue
            if not other.member.unpublished:
                if other.tag_patterns[0] == package.tag_patterns[0] and tag not in self._history.tags:
                    yield f"The tag {tag} would also mark {name} as released, since they share their tags. Name both."
            elif name in required and not find_tags(self._history, other.tag_patterns):
                yield (
                    f"{package.name} requires {name}, which has no release tag and is left out because "
                    f"{other.member.unpublished}. A package of that name on the index may be a stranger's. "
                    "Name both to release them, or tag the commit of its last release."
                )


def _added_wheels(folder: Path, packages: Sequence[Package], dist: Path) -> dict[str, list[Wheel]]:
    """Return the wheels in `folder`, the value of `--wheels`, grouped by package name."""
    found: dict[str, list[Wheel]] = {}
    names: dict[str, Path] = {}
    for file in sorted(folder.rglob("*.whl")):
        if file.resolve().parent == dist.resolve():
            raise ReleaseError(
                f"--wheels takes in {file}, but a later build would delete it, as it does all the files of a release "
                "in dist/. Move the wheels that were built elsewhere to a folder of their own, and name that."
            )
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
