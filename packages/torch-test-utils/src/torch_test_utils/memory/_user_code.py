"""Decides which source files count as the user's code, to which allocations are attributed."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeAlias

UserCode: TypeAlias = "str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | Callable[[str], bool] | None"

_SITE_FOLDERS = {"site-packages", "dist-packages"}
_GENERATED = ("<frozen ", "<built-in", "<eval_with_key>")


def user_code_filter(user_code: UserCode) -> Callable[[str], bool]:
    """Convert the ``user_code`` argument to a cached function that tells whether a file name is the user's code.

    The function accepts both full paths and the shortened names that the profiler reports.
    """
    if user_code is None:
        accepts: Callable[[str], bool] = _is_user_file
    elif callable(user_code):
        accepts = user_code
    else:
        paths = [user_code] if isinstance(user_code, str | os.PathLike) else list(user_code)
        missing = [os.fspath(path) for path in paths if not os.path.exists(path)]
        if missing or not paths:
            problem = f"{missing[0]!r} does not exist in {os.getcwd()}" if missing else "it is empty"
            raise ValueError(f"user_code takes files, folders or a function of a file's path, but {problem}.")
        accepts = functools.partial(_is_under, roots=tuple(Path(path).resolve() for path in paths))
    return functools.cache(lambda file: bool(accepts(_full_path(file))))


@functools.cache
def is_test_runner(file: str) -> bool:
    """Tell whether ``file`` belongs to pytest or unittest.

    Stack frames outside such a frame are not the user's code.
    """
    runners = _folders_of("_pytest", "pytest", "pluggy", "unittest")
    return _is_under(_full_path(file), runners) and Path(file).name != "mock.py"


def is_installed(file: str) -> bool:
    """Tell whether ``file`` belongs to a library in site-packages."""
    return not _SITE_FOLDERS.isdisjoint(Path(file).parts)


def _full_path(file: str) -> str:
    """Return the full path of ``file``. The profiler strips the `sys.path` entry from the start of file names."""
    if os.path.isabs(file) or file.startswith("<"):
        return file
    prefixes = [*sys.path, *(str(folder.parent) for folder in _folders_of("torch"))]
    candidates = (os.path.abspath(os.path.join(prefix, file)) for prefix in prefixes)
    return next(filter(os.path.isfile, candidates), file)


@functools.cache
def _is_user_file(file: str) -> bool:
    if file.startswith("<"):
        return not file.startswith(_GENERATED)
    # These are kernels that torch.compile generated.
    if any(part.startswith("torchinductor_") for part in Path(file).parts):
        return False
    if not is_installed(file) and _is_under(file, _standard_library()):
        return False
    tools = _folders_of("torch", "functorch", "torchgen", "torch_test_utils", "_pytest", "pytest", "pluggy")
    return not _is_under(file, tools)


def _is_under(file: str, roots: tuple[Path, ...]) -> bool:
    if not os.path.isabs(file):
        return False
    # Try the path with and without resolving the file itself. If a package is installed as symlinks, each of its files
    # resolves to a place outside the package's folder.
    spellings = (Path(file).resolve(), Path(file).parent.resolve() / Path(file).name)
    return any(path.is_relative_to(root) for path in spellings for root in roots)


@functools.cache
def _standard_library() -> tuple[Path, ...]:
    return Path(sysconfig.get_path("stdlib")).resolve(), Path(sysconfig.__file__).parent.resolve()


@functools.cache
def _folders_of(*packages: str) -> tuple[Path, ...]:
    specs = filter(None, map(importlib.util.find_spec, packages))
    return tuple(Path(folder).resolve() for spec in specs for folder in spec.submodule_search_locations or ())
