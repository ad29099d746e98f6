"""Reads a project's dependencies and build settings from pyproject.toml, setup.py, setup.cfg or requirements files."""

from __future__ import annotations

import contextlib
import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from .dependencies import PYPROJECT as PYPROJECT
from .dependencies import read_dependencies, strings
from .errors import ProjectError
from .files import TOMLDecodeError, parse_toml, read_text
from .poetry import poetry_lines
from .requirement_lines import Declared, flattened, leading_name
from .secrets import excerpt
from .setup_files import read_setup_files

_MAIN_FILES = ("requirements.txt", "requirements/base.txt", "requirements/main.txt", "requirements/requirements.txt")


@dataclass(frozen=True)
class Project:
    root: Path
    name: str
    """The project's normalised name. Empty unless ``[project]`` gives it."""
    pyproject: dict[str, Any]
    """The parsed pyproject.toml. Empty if there is no such file."""
    is_package: bool
    """True if pip or uv can be asked to build and install the project itself."""
    surely_builds: bool
    """True if the project has a ``[build-system]`` table or a setup.py.

    An application often has neither, and uses ``[project]`` only to list its dependencies, so building it may fail.
    """
    build_requirements: list[str]
    builds_with_torch: bool
    """True if building the project needs torch, as it does for a C++ extension."""
    required: Declared
    """The project's own dependencies."""
    optional: dict[str, Declared]
    """The requirements of each extra, by name. Extras whose names we cannot determine are missing."""
    unknown_extras_in: str | None
    """The name of a file, such as setup.py, that computes extras whose names we cannot determine. Usually None."""
    likely_extras: list[str]
    """The names of the extras. If setup.py computes them, its dictionary keys are included as guesses."""
    other_groups: dict[str, list[str]]
    """The requirement lines of each tool-specific dependency group (Poetry, PDM, Rye, uv) and Hatch environment."""
    uv_sources: set[str]
    """The packages that ``[tool.uv.sources]`` takes from somewhere other than the index."""
    main_file: str | None
    """The requirements file that lists the project's dependencies, if there is one."""
    requires_python: SpecifierSet
    setup_strings: list[str]
    """Every string literal in setup.py."""

    @property
    def extras(self) -> dict[str, list[str]] | None:
        """The requirement lines that we could read for each extra, or None if some extras have unknown names."""
        return None if self.unknown_extras_in else {name: each.lines for name, each in self.optional.items()}

    @cached_property
    def standard_groups(self) -> dict[str, list[str]]:
        """The requirement lines of each non-empty group in ``[dependency-groups]``, with included groups expanded."""
        if not (table := self.pyproject.get("dependency-groups")):
            return {}
        # Import this only when needed: the environments that torch-compat creates for tests do not have the package.
        from dependency_groups import resolve

        try:
            return {name: list(lines) for name in table if (lines := resolve(table, name))}
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            cause = str(error).partition("\n")[0]
            raise ProjectError(f"{PYPROJECT}: [dependency-groups]: {cause}; correct that group") from error

    @property
    def groups(self) -> dict[str, list[str]]:
        names = self.standard_groups | self.other_groups
        return {name: self.standard_groups.get(name, []) + self.other_groups.get(name, []) for name in names}

    def requirement_files(self) -> tuple[str | None, list[str]]:
        """Return the name of the main requirements file, and the names of all other requirements files.

        If both ``x.in`` and the ``x.txt`` compiled from it exist, only ``x.in`` is returned.
        """
        paths = {path for pattern in ("*requirements*", "requirements/*") for path in self.root.glob(pattern)}
        names = {path.relative_to(self.root).as_posix() for path in paths if path.is_file()}
        names = {name for name in names if name.endswith((".txt", ".in")) and "constraint" not in name}
        names -= {name.removesuffix(".in") + ".txt" for name in names if name.endswith(".in")}
        usual = (each for name in _MAIN_FILES for each in (name, name.replace(".txt", ".in")))
        main = next((name for name in usual if name in names), None)
        return main, sorted(names - {main})

    def mentions(self, package: str) -> bool:
        """Tell whether the dependencies, the main requirements file, an extra or a group asks for a package."""
        lines = flattened([*self.required.lines, *[f"-r {self.main_file}"] * bool(self.main_file)], self.root)
        lines += [line for each in (*(self.extras or {}).values(), *self.groups.values()) for line in each]
        return package in map(leading_name, lines)

    def allows_python(self, python: str) -> bool:
        return any(self.requires_python.contains(version) for version in (python, f"{python}.99"))


def read_project(root: Path) -> Project:
    pyproject = read_pyproject(root)
    try:
        return _project(root, pyproject)
    except (AttributeError, TypeError) as error:
        raise ProjectError(
            f"{PYPROJECT}: a table that lists dependencies has a value of the wrong type ({error}); "
            "check [project], [build-system] and [tool.poetry]"
        ) from error
    except ValueError as error:
        raise ProjectError(f"{PYPROJECT}: [tool.poetry]: {error}; correct it") from error


