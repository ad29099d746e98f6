"""Reads text, JSON and TOML files under limits of size and depth, and writes files atomically.

The readers raise OSError if the file cannot be opened, and ValueError for anything wrong with its content. Their
messages do not name the file, so the caller adds that.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MIB = 1024 * 1024
MAX_BYTES = 4 * MIB
"""The default limit on a file's size. It suits hand-written files such as pyproject.toml."""
MAX_DEPTH = 64
"""How deeply the lists and tables of a JSON or TOML file may be nested."""

TOMLDecodeError = tomllib.TOMLDecodeError

_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep, which is the limit; check that it is the right file"
# tomllib takes quadratic time to parse a dotted key such as a.b.c..., so this pattern finds very long keys and we
# reject them before parsing.
_LONG_DOTTED_KEY = re.compile(
    rf"""(?:^|[\[{{,])[ \t]*(?:(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*\.[ \t]*){{{MAX_DEPTH}}}""", re.MULTILINE
)


def read_bytes(path: Path, max_bytes: int = MAX_BYTES) -> bytes:
    """Read a whole file, or refuse it if it is larger than ``max_bytes``."""
    with path.open("rb") as file:
        # A pipe or a device reports a size of 0, so checking the size is not enough: also limit the read.
        if os.fstat(file.fileno()).st_size <= max_bytes and len(data := file.read(max_bytes + 1)) <= max_bytes:
            return data
    raise ValueError(f"it is larger than {max_bytes / MIB:g} MiB, which is the limit; check that it is the right file")


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """Read UTF-8 or UTF-16 text, with or without a byte order mark. Every kind of line end becomes a line feed."""
    data = read_bytes(path, max_bytes)
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8; save the file as UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str, **options: Any) -> Any:
    """Call `json.loads` with ``options``, and reject a document that is nested deeper than `MAX_DEPTH`.

    Bad syntax raises `json.JSONDecodeError`.
    """
    return _within_depth(lambda: json.loads(text, **options))


def parse_toml(text: str) -> dict[str, Any]:
    """Parse TOML, and reject it if it is nested deeper than `MAX_DEPTH`. Bad syntax raises `TOMLDecodeError`.

    The ``repr`` of a parsed float is the text that the file had. An error about an unquoted version can then show the
    2.10 that the user typed, instead of 2.1:

    >>> parse_toml("torch = 2.10")
    {'torch': 2.10}
    """
    if _LONG_DOTTED_KEY.search(text):
        raise ValueError(_TOO_DEEP)
    document: dict[str, Any] = _within_depth(lambda: tomllib.loads(text, parse_float=_SpelledFloat))
    return document


def read_json(path: Path, max_bytes: int = MAX_BYTES, **options: Any) -> Any:
    return parse_json(read_text(path, max_bytes), **options)


def read_toml(path: Path, max_bytes: int = MAX_BYTES) -> dict[str, Any]:
    return parse_toml(read_text(path, max_bytes))


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace a file so that a reader sees either the old content or the new. Text is written as UTF-8.

    Missing folders are made. An existing file keeps its permissions, and a symbolic link keeps pointing at it.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        draft.write_bytes(content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        if draft.exists():
            draft.unlink()


class _SpelledFloat(float):
    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __repr__(self) -> str:
        return self.spelling


def _within_depth(parse: Callable[[], Any]) -> Any:
    try:
        document = parse()
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    level = [document] if isinstance(document, dict | list) else []
    for _ in range(MAX_DEPTH):
        members = (member for parent in level for member in (parent.values() if type(parent) is dict else parent))
        level = [member for member in members if type(member) is dict or type(member) is list]
    if level:
        raise ValueError(_TOO_DEEP)
    return document
