"""A project's root and its ``[tool.torch-api]`` table."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._common.project import read_pyproject
from .._errors import CheckError, reading
from .._findings import RULES

_ROOT_MARKERS = ("pyproject.toml", "setup.cfg", "setup.py", ".git")


@dataclass(frozen=True)
class Settings:
    root: Path
    torch: str | None
    exclude: list[str]
    rules: frozenset[str]
    recordings: list[Path]


def _up_to_repository(folder: Path) -> Iterator[Path]:
    for candidate in (folder, *folder.parents):
        yield candidate
        if (candidate / ".git").exists():
            return


def find_root(path: Path) -> Path:
    """The nearest folder with packaging files. Failing that, the nearest with requirements, or the top package's."""
    folder = path if path.is_dir() else path.parent
    while (folder / "__init__.py").is_file() and folder != folder.parent and not (folder / "pyproject.toml").exists():
        folder = folder.parent
    above = list(_up_to_repository(folder))
    marked = (f for f in above if any((f / marker).exists() for marker in _ROOT_MARKERS))
    return next(marked, None) or next((f for f in above if _has_requirements(f)), folder)


def read_settings(paths: Sequence[Path]) -> Settings:
    """The settings of the project that holds all of `paths`: the nearest ``[tool.torch-api]`` at or above its root."""
    root = find_root(Path(os.path.commonpath([os.path.abspath(path) for path in paths])))
    for folder in _up_to_repository(root):
        with reading(folder):
            tools = read_pyproject(folder).get("tool", {})
        if not isinstance(tools, dict):
            raise CheckError(f"{folder / 'pyproject.toml'}: tool must be a table.")
        if misspelt := sorted(tools.keys() & {"torch_api", "torch_api_check", "torch-api-check"}):
            raise CheckError(f"{folder / 'pyproject.toml'}: rename [tool.{misspelt[0]}] to [tool.torch-api].")
        if (table := tools.get("torch-api")) is not None:
            return _from_table(folder, table)
    return _from_table(root, {})


def _from_table(root: Path, table: Any) -> Settings:
    where = f"{root / 'pyproject.toml'}: [tool.torch-api]"
    if not isinstance(table, dict):
        raise CheckError(f"{where} must be a table.")
    keys = ("torch", "exclude", "select", "ignore", "recordings")
    if unknown := sorted(table.keys() - set(keys)):
        raise CheckError(f"{where} has no setting {unknown[0]!r}. The settings are {', '.join(keys)}.")
    if not isinstance(table.get("torch", ""), str):
        raise CheckError(f'{where}: torch must be a version range in quotes, such as ">=2.4".')

    def strings(key: str, default: Sequence[str] = ()) -> list[str]:
        value = table.get(key, list(default))
        if not (isinstance(value, list) and all(isinstance(item, str) for item in value)):
            raise CheckError(f'{where}: {key} must be a list of strings, such as ["a", "b"].')
        return value

    selected, ignored = set(strings("select", list(RULES))), set(strings("ignore"))
    if unknown := sorted((selected | ignored) - RULES.keys()):
        raise CheckError(f"{where}: there is no rule {unknown[0]!r}. The rules are {', '.join(RULES)}.")
    recordings = [root / name for name in strings("recordings")]
    return Settings(root, table.get("torch"), strings("exclude"), frozenset(selected - ignored), recordings)


def _has_requirements(folder: Path) -> bool:
    found = (path for pattern in ("*requirements*", "requirements/*") for path in folder.glob(pattern))
    return any(path.suffix in (".txt", ".in") for path in found)
