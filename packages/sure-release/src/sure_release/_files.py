"""Parses the files that people write, under limits of size and depth."""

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
    """Read just enough of a file for `parse` to tell whether it is too large."""
    with path.open("rb") as file:
        return file.read(MAX_BYTES + 1)


def parse(data: bytes, name: str, parser: Callable[[str], Any]) -> Any:
    """Decode a file's content and give it to `parser`. `name` is how errors refer to the file."""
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
    """Return a nested table of a TOML document, or an empty one if it is absent."""
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else {}
