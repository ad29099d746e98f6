"""Detects failures in which the project's own code, and not a test, uses an API that the installed torch lacks.

The project's users would get the same error. So `torch-compat suggest` does not mark such a failure as expected, unless
it is given ``--gate-library``.
"""

from __future__ import annotations

import fnmatch
import linecache
import re
import traceback
import types
from pathlib import Path, PurePosixPath

import pytest

from .._core.results import LibraryUse

_TEST_FOLDERS = {"test", "tests"}
_TOP_FOLDERS_FOR_DEVELOPERS = {"testing", "unittests", "benchmarks", "docs", "examples", "scripts"}
# When looking for the line to blame, we skip traceback frames in these modules. They only sit between the user's line
# and torch: the import system, and modules whose decorators (such as `deprecated`) wrap torch's functions.
_GO_BETWEENS = (
    *("importlib", "_frozen_importlib", "_frozen_importlib_external"),
    *("contextlib", "functools", "typing_extensions", "warnings", "_py_warnings"),
)
# The name of the missing import, attribute or keyword often appears only in the error message, so we parse that.
_IMPORTED_NAME = re.compile(r"cannot import name '(\w+)'")
_ATTRIBUTE = re.compile(r"(module '[\w.]+'|type object '\w+'|object) has no attribute '(\w+)'")
_KEYWORD = re.compile(
    r"unexpected keyword argument ['\"](\w+)|unrecognized keyword argument: (\w+)|keywords were incorrect: (\w+)"
    r"|invalid combination of arguments - got \([^\n]*?(\w+)=|(\w+)\(\) takes no keyword arguments"
    r"|'(\w+)' is an invalid keyword argument"
)


def library_use(error: BaseException, config: pytest.Config) -> LibraryUse | None:
    """If ``error`` arose because the project's non-test code used a name that torch lacks, return that line and name.

    Otherwise return None. The exceptions in the ``__cause__`` chain are examined too.
    """
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and not any(cause is earlier for earlier in seen):
        if (name := _missing_name(cause)) and (place := _place_of_use(cause, name, config)):
            return LibraryUse(place, name)
        seen.append(cause)
        cause = cause.__cause__
    return None


def _missing_name(error: BaseException) -> str | None:
    text = error.args[0] if error.args and isinstance(error.args[0], str) else ""
    if isinstance(error, ImportError) and _is_torch(error.name):
        found = _IMPORTED_NAME.match(text)
        return f"{error.name}.{found[1]}" if found else error.name
    if isinstance(error, AttributeError):
        owner, found = error.obj, _ATTRIBUTE.search(text)
        name = error.name or (found and found[2])
        if name and isinstance(owner, types.ModuleType) and _is_torch(owner.__name__):
            return f"{owner.__name__}.{name}"
        classes = (owner if isinstance(owner, type) else type(owner)).__mro__
        return name if any(_is_torch(kind.__module__) for kind in classes) else None
    if isinstance(error, TypeError) and (found := _KEYWORD.search(text)):
        return next(filter(None, found.groups()))
    return None


def _is_torch(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in ("torch", "functorch")


def _place_of_use(error: BaseException, name: str, config: pytest.Config) -> str | None:
    """Return the ``file:line`` that used the missing ``name``, or None if that line is not in the project's non-test
    code.

    The line is the innermost one in the traceback of ``error`` that is outside torch and `_GO_BETWEENS`.
    """
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        module, filename = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
        if _is_torch(module) or module.partition(".")[0] in _GO_BETWEENS:
            continue
        path = _in_project(Path(filename), config.rootpath)
        if path is None or _is_test_code(path, config.getini("python_files")):
            return None
        # If the name appears nowhere in this file, a caller must have supplied it, as when a test passes **kwargs
        # through a wrapper. The project's code is then not to blame.
        spelled = re.search(rf"\b{re.escape(name.rpartition('.')[2])}\b", "".join(linecache.getlines(filename)))
        return f"{path}:{line}" if spelled else None
    return None


def _in_project(path: Path, root: Path) -> PurePosixPath | None:
    """Return ``path`` relative to the project at ``root``, or None if the file is not part of the project.

    If the project is installed in site-packages, as under tox, an installed file is mapped back to its source.
    """
    if "site-packages" in path.parts:
        inside = Path(*path.parts[path.parts.index("site-packages") + 1 :])
        path = next((folder / inside for folder in (root / "src", root) if (folder / inside).is_file()), Path())
    # If pytest's settings are in tests/pytest.ini, its root directory is tests/, and the project is one level up.
    base = root.parent if root.name in _TEST_FOLDERS else root
    return PurePosixPath(path.relative_to(base).as_posix()) if path.is_relative_to(base) else None


def _is_test_code(path: PurePosixPath, patterns: list[str]) -> bool:
    if path.parts[0] in _TOP_FOLDERS_FOR_DEVELOPERS or not _TEST_FOLDERS.isdisjoint(path.parts):
        return True
    # Ignore the pattern *.py in python_files, since it would make every file of the project count as a test.
    telling = [pattern for pattern in patterns if pattern != "*.py"]
    return any(fnmatch.fnmatch(path.name, pattern) for pattern in ("conftest.py", "test_*.py", *telling))
