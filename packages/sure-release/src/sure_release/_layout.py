"""Works out which folders of the repository a wheel's import packages came from.

In this module, an *import root* (or *root*) is a top-level package or module, or the first regular package inside a
namespace package. It is given by its path in the wheel, such as `demo`, `demo.py` or `acme/plots`.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import PurePosixPath

from packaging.utils import canonicalize_name

from ._archives import Wheel
from ._tree import Tree

INIT = "__init__.py"
PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
_MODULE_SUFFIXES = (".py", ".so", ".pyd")
_TESTS = re.compile(r"_?tests?|conftest|test_.*|.*_tests?")
_AUXILIARY = ("bench", "benchmark", "benchmarks", "demos", "doc", "docs", "example", "examples", "scripts", "tools")


def module_of(path: PurePosixPath) -> tuple[str, ...] | None:
    """Return the parts of the dotted name under which the file `path` is imported, or None if it is not a module.

    >>> module_of(PurePosixPath("demo/fast.cpython-311-x86_64-linux-gnu.so"))
    ('demo', 'fast')
    """
    stem = path.stem if path.suffix == ".py" else path.name.partition(".")[0]
    parts = (*path.parent.parts, stem)
    if path.suffix not in _MODULE_SUFFIXES or not all(part.isidentifier() for part in parts):
        return None
    return parts[:-1] if stem == "__init__" else parts


def is_test(path: PurePosixPath) -> bool:
    """Return whether `path`, a path in a wheel, is test code, such as `demo/tests/x.py` or `demo/test_x.py`.

    A top-level package whose name merely starts with "test_", such as `test_tube`, does not count.
    """
    top, *rest = (*path.parent.parts, path.name.partition(".")[0])
    return top in ("test", "tests", "conftest") or any(map(_TESTS.fullmatch, rest))


def is_auxiliary(name: str) -> bool:
    """Return whether the top-level `name` usually holds supporting code, such as `docs`, `examples` or `setup.py`."""
    return name.removesuffix(".py") in (*_AUXILIARY, "test", "tests", "testing", "conftest", "setup", "noxfile")


def spelled_like(import_name: str, package: str) -> bool:
    return canonicalize_name(import_name.removesuffix(".py")) == canonicalize_name(package)


def committed_packages(files: Iterable[PurePosixPath], folder: PurePosixPath) -> list[PurePosixPath]:
    """Return the top-level import packages among `files`: those in `folder/src` if any, else those in `folder`."""
    packages = [path.parent for path in files if path.name == INIT and path.parent.name.isidentifier()]
    in_src = sorted(each for each in packages if each.parent == folder / "src")
    return in_src or sorted(each for each in packages if each.parent == folder and each != folder)


def roots(files: Collection[PurePosixPath], package: str) -> list[PurePosixPath]:
    """Return the top-level packages and modules among a wheel's `files`, such as `demo` or `demo.py`.

    For a namespace package, the regular packages inside it are returned, such as `acme/plots`. Folders such as `tests`
    and `examples`, which some wheels contain by accident, are left out.
    """
    found = set()
    for path in files:
        # A `.so` file may be a plain library that is loaded by path. It counts as a module only if its name has an ABI
        # tag, as in `fast.abi3.so`.
        if module_of(path) and (path.suffix != ".so" or len(path.suffixes) > 1):
            packages = (folder for folder in reversed(path.parents[:-1]) if folder / INIT in files)
            found.add(next(packages, path))
    return sorted(root for root in found if spelled_like(root.parts[0], package) or not is_auxiliary(root.parts[0]))


def locate(root: PurePosixPath, files: Iterable[PurePosixPath], folder: PurePosixPath) -> PurePosixPath | None:
    """Find the top-level package or module `root` among the committed `files` under `folder`, by its name.

    If several paths match, return the least deeply nested one. If none does, return None.
    """
    wanted = root.parts if root.suffix else (*root.parts, INIT)
    matches = [path for path in files if path.parts[-len(wanted) :] == wanted and path.is_relative_to(folder)]
    nearest = min(matches, key=lambda path: (len(path.parts), "src" not in path.parts, path), default=None)
    return nearest if root.suffix or nearest is None else nearest.parent


def sources(wheel: Wheel, tree: Tree, folder: PurePosixPath) -> dict[PurePosixPath, PurePosixPath]:
    """Map each top-level package or module of `wheel` to the committed folder or file that it came from.

    Packages and modules that the build generated are left out.
    """
    files = [path for path in tree.files if path.is_relative_to(folder)]
    found = {}
    for root in roots(wheel.files, wheel.metadata.name):
        if source := locate(root, files, folder):
            found[root] = source
        elif content := wheel.sources.get(root / INIT):
            # No committed folder has this package's name. The build may have renamed one, as setuptools' `package_dir`
            # does, so look for a committed `__init__.py` with the same content.
            same = [path.parent for path in files if path.name == INIT and tree.read(path) == content]
            if len(same) == 1:
                found[root] = same[0]
    return found


def implied_sources(
    files: Collection[PurePosixPath],
    folder: PurePosixPath,
    package: str,
    known: Mapping[PurePosixPath, PurePosixPath],
    *,
    has_roots: bool,
) -> dict[PurePosixPath, PurePosixPath]:
    """Find top-level packages and modules among the committed `files` that belong in the wheel but are not in `known`.

    This catches an import package that is missing from the wheel altogether. Both `known` and the result map a path in
    the wheel to the committed file or folder. `has_roots` is False if the wheel has no importable code at all.
    """
    nested = {path.parent for path in files if path.name in PROJECT_FILES and folder in path.parent.parents}
    # A folder with an `__init__.py` is not a nested project, even if it has a module named setup.py.
    nested -= {path.parent for path in files if path.name == INIT}
    modules = [path for path in files if path.suffix == ".py" and nested.isdisjoint(path.parents)]
    for base in (folder / "src", folder):
        inside = {path.relative_to(base) for path in modules if path.is_relative_to(base)}
        candidates = roots(inside, package)
        tops_here = {_top(root) for root, place in known.items() if place == base / root}
        tops_elsewhere = set(map(_top, known)) - tops_here
        found = {}
        for root in candidates:
            is_top_package = len(root.parts) == 1 and not root.suffix
            if root in known or _top(root) in tops_elsewhere:
                belongs = False
            elif _top(root) in tops_here or spelled_like(_top(root), package) or spelled_like(_dotted(root), package):
                belongs = True
            elif base == folder:
                belongs = is_top_package and not has_roots
            else:
                # Do not assume that everything in src/ is meant to be importable. It may hold C sources with helper
                # scripts, or be an import package itself that the build renames.
                is_import_path = bool(tops_here) or not has_roots
                is_loose_test = bool(root.suffix and _TESTS.fullmatch(root.stem))
                belongs = (is_import_path and not is_loose_test) or (is_top_package and base / INIT not in modules)
            if belongs:
                found[root] = base / root
        if found or tops_here:
            return found
    return {}


def _top(root: PurePosixPath) -> str:
    return root.parts[0].partition(".")[0]


def _dotted(root: PurePosixPath) -> str:
    return ".".join(root.parts)