def read_pyproject(folder: Path) -> dict[str, Any]:
    """Parse a folder's pyproject.toml. The result is empty if there is none."""
    text = ""
    try:
        with contextlib.suppress(FileNotFoundError):
            text = read_text(folder / PYPROJECT)
        return parse_toml(text)
    except TOMLDecodeError as error:
        raise ProjectError(f"cannot read {PYPROJECT}: {error}{_syntax_hint(text, str(error))}") from error
    except (OSError, ValueError) as error:
        raise ProjectError(f"cannot read {PYPROJECT}: {getattr(error, 'strerror', error)}") from error


def _syntax_hint(text: str, error: str) -> str:
    """Return a hint to append to the TOML syntax ``error``.

    The hint names a common cause, such as a curly quote or an unquoted version, or else quotes the faulty line.
    """
    place = re.search(r"at line ([0-9]+), column ([0-9]+)", error)
    if place is None:
        return ""
    line = text.split("\n")[int(place[1]) - 1]
    character = line[int(place[2]) - 1 :][:1]
    if not character.isascii():
        return f"; it has a {unicodedata.name(character, ascii(character)).lower()} there, so type that part again"
    if re.search(r"[=\[,]\s*([<>]=?[0-9]|[0-9]+\.[0-9]+\.[0-9*]|nightly)", re.sub(r'"[^"]*"', '""', line)):
        return '; versions need quotes, as in "2.4.1"'
    return f"; correct {excerpt(line.strip())}"


def _project(root: Path, pyproject: dict[str, Any]) -> Project:
    metadata, tools = pyproject.get("project", {}), pyproject.get("tool", {})
    poetry, uv = tools.get("poetry", {}), tools.get("uv", {})
    setup = read_setup_files(root)
    build_requirements = strings(pyproject.get("build-system", {}).get("requires", []))

    declined = uv.get("package") is False or poetry.get("package-mode") is False
    declined = declined or tools.get("pdm", {}).get("distribution") is False
    has_backend = "build-backend" in pyproject.get("build-system", {}) or (root / "setup.py").is_file()
    is_package = not declined and bool(metadata or setup.has_metadata or (has_backend and pyproject.keys() - {"tool"}))
    # pip and uv refuse to build a folder whose only build file is setup.cfg.
    has_build_file = bool(pyproject) or has_backend

    declared = read_dependencies(root, pyproject, setup)
    try:
        requires_python = SpecifierSet(declared.requires_python)
    except InvalidSpecifier:  # Ignore an invalid requires-python here, because the installer reports it later.
        requires_python = SpecifierSet()
    return Project(
        root=root,
        name=canonicalize_name(metadata.get("name", "")),
        pyproject=pyproject,
        is_package=is_package and has_build_file,
        surely_builds=has_backend or "build-system" in pyproject,
        build_requirements=build_requirements,
        builds_with_torch=setup.imports_torch or "torch" in map(leading_name, build_requirements),
        required=declared.required or Declared([], PYPROJECT),
        optional=declared.optional,
        unknown_extras_in=declared.unknown_extras_in,
        likely_extras=[*declared.optional, *(setup.keys if declared.unknown_extras_in else ())],
        other_groups=_other_groups(tools),
        uv_sources=set(map(canonicalize_name, uv.get("sources", {}))),
        main_file=next((name for name in _MAIN_FILES if (root / name).is_file()), None),
        requires_python=requires_python,
        setup_strings=setup.strings,
    )


def _other_groups(tools: dict[str, Any]) -> dict[str, list[str]]:
    poetry = tools.get("poetry", {})
    groups = {name: poetry_lines(group.get("dependencies", {})) for name, group in poetry.get("group", {}).items()}
    groups |= {name: strings(lines) for name, lines in tools.get("pdm", {}).get("dev-dependencies", {}).items()}
    dev = poetry_lines(poetry.get("dev-dependencies", {}))
    dev += [line for tool in ("uv", "rye") for line in strings(tools.get(tool, {}).get("dev-dependencies", []))]
    if dev:
        groups["dev"] = groups.get("dev", []) + dev
    for name, environment in tools.get("hatch", {}).get("envs", {}).items():
        lines = [line for key in ("dependencies", "extra-dependencies") for line in strings(environment.get(key, []))]
        lines += [f"-e .[{extra}]" for extra in strings(environment.get("features", []))]
        # Drop lines that have a placeholder such as {root:uri}, since only Hatch can expand it.
        if lines := [line for line in lines if "{" not in line]:
            groups.setdefault(name.removeprefix("hatch-"), lines)
    return groups
