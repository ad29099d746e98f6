"""Checks that a wheel holds what the commit has for it."""

import json
from collections.abc import Callable, Collection, Iterator
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from . import _layout
from ._archives import Wheel
from ._console import warn
from ._errors import ReleaseError, listing
from ._settings import TABLE
from ._stamping import version_file
from ._tree import Tree
from ._workspace import Package

# Files of these kinds lie among modules without being needed at run time.
_SOURCE_CODE = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".pxd", ".pxi", ".py", ".pyx", ".rs")
_NO_DATA = ("", ".in", ".md", ".rst", *_SOURCE_CODE)


def check_contents(
    package: Package, wheel: Wheel, tree: Tree, was_left_out: Callable[[PurePosixPath, PurePosixPath], bool]
) -> None:
    """Every committed module of the package must be in the wheel, as source or compiled. Tests need not be.

    `was_left_out` tells whether the last release lacked a file too, given its path in the tree and in the wheel.
    """
    committed, shipped = set(tree.files), set(map(_layout.module_of, wheel.files))
    modules: list[PurePosixPath] = []
    others: list[PurePosixPath] = []
    for path, name in _expected(package, wheel, tree):
        if name in wheel.files:
            continue
        if name.suffix == ".py" and _layout.module_of(name) not in {*shipped, None}:
            # A folder without __init__.py may be a namespace package or only a place for scripts.
            is_script = path.with_name(_layout.INIT) not in committed and was_left_out(path, name)
            (others if is_script else modules).append(path)
        elif name.name == "py.typed":
            modules.append(path)
        elif name.suffix not in _NO_DATA:
            others.append(path)
    if modules:
        patterns = json.dumps([str(each.relative_to(package.folder)) for each in _shortest(modules, tree)])
        remedy = f"Have the build include them. If they are left out on purpose, set under [{TABLE}]:"
        heading = f"{wheel.path.name} lacks these committed files:"
        raise ReleaseError(listing(heading, map(str, modules), f"{remedy}\n  not-shipped = {patterns}"))
    if others:
        names = ", ".join(map(str, others[:3])) + f" and {len(others) - 3} more" * (len(others) > 3)
        warn(f"{wheel.path.name} lacks {names}. If that is meant, list them as `not-shipped` under [{TABLE}].")
    if wheel.lfs_pointers:
        heading = f"{wheel.path.name} has Git LFS pointers in place of these files:"
        raise ReleaseError(listing(heading, map(str, wheel.lfs_pointers), "Run `git lfs install` and `git lfs pull`."))


def _shortest(missing: Collection[PurePosixPath], tree: Tree) -> list[PurePosixPath]:
    """The missing files, with a package's folder in place of its files if all of its modules are missing."""
    absent = set(missing)
    needed = {folder for path in tree.files if path.suffix == ".py" and path not in absent for folder in path.parents}
    packages = {path.parent for path in absent if path.name == _layout.INIT} - needed
    return sorted({next((each for each in reversed(path.parents) if each in packages), path) for path in absent})


def _expected(package: Package, wheel: Wheel, tree: Tree) -> Iterator[tuple[PurePosixPath, PurePosixPath]]:
    """Each committed file of the package's import packages, with the path that it would have in the wheel."""
    sources = _layout.sources(wheel, tree, package.folder)
    # The wheel cannot tell of an import package that it lacks entirely, but the layout can.
    for folder in _layout.committed_packages(tree.files, package.folder):
        in_src = folder.parent != package.folder and not _layout.is_auxiliary(folder.name)
        if (in_src or _layout.spelled_like(folder.name, package.name)) and folder not in sources.values():
            sources[PurePosixPath(folder.name)] = folder
    for root, source in sources.items():
        for path in tree.files:
            if path.parts[: len(source.parts)] == source.parts:
                name = root / path.relative_to(source)
                if not (_layout.is_test(name) or _is_not_shipped(package, path)):
                    yield path, name
    if package.settings.by_commit_time:
        generated = version_file(tree, package.folder, package.name, package.settings)
        for root, source in sources.items():
            if generated and generated.is_relative_to(source):
                yield generated, root / generated.relative_to(source)


def _is_not_shipped(package: Package, path: PurePosixPath) -> bool:
    inside = path.relative_to(package.folder)
    patterns = [str(PurePosixPath(pattern)) for pattern in package.settings.not_shipped]
    return any(fnmatchcase(str(each), pattern) for each in (inside, *inside.parents) for pattern in patterns)


def submodule_refusals(package: Package, wheel: Wheel, tree: Tree) -> Iterator[str]:
    """An empty submodule inside an import package forbids the upload. One elsewhere, as for docs, gets a warning."""
    absent = [path for path in tree.absent_submodules if path.is_relative_to(package.folder)]
    absent = [path for path in absent if not _is_not_shipped(package, path)]
    sources = _layout.sources(wheel, tree, package.folder).values() if absent else ()
    remedy = f"Run `git submodule update --init --recursive`, or list them as `not-shipped` under [{TABLE}]."
    message = listing(f"{package.name} was built without these submodules:", map(str, absent), remedy)
    if any(path.is_relative_to(source) for path in absent for source in sources):
        yield message
    elif absent:
        warn(message)
