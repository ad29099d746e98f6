"""Reading the repository's own TOML and JSON files, within a limit of size."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tools.errors import ToolError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_BYTES = 4 * 2**20


def read_toml(path: Path) -> dict[str, Any]:
    table: dict[str, Any] = _read(path, tomllib.loads, "TOML")
    return table


def read_json(path: Path) -> Any:
    return _read(path, json.loads, "JSON")


def _read(path: Path, parse: Callable[[str], Any], language: str) -> Any:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ToolError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB. Is it the right file?")
        return parse(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ToolError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ToolError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    except RecursionError:
        raise ToolError(f"{path} is nested hundreds of levels deep. Is it the right file?") from None
    except ValueError as error:
        raise ToolError(f"{path} cannot be read, as it is not valid {language}: {error}.") from None
