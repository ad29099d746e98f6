"""Checks that a wheel contains the committed files that belong in it."""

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

# Files with these suffixes often lie inside a package without being needed at run time. A wheel that lacks one gets no
# warning about a missing data file.
_SOURCE_CODE = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".pxd", ".pxi", ".py", ".pyx", ".rs")
_NO_DATA = ("", ".in", ".md", ".rst", *_SOURCE_CODE)


def check_contents(
    package: Package, wheel: Wheel, tree: Tree, was_left_out: Callable[[PurePosixPath, PurePosixPath], bool]
) -> None:
    """Raise `ReleaseError` if `wheel` lacks a committed module of the package, as source or compiled.

    Tests are exempt.

    `was_left_out(path in the repository, path in the wheel)` tells whether the last release's wheel lacked a file too.
    """
    committed, shipped = set(tree.files), set(map(_layout.module_of, wheel.files))
    modules: list[PurePosixPath] = []
    others: list[PurePosixPath] = []
    for path, name in _expected(package, wheel, tree):
        if name in wheel.files:
            continue
        if name.suffix == ".py" and _layout.module_of(name) not in {*shipped, None}:
            # A folder without __init__.py may be a namespace package, or may just hold scripts. If the last release did
            # not ship the file either, assume that it is a script, and only warn.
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
    if not (wheel.files or wheel.metadata.requirements):
        warn(f"{wheel.path.name} holds no module. Unless it is meant to, tell the build where the code is.")
    if wheel.lfs_pointers:
        heading = f"{wheel.path.name} has Git LFS pointers in place of these files:"
        raise ReleaseError(listing(heading, map(str, wheel.lfs_pointers), "Run `git lfs install` and `git lfs pull`."))


def check_same_code(added: Wheel, local: Wheel, tree: Tree, folder: PurePosixPath) -> None:
    """Check that the wheel `added`, from `--wheels`, has the same Python code as `local`, which we built from HEAD.

    Modules that the local build changed or generated are not compared.
    """
    differing = []
    for root, source in _layout.sources(local, tree, folder).items():
        for name, ours in local.sources.items():
            if name.is_relative_to(root) and ours == tree.read(source / name.relative_to(root)):
                theirs = added.sources.get(name, ours)
                # Allow two differences in Windows wheels: CRLF line ends, and the code that delvewheel inserts to find
                # the bundled DLLs.
                if theirs.splitlines() != ours.splitlines() and b"delvewheel" not in theirs:
                    differing.append(str(name))
    if differing:
        heading = f"{added.path.name} was not built from this commit. These modules differ from HEAD's:"
        raise ReleaseError(listing(heading, sorted(differing), "Build it again from HEAD, or from the sdist in dist/."))


def _shortest(missing: Collection[PurePosixPath], tree: Tree) -> list[PurePosixPath]:
    """Shorten the list of `missing` files: if all modules of a package are missing, list its folder instead."""
    absent = set(missing)
    needed = {folder for path in tree.files if path.suffix == ".py" and path not in absent for folder in path.parents}
    packages = {path.parent for path in absent if path.name == _layout.INIT} - needed
    return sorted({next((each for each in reversed(path.parents) if each in packages), path) for path in absent})


def _expected(package: Package, wheel: Wheel, tree: Tree) -> Iterator[tuple[PurePosixPath, PurePosixPath]]:
    """Yield each committed file that belongs in the wheel, as its path in the repository and its path in the wheel."""
    sources = _layout.sources(wheel, tree, package.folder)
    has_roots = bool(_layout.roots(wheel.files, package.name))
    sources |= _layout.implied_sources(tree.files, package.folder, package.name, sources, has_roots=has_roots)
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
    """Yield a reason not to upload if a git submodule inside an import package is not checked out.

    A missing submodule elsewhere, such as under docs/, only gets a warning.
    """
    absent = [path for path in tree.absent_submodules if path.is_relative_to(package.folder)]
    absent = [path for path in absent if not _is_not_shipped(package, path)]
    sources = _layout.sources(wheel, tree, package.folder).values() if absent else ()
    remedy = f"Run `git submodule update --init --recursive`, or list them as `not-shipped` under [{TABLE}]."
    message = listing(f"{package.name} was built without these submodules:", map(str, absent), remedy)
    if any(path.is_relative_to(source) for path in absent for source in sources):
        yield message
    elif absent:
        warn(message)
