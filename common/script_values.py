"""The values and library functions of `setup_script`, our interpreter that reads a setup.py without running it."""

from __future__ import annotations

import ast
import contextlib
import io
import os
import re
from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .files import MAX_BYTES, read_text
from .requirement_lines import may_limit_torch


class Unsure(Exception):
    """Raised when the interpreter cannot tell what a piece of setup.py does without really running it."""


@dataclass(frozen=True, eq=False)
class Unknown:
    """A placeholder for a value that cannot be determined without really running setup.py.

    As an item of a list, it represents any number of items. As a key of a dictionary, it represents any number of
    entries.
    """

    prefix: str = ""
    """The known start of the value, if it is a string.

    For ``f"numpy>={oldest}"`` the prefix is "numpy>=", which is enough to tell that the requirement is not for torch.
    """

    def __bool__(self) -> bool:
        raise Unsure


@dataclass(frozen=True)
class Imported:
    """A builtin or an imported object that setup.py refers to.

    Only its dotted name is known, such as ``os.path.join``.
    """

    name: str

    def __bool__(self) -> bool:
        raise Unsure


Names = ChainMap[str, Any]
"""The variables that code can see, innermost scope first."""


@dataclass(frozen=True, eq=False)
class Function:
    """A function or lambda that setup.py defines, with the variables that are visible at its definition."""

    node: ast.FunctionDef | ast.Lambda
    names: Names


_PLAIN = (str, bytes, int, float, type(None), Path, io.StringIO, re.Pattern, re.Match)
_STRING_METHODS = """strip lstrip rstrip split rsplit splitlines partition rpartition startswith endswith replace lower
    upper join format find index count removeprefix removesuffix isspace isalpha isdigit encode"""
_METHODS: dict[type, list[str]] = {
    str: _STRING_METHODS.split(),
    bytes: ["decode", "strip", "splitlines"],
    list: ["append", "extend", "insert", "remove", "pop", "copy", "sort", "index"],
    set: ["add", "update", "union", "difference", "discard", "copy"],
    dict: ["get", "items", "keys", "values", "update", "setdefault", "pop", "copy"],
    io.StringIO: ["read", "readline", "readlines", "close"],
    re.Pattern: ["match", "fullmatch", "search", "findall", "split", "sub"],
    re.Match: ["group", "groups"],
    Path: ["joinpath", "with_name", "as_posix"],
}
PATH_ATTRIBUTES = ("parent", "name", "stem", "suffix")
_PURE: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (str, list, tuple, set, dict, len, sorted, sum, any, all, bool, int, min, max)},
    **{f"os.path.{name}": getattr(os.path, name) for name in ("join", "dirname", "basename", "normpath", "split")},
    **{f"re.{name}": getattr(re, name) for name in (*_METHODS[re.Pattern], "compile")},
    **{f"str.{name}": getattr(str, name) for name in _METHODS[str]},
    "zip": lambda *lists: list(zip(*lists, strict=False)),
    "enumerate": lambda items: list(enumerate(items)),
    "itertools.chain": lambda *lists: [item for items in lists for item in items],
    "itertools.chain.from_iterable": lambda lists: [item for items in lists for item in items],
    "pathlib.Path": Path,
    "os.fspath": os.fspath,
}


def nested(value: object) -> Iterator[object]:
    """Yield ``value`` and, recursively, every item of the containers in it. Each object is yielded once."""
    waiting, seen = [value], set()
    while waiting:
        if id(item := waiting.pop()) not in seen:
            seen.add(id(item))
            yield item
            if isinstance(item, list | tuple | set | dict):
                waiting += [*item, *item.values()] if isinstance(item, dict) else item


def known(value: Any) -> Any:
    """Return ``value`` if it consists only of ordinary data.

    Raise `Unsure` if it holds a placeholder such as `Unknown`.
    """
    if not all(isinstance(item, (*_PLAIN, list, tuple, set, dict)) for item in nested(value)):
        raise Unsure
    return value


