"""Finds the project that a file belongs to, and the ``[tool.torch-api]`` settings that apply to it.

Both depend only on the file's location, never on which other files are being checked.
"""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .._common.project import read_pyproject
from .._errors import CheckError, reading
from .._findings import RULES

_ROOT_MARKERS = ("pyproject.toml", "setup.cfg", "setup.py", ".git")
_KEYS = ("torch", "exclude", "select", "ignore", "recordings")


@dataclass(frozen=True)
class Settings:
    """The settings for one folder. An inner ``[tool.torch-api]`` overrides outer ones, but excludes accumulate."""

    projects: tuple[Path, ...] = ()
    """The root folders of the projects that contain the folder, innermost first."""
    torch: str | None = None
    rules: frozenset[str] = frozenset(RULES)
    recordings: tuple[Path, ...] = ()
    excludes: tuple[Callable[[Path], bool], ...] = ()

    def is_excluded(self, path: Path) -> bool:
        return any(excludes(path) for excludes in self.excludes)


def has_project_files(folder: Path) -> bool:
    # Inside a package, a setup.py may be an ordinary module, so it does not mark a project's root.
    markers = ("pyproject.toml", ".git") if os.path.isfile(folder / "__init__.py") else _ROOT_MARKERS
    return any(os.path.exists(folder / marker) for marker in markers)


class SettingsByFolder:
    def __init__(self) -> None:
        self._inherited: dict[Path, Settings] = {}
        self._complete: dict[Path, Settings] = {}

    def of(self, folder: Path) -> Settings:
        """Return the settings for the files directly in `folder`. Their `projects` always has at least one root."""
        if folder not in self._complete:
            settings = self._from_above(folder)
            self._complete[folder] = (
                settings if settings.projects else replace(settings, projects=(_loose_root(folder),))
            )
        return self._complete[folder]

    def _from_above(self, folder: Path) -> Settings:
        if folder not in self._inherited:
            is_top = folder == folder.parent or os.path.exists(folder / ".git")
            settings = Settings() if is_top else self._from_above(folder.parent)
            if has_project_files(folder):
                settings = replace(settings, projects=(folder, *settings.projects))
                # Do not read the pyproject.toml of an excluded folder. It may be a template or deliberately invalid.
                if not settings.is_excluded(folder / "_"):
                    settings = _with_table(settings, folder)
            self._inherited[folder] = settings
        return self._inherited[folder]


def _loose_root(folder: Path) -> Path:
    """Choose a project root for `folder` when there are no packaging files.

    The root is the nearest folder with a requirements file, or else the folder that contains the top-level package.
    """
    # Look a few levels up, since a folder inside a package need not have an __init__.py.
    near = [folder, *folder.parents][:4]
    folder = next((each for each in near if os.path.isfile(each / "__init__.py")), folder)
    while os.path.isfile(folder / "__init__.py") and folder != folder.parent:
        folder = folder.parent
    return next((each for each in (folder, *folder.parents) if any(_requirement_files(each))), folder)


def _requirement_files(folder: Path) -> Iterator[Path]:
    found = (path for pattern in ("*requirements*", "requirements/*") for path in folder.glob(pattern))
    return (path for path in found if path.suffix in (".txt", ".in"))


def _with_table(settings: Settings, root: Path) -> Settings:
    with reading(root):
        tools = read_pyproject(root).get("tool", {})
    if not isinstance(tools, dict):
        raise CheckError(f"{root / 'pyproject.toml'}: tool must be a table.")
    if misspelt := sorted(tools.keys() & {"torch_api", "torch_api_check", "torch-api-check"}):
        raise CheckError(f"{root / 'pyproject.toml'}: rename [tool.{misspelt[0]}] to [tool.torch-api].")
    table = tools.get("torch-api", {})
    _validate(table, f"{root / 'pyproject.toml'}: [tool.torch-api]")
    if "torch" in table:
        settings = replace(settings, torch=table["torch"])
    if table.keys() & {"select", "ignore"}:
        settings = replace(settings, rules=frozenset(table.get("select", RULES)).difference(table.get("ignore", ())))
    if "recordings" in table:
        settings = replace(settings, recordings=tuple(root / name for name in table["recordings"]))
    if table.get("exclude"):
        settings = replace(settings, excludes=(*settings.excludes, _matcher(root, table["exclude"])))
    return settings


def _validate(table: Any, where: str) -> None:
    if not isinstance(table, dict):
        raise CheckError(f"{where} must be a table.")
    if unknown := sorted(table.keys() - set(_KEYS)):
        raise CheckError(f"{where} has no setting {unknown[0]!r}. The settings are {', '.join(_KEYS)}.")
    if not isinstance(table.get("torch", ""), str):
        raise CheckError(f'{where}: torch must be a version range in quotes, such as ">=2.4".')
    for key, value in table.items():
        if key != "torch" and not (isinstance(value, list) and all(isinstance(item, str) for item in value)):
            raise CheckError(f'{where}: {key} must be a list of strings, such as ["a", "b"].')
    if unknown := sorted({*table.get("select", ()), *table.get("ignore", ())} - RULES.keys()):
        raise CheckError(f"{where}: there is no rule {unknown[0]!r}. The rules are {', '.join(RULES)}.")


def _matcher(root: Path, patterns: list[str]) -> Callable[[Path], bool]:
    """Return a function that tests a path against `patterns`, read like the lines of a .gitignore in `root`."""
    from pathspec import GitIgnoreSpec  # imported late, since it is slow

    try:
        spec = GitIgnoreSpec.from_lines(re.sub(r"^\./", "/", pattern.replace("\\", "/")) for pattern in patterns)
    except ValueError as error:
        raise CheckError(f"[tool.torch-api] exclude: {error}. Write patterns as in a .gitignore file.") from None
    return lambda path: spec.match_file(path.relative_to(root))
