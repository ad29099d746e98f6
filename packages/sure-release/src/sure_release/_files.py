"""Parses input files such as pyproject.toml, and rejects those that are too large or nested too deeply."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ._errors import ReleaseError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_BYTES = 4 * 2**20


def read_limited(path: Path) -> bytes:
    """Read at most one byte more than `MAX_BYTES`, which is enough for `parse` to reject a file that is too large."""
    with path.open("rb") as file:
        return file.read(MAX_BYTES + 1)


def parse(data: bytes, name: str, parser: Callable[[str], Any]) -> Any:
    """Decode `data` as UTF-8 and return `parser(text)`. `name` is the file's name for error messages."""
    if len(data) > MAX_BYTES:
        raise ReleaseError(f"{name} cannot be read: it is larger than {MAX_BYTES >> 20} MiB, which is the limit.")
    try:
        return parser(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise ReleaseError(f"{name} cannot be read: it is not UTF-8. Save it as UTF-8.") from None
    except RecursionError:
        raise ReleaseError(f"{name} cannot be read: it is nested too many levels deep.") from None
    except ValueError as error:
        raise ReleaseError(f"{name} cannot be read: {error}.") from None


def parse_toml(data: bytes, name: str) -> dict[str, Any]:
    document: dict[str, Any] = parse(data, name, tomllib.loads)
    return document


def table(document: Any, *keys: str) -> dict[str, Any]:
    """Return the table at the path `keys` in a parsed TOML `document`, or an empty dict if there is none."""
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else {}
