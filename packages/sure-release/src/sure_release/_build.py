"""Builds a package's sdist from a commit, and its wheel from that sdist."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from packaging.version import Version

from . import _stamping
from ._archives import Metadata, Sdist, Wheel
from ._errors import ReleaseError, listing
from ._history import Commit
from ._tree import Tree
from ._workspace import Package, Workspace

_UPDATE_SUBMODULES = "Run `git submodule update --init --recursive`."


@dataclass(frozen=True)
class Built:
    wheel: Wheel
    sdist: Path
    sdist_metadata: Metadata
    tools: dict[str, str]
    """The version of each distribution in the build environment."""


def build(
    workspace: Workspace, package: Package, commit: Commit, bounds: Mapping[str, Version], pins: Mapping[str, str]
) -> Built:
    """Build the sdist and the wheel of `package` from `commit`.

    `bounds` has the lower bounds to add to its requirements on other packages of the workspace. `pins` has the versions
    of the build tools to install.
    """
    requirements = workspace.requirements(package) if bounds else []
    tree = workspace.stamped_tree(package, commit)
    _refuse_links_to_outside(tree, package.folder)
    if bounds:
        _stamping.write_bounds(tree, package.folder, requirements, bounds)
    backend = workspace.backend(package.name, package.settings, commit, pins)
    output = Path(tempfile.mkdtemp(prefix="built-", dir=workspace.scratch))
    try:
        packed = backend.build("sdist", tree.root / package.folder, output)
        sdist = Sdist.read(packed, tree.root / package.folder)
        _stamping.carry_edits(tree, package.folder, sdist)
        sdist.write(packed, commit.time)
        with tempfile.TemporaryDirectory(prefix="sdist-", dir=workspace.scratch) as folder:
            try:
                wheel = backend.build("wheel", sdist.unpack(Path(folder)), output)
            except ReleaseError as error:
                raise ReleaseError(
                    f"{error}\nThe wheel is built from the sdist alone. Does that lack a file?"
                ) from None
    except ReleaseError as error:
        if absent := [str(path) for path in tree.absent_submodules if path.is_relative_to(package.folder)]:
            raise ReleaseError(listing(f"{error}\nThese submodules were empty:", absent, _UPDATE_SUBMODULES)) from None
        raise
    metadata = Metadata.parse(sdist.files.get(PurePosixPath("PKG-INFO"), b""), packed.name)
    return Built(Wheel(wheel), packed, metadata, dict(sorted(backend.tools.items())))


def _refuse_links_to_outside(tree: Tree, folder: PurePosixPath) -> None:
    for link in tree.links:
        file = tree.root / link
        if link.is_relative_to(folder) and file.exists() and not file.resolve().is_relative_to(tree.root.resolve()):
            raise ReleaseError(
                f"{link} is a symbolic link to {file.resolve()}, so the build could ship a file that is in no commit. "
                "Commit the file itself, or remove the link."
            )