def spoil(value: object) -> None:
    """Put `Unknown` into every list, set and dictionary in ``value``, in place.

    Call this when code that the interpreter skipped may have modified the value.
    """
    for item in list(nested(value)):
        if isinstance(item, list):
            item[:] = [Unknown()]
        elif isinstance(item, set):
            item.add(Unknown())
        elif isinstance(item, dict):
            item.update({key: Unknown() for key in (*item, Unknown())})


def perhaps(items: object) -> list[Unknown]:
    """Return an `Unknown` for each of ``items``, for a list to which they may or may not have been added.

    Each placeholder keeps the item's text as its prefix, so we can still tell whether it might be a torch requirement.
    """
    if not isinstance(items, list | tuple):
        return [Unknown()]
    return [Unknown(f"{item} " if isinstance(item, str) and item else getattr(item, "prefix", "")) for item in items]


def either(values: list[Any]) -> Any:
    """Return a placeholder for a value that is one of ``values``, when we do not know which.

    If the values are all lists or all strings, the placeholder still shows whether any of them could be a torch
    requirement.
    """
    if all(isinstance(value, list) for value in values):
        return [item for value in values for item in perhaps(value)]
    if all(isinstance(value, str) for value in values):
        return max(perhaps(values), key=lambda each: may_limit_torch(each.prefix))
    return Unknown()


def checked(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Call ``function`` and return its result.

    Raise `Unsure` if it raises, or if the result is longer than `MAX_BYTES`.
    """
    try:
        result = function(*arguments, **keywords)
    except Exception as error:
        raise Unsure from error
    if isinstance(result, str | bytes | list | tuple) and len(result) > MAX_BYTES:
        raise Unsure
    return result


class Library:
    """The functions that the interpreter really calls on behalf of setup.py.

    They either have no side effects, or only read the project's files.
    """

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.functions: dict[str, Callable[..., Any]] = {
            **_PURE,
            "open": self._open,
            "io.open": self._open,
            "codecs.open": self._open,
            "os.path.abspath": lambda name: str(self._path(name)),
            "os.path.realpath": lambda name: str(self._path(name)),
            "os.path.exists": lambda name: self._path(name).exists(),
            "os.path.isfile": lambda name: self._path(name).is_file(),
            "os.getcwd": lambda: str(self.root),
            "pathlib.Path.cwd": lambda: self.root,
        }
        self._path_methods: dict[str, Callable[..., Any]] = {
            "open": self._open,
            "read_text": lambda path, *_, **__: self._open(path).read(),
            "exists": self.functions["os.path.exists"],
            "is_file": self.functions["os.path.isfile"],
            "resolve": self._path,
            "absolute": self._path,
        }

    def call_method(self, owner: Any, name: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        if isinstance(owner, Path) and name in self._path_methods:
            return checked(self._path_methods[name], owner, *known(arguments), **known(keywords))
        if not any(isinstance(owner, kind) and name in names for kind, names in _METHODS.items()):
            raise Unsure
        if isinstance(owner, list) and name == "extend":
            arguments = [[each] if isinstance(each, Unknown | Imported) else each for each in arguments]
        elif isinstance(owner, dict):
            # Methods such as get() and update() never look inside a dictionary's values. So the values may be
            # `Unknown`, and only the keys have to be known.
            known(list(owner))
            known(arguments[:1] * (name != "update"))
        elif not (isinstance(owner, list) and name in ("append", "copy")):
            known([owner, arguments, keywords])
        result = checked(getattr(owner, name), *arguments, **keywords)
        return list(result) if name in ("items", "keys", "values") else result

    def _path(self, name: str | Path) -> Path:
        path = (self.root / name).resolve()
        if not path.is_relative_to(self.root):
            # In a monorepo, setup.py may read files outside its own folder. Allow any path in the git repository.
            top = next((folder for folder in self.root.parents if (folder / ".git").exists()), None)
            if top is None or not path.is_relative_to(top):
                raise Unsure
        return path

    def _open(self, file: str | Path, mode: str = "r", *_: object, **__: object) -> io.StringIO:
        with contextlib.suppress(OSError, ValueError):
            if mode in ("r", "rt") and self._path(file).is_file():
                return io.StringIO(read_text(self._path(file)))
        raise Unsure
