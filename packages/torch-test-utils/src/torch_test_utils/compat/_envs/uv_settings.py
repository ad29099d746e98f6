"""Passes the project's uv settings on to uv, except those that could prevent installing the torch under test.

uv would normally read ``[tool.uv]`` or uv.toml from the project. We point it at a filtered copy instead. The user-level
and system-level uv.toml files, which often name a mirror, still apply.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tomlkit

from ..._common.files import read_toml
from ..._common.project import PYPROJECT, read_pyproject
from ..._common.requirement_lines import TORCH_PACKAGES
from .._errors import CommandError

_INDEX_KEYS = ("index", "index-url", "extra-index-url", "no-index")
_REQUIREMENT_KEYS = (
    "constraint-dependencies",
    "override-dependencies",
    "build-constraint-dependencies",
    "exclude-dependencies",
)
# The uv settings that we keep: those about where to find packages and how to build them. Settings that restrict
# versions across the board, such as exclude-newer, are dropped.
_KEPT_KEYS = (
    *(*_INDEX_KEYS, *_REQUIREMENT_KEYS, "find-links", "index-strategy", "keyring-provider", "allow-insecure-host"),
    *("native-tls", "system-certs", "offline", "http-proxy", "https-proxy", "no-proxy", "link-mode", "prerelease"),
    *("config-settings", "config-settings-package", "dependency-metadata", "no-build-isolation-package"),
    *("extra-build-dependencies", "extra-build-variables", "no-binary-package", "no-build-package"),
)
TORCH_INDEX = re.compile(r"download\.pytorch\.org|/whl/(nightly/|test/)?(cpu|cu[0-9]|rocm|xpu)|pytorch-wheels")
"""Matches the URLs of PyTorch's own package indexes and their mirrors.

We drop these indexes, because each has only some torch releases, and outdated versions of other packages.
"""

Table = dict[str, Any]


def filtered_settings(root: Path, holds_back: Callable[[str], bool]) -> Table:
    """Return the uv settings that apply in ``root``, without those that could block a torch release.

    A constraint or override is dropped if ``holds_back`` returns true for its requirement line.
    """
    folder, table = _nearest(root)
    try:
        sources = read_pyproject(root).get("tool", {}).get("uv", {}).get("sources", {})
        entries = [entry for name in TORCH_PACKAGES for entry in _listed(sources.get(name, []))]
        return _filtered(table | table.get("pip", {}), folder, {entry.get("index") for entry in entries}, holds_back)
    except (AttributeError, TypeError, KeyError) as error:
        raise CommandError(f"uv's settings in {folder} have a value of the wrong type; `uv lock` says which") from error


def without_indexes(settings: Table) -> Table:
    return {key: value for key, value in settings.items() if key not in _INDEX_KEYS}


def settings_text(settings: Table) -> str:
    """Return the text of a pyproject.toml with ``settings`` as its ``[tool.uv]`` table.

    The file declares an empty workspace, which stops uv from looking for more settings in parent folders.
    """
    return tomlkit.dumps({"tool": {"uv": settings | {"workspace": {"members": []}}}})


def _nearest(root: Path) -> tuple[Path, Table]:
    """Return the folder whose uv settings apply in ``root``, and those settings.

    Like uv, prefer the root of an enclosing workspace, and otherwise take the nearest folder that has settings.
    """
    found = []
    for folder in (root, *root.parents):
        try:
            table = read_toml(folder / PYPROJECT).get("tool", {}).get("uv") if (folder / PYPROJECT).is_file() else None
            is_workspace = "workspace" in (table or {})
            table = read_toml(folder / "uv.toml") if (folder / "uv.toml").is_file() else table
        except (OSError, ValueError, AttributeError, TypeError) as error:
            raise CommandError(f"cannot read uv's settings in {folder}: {error}") from error
        if is_workspace:
            return folder, table or {}
        found += [] if table is None else [(folder, table)]
        if (folder / ".git").exists():
            break
    return next(iter(found), (root, {}))


def _filtered(table: Table, folder: Path, torch_indexes: set[object], holds_back: Callable[[str], bool]) -> Table:
    def absolute(address: str) -> str:
        return address if "://" in address else str(folder / address)

    kept = {key: table[key] for key in _KEPT_KEYS if key in table}
    for key in kept.keys() & _REQUIREMENT_KEYS:
        kept[key] = [line for line in kept[key] if not (isinstance(line, str) and holds_back(line))]
    for key in ("extra-index-url", "find-links"):
        kept[key] = [absolute(address) for address in kept.get(key, ()) if not TORCH_INDEX.search(address)]
    if (main := kept.pop("index-url", None)) and not TORCH_INDEX.search(main):
        kept["index-url"] = absolute(main)
    kept["index"] = [
        index | {"url": absolute(index["url"])}
        for index in kept.get("index", ())
        if not (index.get("name", "") in torch_indexes or _is_for_torch(index))
    ]
    return {key: value for key, value in kept.items() if value != []}


def _is_for_torch(index: Table) -> bool:
    return bool(TORCH_INDEX.search(index["url"]) or re.match(r"(py)?torch([-_]|$)", index.get("name", "")))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
