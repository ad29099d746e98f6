"""Reads what it can from setup.py and setup.cfg, without running any of the project's code."""

from __future__ import annotations

import ast
import configparser
import warnings
from dataclasses import dataclass, field
from pathlib import Path

from ..._core.files import read_bytes, read_text
from .._errors import CommandError


@dataclass
class SetupFiles:
    """What the two files declare. The installer runs them, so a value that is missing here is still installed."""

    has_metadata: bool = False
    requirements: list[str] = field(default_factory=list)
    """Strings that may be requirements. Those of setup.py are all its string literals, if the list is computed."""
    extras: dict[str, list[str]] | None = field(default_factory=dict)
    """The lines of each extra, or none if setup.py computes them. None if it computes the names too."""
    keys: list[str] = field(default_factory=list)
    """The dictionary keys in setup.py, among which the names of computed extras usually are."""
    requires_python: str = ""
    imports_torch: bool = False


def read_setup_files(root: Path) -> SetupFiles:
    found = SetupFiles()
    for name, read in (("setup.cfg", _read_cfg), ("setup.py", _read_script)):
        try:
            if (root / name).is_file():
                read(root / name, found)
        except (OSError, ValueError, configparser.Error) as error:
            raise CommandError(f"cannot read {name}: {getattr(error, 'strerror', error)}") from error
    return found


def _read_cfg(path: Path, found: SetupFiles) -> None:
    parser = configparser.ConfigParser(interpolation=None, strict=False, inline_comment_prefixes="#")
    parser.read_string(read_text(path), path.name)
    found.has_metadata = parser.has_option("metadata", "name")
    found.requirements += map(str.strip, parser.get("options", "install_requires", fallback="").splitlines())
    found.requires_python = parser.get("options", "python_requires", fallback="")
    if parser.has_section("options.extras_require"):
        section = parser["options.extras_require"]
        found.extras = {name: [line.strip() for line in section[name].strip().splitlines()] for name in section}


def _read_script(path: Path, found: SetupFiles) -> None:
    found.has_metadata = True
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about escapes in the script's strings, say
            nodes = list(ast.walk(ast.parse(read_bytes(path))))
    except (SyntaxError, RecursionError, MemoryError):  # it may be written for a later Python than this one
        found.extras = None
        return
    keywords = {node.arg: node.value for node in nodes if isinstance(node, ast.keyword)}
    listed = _literal(keywords.get("install_requires"))
    strings = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    found.requirements += [str(line) for line in listed] if isinstance(listed, list | tuple) else strings
    if isinstance(python := _literal(keywords.get("python_requires")), str):
        found.requires_python = python
    if "extras_require" in keywords or None in keywords:  # None stands for **arguments
        found.extras = _extras(keywords.get("extras_require"))
    keys = [key for node in nodes if isinstance(node, ast.Dict) for key in node.keys]
    keys += [node.slice for node in nodes if isinstance(node, ast.Subscript)]
    found.keys = [name for name in (*map(_literal, keys), *keywords) if isinstance(name, str)]
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    found.imports_torch = any(module.partition(".")[0] == "torch" for module in modules)


def _extras(node: ast.expr | None) -> dict[str, list[str]] | None:
    if not isinstance(node, ast.Dict):
        return None
    extras = {}
    for name, lines in zip(map(_literal, node.keys), map(_literal, node.values), strict=True):
        if not isinstance(name, str):
            return None
        extras[name] = list(map(str, lines)) if isinstance(lines, list | tuple) else []
    return extras


def _literal(node: ast.expr | None) -> object:
    try:
        return node and ast.literal_eval(node)
    except (ValueError, TypeError):
        return None
