"""Reads this repository's TOML and JSON files with the readers in common/, and adds the file's path to errors."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from common import files
from tools.errors import ToolError

_T = TypeVar("_T")


def read_toml(path: Path) -> dict[str, Any]:
    return _read(path, files.read_toml)


def read_json(path: Path) -> Any:
    return _read(path, files.read_json)


def _read(path: Path, read: Callable[[Path], _T]) -> _T:
    try:
        return read(path)
    except (OSError, ValueError) as error:
        raise ToolError(f"{path} cannot be read: {getattr(error, 'strerror', error)}.") from None
