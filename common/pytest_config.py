"""Finds a project's registry, the TOML file of known upstream issues, without running pytest."""

from __future__ import annotations

import configparser
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .errors import ProjectError
from .files import read_text, read_toml
from .gate import GateError
from .registry import DEFAULT_NAME, Registry, load_registry

# pytest uses the first of these files that has a pytest section. A file with "pytest" in its name is used even if it is
# empty.
_FILES = ("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg")


def project_registry(root: Path) -> Registry:
    """Load the registry of known upstream bugs that pytest would use with ``root`` as its rootdir.

    If the project has no registry file, return an empty `Registry`.
    """
    chosen = _settings(root).get("torch_registry")
    path = root / str(chosen or DEFAULT_NAME)
    try:
        return load_registry(path, str(path)) if chosen or path.exists() else Registry(str(path), exists=False)
    except GateError as error:
        raise ProjectError(str(error)) from error


def _settings(root: Path) -> Mapping[str, Any]:
    for name in _FILES:
        if (root / name).is_file():
            try:
                settings = _section(root / name)
            except (OSError, ValueError, AttributeError, configparser.Error) as error:
                cause = " ".join(str(error).split())
                raise ProjectError(f"cannot read pytest's settings in {root / name}: {cause}") from error
            if settings is not None or "pytest" in name:
                return settings or {}
    return {}


def _section(path: Path) -> Mapping[str, Any] | None:
    if path.suffix == ".toml":
        document = read_toml(path)
        table = (document.get("tool", {}) if path.name == "pyproject.toml" else document).get("pytest")
        return None if table is None else dict(table.get("ini_options", table).items())
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    parser.read_string(read_text(path), path.name)
    name = "tool:pytest" if path.suffix == ".cfg" else "pytest"
    return parser[name] if parser.has_section(name) else None
