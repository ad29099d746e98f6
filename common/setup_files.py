"""Reads what setup.py and setup.cfg declare, without running any of the project's code."""

from __future__ import annotations

import ast
import configparser
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .errors import ProjectError
from .files import read_bytes, read_text
from .requirement_lines import Declared, lines_of, may_limit_torch
from .script_values import Unknown
from .setup_script import setup_calls


@dataclass
class SetupFiles:
    """The metadata in setup.py and setup.cfg. As in a build, an argument of ``setup()`` overrides setup.cfg."""

    has_metadata: bool = False
    required: Declared | None = None
    extras: dict[str, Declared] = field(default_factory=dict)
    has_unknown_extras: bool = False
    """True if setup.py may define extras whose names we cannot determine."""
    keys: list[str] = field(default_factory=list)
    """All dictionary keys and keyword names in setup.py. They serve as guesses for the names of computed extras."""
    strings: list[str] = field(default_factory=list)
    """Every string literal in setup.py."""
    requires_python: str = ""
    imports_torch: bool = False


def read_setup_files(root: Path) -> SetupFiles:
    found = SetupFiles()
    for name, read in (("setup.cfg", _read_cfg), ("setup.py", _read_script)):
        try:
            if (root / name).is_file():
                read(root / name, found)
        except (OSError, ValueError, configparser.Error) as error:
            cause = " ".join(str(getattr(error, "strerror", error)).split())
            raise ProjectError(f"cannot read {name}: {cause}") from error
    # setuptools lets the name of an extra end in an environment marker, as in "gpu:sys_platform == 'linux'". If nothing
    # comes before the colon, the requirements are ordinary dependencies under that marker.
    for key in [key for key in found.extras if ":" in key]:
        name, _, marker = key.partition(":")
        conditional = found.extras.pop(key).where(marker)
        if name:
            found.extras[name] = conditional.after(found.extras.get(name))
        else:
            found.required = conditional.after(found.required)
    return found


def _read_cfg(path: Path, found: SetupFiles) -> None:
    parser = configparser.ConfigParser(strict=False)
    parser.read_string(read_text(path), path.name)
    found.has_metadata = parser.has_option("metadata", "name")

    def option(name: str) -> str:
        return parser.get("options", name, fallback="") or parser.get("options", name.replace("_", "-"), fallback="")

    if required := option("install_requires"):
        found.required = _cfg_list(required)
    found.requires_python = option("python_requires").partition("#")[0].strip()
    if parser.has_section("options.extras_require"):
        found.extras = {name: _cfg_list(value) for name, value in parser["options.extras_require"].items()}


def _cfg_list(value: str) -> Declared:
    if value.strip().startswith("file:"):
        return Declared.in_files([name.strip() for name in value.strip().removeprefix("file:").split(",")])
    # If the value is on a single line, setuptools treats semicolons as separators between requirements.
    return Declared(lines_of(value if "\n" in value else value.replace(";", "\n")), "setup.cfg")


def _read_script(path: Path, found: SetupFiles) -> None:
    found.has_metadata = True
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Parsing may warn, for example about invalid escapes in strings.
            tree = ast.parse(read_bytes(path), path.name)
            calls = setup_calls(tree, path.parent)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        # setup.py may use the syntax of a newer Python than the one running here, and so may still install. Mark its
        # dependencies as uncertain instead of raising.
        found.required = Declared([], path.name, is_certain=False, fault=str(error) or "it is nested too deeply")
        found.has_unknown_extras = True
        return

    nodes = list(ast.walk(tree))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    packages = {module.partition(".")[0] for module in modules}
    if not calls and packages.isdisjoint(("setuptools", "distutils", "skbuild")):
        return  # This setup.py is not a build script. It might download data, for example.
    found.imports_torch = "torch" in packages

    if (required := _argument(calls, "install_requires")) is not None:
        found.required = _script_list(required)
    if isinstance(python := _argument(calls, "python_requires"), str):
        found.requires_python = python
    if (extras := _argument(calls, "extras_require")) is not None:
        table = extras if isinstance(extras, dict) else {Unknown(): Unknown()}
        found.extras = {name: _script_list(lines) for name, lines in table.items() if isinstance(name, str)}
        found.has_unknown_extras = len(found.extras) < len(table)

    keys = [key for node in nodes if isinstance(node, ast.Dict) for key in node.keys]
    keys += [node.slice for node in nodes if isinstance(node, ast.Subscript)]
    found.keys = _strings(keys) + [node.arg for node in nodes if isinstance(node, ast.keyword) and node.arg]
    found.strings = _strings(nodes)


def _strings(nodes: list[Any]) -> list[str]:
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def _argument(calls: list[dict[Any, Any]], name: str) -> object:
    """Return the value of the keyword argument ``name`` in ``calls``, the calls of ``setup()`` that were found.

    Return None if the argument is absent or empty, and `Unknown` if there are no calls or they disagree.
    """
    values = [call.get(name, Unknown() if any(isinstance(key, Unknown) for key in call) else None) for call in calls]
    if not values or any(repr(value) != repr(values[0]) for value in values):
        return Unknown()
    return None if values[0] in ([], (), {}, "") else values[0]


def _script_list(value: object) -> Declared:
    items = list(value) if isinstance(value, list | tuple | set) else [value]
    unknown = [item for item in items if not isinstance(item, str)]
    lines = [line for item in items if isinstance(item, str) for line in lines_of(item)]
    is_certain = not any(may_limit_torch(getattr(item, "prefix", "")) for item in unknown)
    return Declared(lines, "setup.py", is_certain)
