"""What a project declares, whichever of the usual forms it has: pyproject.toml, Poetry, setup.py or only files."""

from __future__ import annotations

import contextlib
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from ..._core.files import TOMLDecodeError, parse_toml, read_text
from ..._core.versions import Release, Specifier, dotted
from .._errors import CommandError
from .poetry import pep_440, poetry_lines
from .requirement_lines import flattened, requirement_of
from .setup_files import read_setup_files

PYPROJECT = "pyproject.toml"
_MAIN_FILES = ("requirements.txt", "requirements/base.txt", "requirements/main.txt", "requirements/requirements.txt")


@dataclass(frozen=True)
class Project:
    root: Path
    pyproject: dict[str, Any]
    """Empty if there is no such file."""
    is_package: bool
    """Whether an installer can be asked to build the project."""
    surely_builds: bool
    """False for a ``[project]`` table with no build system, which applications use only to list their dependencies."""
    build_requirements: list[str]
    builds_with_torch: bool
    """Whether the build imports torch, as that of a C++ extension does."""
    dependencies: list[str]
    """The requirement lines to install when the project itself is not installed."""
    extras: dict[str, list[str]] | None
    """The lines of each extra, as far as they can be read. None if setup.py computes the extras."""
    likely_extras: list[str]
    """The names of the extras, or a guess at them if they are computed."""
    standard_groups: dict[str, list[str]]
    """The lines of each group in ``[dependency-groups]``, which installers can read themselves."""
    other_groups: dict[str, list[str]]
    """The lines of each group that is written in the form of Poetry, PDM, Rye or uv, or as a Hatch environment."""
    uv_sources: set[str]
    """The packages that ``[tool.uv.sources]`` takes from somewhere other than the index."""
    main_file: str | None
    """The requirements file that lists the project's dependencies, if there is one."""
    requires_python: SpecifierSet
    setup_requirements: list[str]

    @property
    def groups(self) -> dict[str, list[str]]:
        names = self.standard_groups | self.other_groups
        return {name: self.standard_groups.get(name, []) + self.other_groups.get(name, []) for name in names}

    def declared_torch(self) -> Specifier | None:
        """Return the torch versions that the project asks for, itself or through torchvision. None if it does not."""
        if (torch := self.declared("torch")) is not None:
            return torch
        vision = self.declared("torchvision")
        return vision and Specifier(tuple(_torch_clause(sign, release) for sign, release in vision.clauses))

    def declared(self, package: str) -> Specifier | None:
        """Return the versions of a package that the project asks for, or None if it does not mention the package."""
        main = [*self.dependencies, *self.setup_requirements]
        optional = [line for lines in (*(self.extras or {}).values(), *self.groups.values()) for line in lines]
        # A setup.py often reads its dependencies from the requirements file, and names a bare "torch" as a keyword.
        in_file = flattened([f"-r {self.main_file}"], self.root) if self.main_file else []
        ranges = [found for lines in (main, in_file, optional) if (found := _range(package, lines)) is not None]
        return next((found for found in ranges if found.clauses), ranges[0] if ranges else None)


def read_project(root: Path) -> Project:
    text = ""
    try:
        with contextlib.suppress(FileNotFoundError):
            text = read_text(root / PYPROJECT)
        pyproject = parse_toml(text)
    except TOMLDecodeError as error:
        raise CommandError(f"cannot read {PYPROJECT}: {error}{_syntax_hint(text, str(error))}") from error
    except (OSError, ValueError) as error:
        raise CommandError(f"cannot read {PYPROJECT}: {getattr(error, 'strerror', error)}") from error
    try:
        return _project(root, pyproject)
    except (AttributeError, TypeError) as error:
        raise CommandError(
            f"{PYPROJECT}: a table that lists dependencies has a value of the wrong type ({error}); "
            "check [project], [build-system], [dependency-groups] and [tool.poetry]"
        ) from error


def _syntax_hint(text: str, error: str) -> str:
    """Name the usual causes of a TOML error, such as a curly quote, and show the line."""
    place = re.search(r"at line ([0-9]+), column ([0-9]+)", error)
    if place is None:
        return ""
    line = text.split("\n")[int(place[1]) - 1]
    character = line[int(place[2]) - 1 :][:1]
    if not character.isascii():
        return f"; it has a {unicodedata.name(character, ascii(character)).lower()} there, so type that part again"
    if re.search(r"[=\[,]\s*([<>]=?[0-9]|[0-9]+\.[0-9]+\.[0-9*]|nightly)", re.sub(r'"[^"]*"', '""', line)):
        return '; versions need quotes, as in "2.4.1"'
    return f"; correct {line.strip()!r:.80}"


def _project(root: Path, pyproject: dict[str, Any]) -> Project:
    metadata, tools = pyproject.get("project", {}), pyproject.get("tool", {})
    poetry, uv = tools.get("poetry", {}), tools.get("uv", {})
    setup = read_setup_files(root)
    build_requirements = _strings(pyproject.get("build-system", {}).get("requires", []))

    declined = uv.get("package") is False or poetry.get("package-mode") is False
    declined = declined or tools.get("pdm", {}).get("distribution") is False
    has_backend = "build-backend" in pyproject.get("build-system", {}) or (root / "setup.py").is_file()
    is_package = not declined and bool(metadata or setup.has_metadata or (has_backend and pyproject.keys() - {"tool"}))
    has_build_file = bool(pyproject) or has_backend  # an installer refuses a folder with nothing but a setup.cfg

    poetry_table = poetry.get("dependencies", {})
    extras = {name: _strings(lines) for name, lines in metadata.get("optional-dependencies", {}).items()}
    for name, wanted in poetry.get("extras", {}).items():
        names = set(map(canonicalize_name, wanted))
        chosen = {key: value for key, value in poetry_table.items() if canonicalize_name(key) in names}
        extras[name] = poetry_lines(chosen, optional=True)
    extras |= {name: lines for name, lines in (setup.extras or {}).items() if name not in extras}
    dynamic = tools.get("setuptools", {}).get("dynamic", {})
    extras |= {name: _file_lines(value) for name, value in dynamic.get("optional-dependencies", {}).items()}
    computed = "optional-dependencies" in metadata.get("dynamic", []) and not extras
    unknown_extras = computed or (setup.extras is None and not metadata.get("optional-dependencies"))

    dependencies = _strings(metadata.get("dependencies", [])) or poetry_lines(poetry_table)
    dependencies += flattened(_file_lines(dynamic.get("dependencies", {})), root)
    try:
        python = metadata.get("requires-python") or setup.requires_python or pep_440(poetry_table.get("python", ""))
        requires_python = SpecifierSet(python)
    except InvalidSpecifier:  # the installer will name the fault
        requires_python = SpecifierSet()
    return Project(
        root=root,
        pyproject=pyproject,
        is_package=is_package and has_build_file,
        surely_builds=has_backend or "build-system" in pyproject,
        build_requirements=build_requirements,
        builds_with_torch=setup.imports_torch or _range("torch", build_requirements) is not None,
        dependencies=dependencies,
        extras=None if unknown_extras else extras,
        likely_extras=[*extras, *(setup.keys if unknown_extras else ())],
        standard_groups=_standard_groups(pyproject.get("dependency-groups", {})),
        other_groups=_other_groups(tools),
        uv_sources=set(map(canonicalize_name, uv.get("sources", {}))),
        main_file=next((name for name in _MAIN_FILES if (root / name).is_file()), None),
        requires_python=requires_python,
        setup_requirements=setup.requirements,
    )


def _standard_groups(table: dict[str, Any]) -> dict[str, list[str]]:
    """List the lines of each group that has any, with those of the groups that it includes."""
    spellings = {canonicalize_name(name): name for name in table}
    groups: dict[str, list[str]] = {}
    for name in table:
        included = [name]
        for group in included:  # which grows as it is read
            for item in table[group]:
                if isinstance(item, str):
                    groups.setdefault(name, []).append(item)
                elif (other := spellings.get(canonicalize_name(item.get("include-group", "")))) not in (
                    None,
                    *included,
                ):
                    included.append(str(other))
    return groups


def _other_groups(tools: dict[str, Any]) -> dict[str, list[str]]:
    poetry = tools.get("poetry", {})
    groups = {name: poetry_lines(group.get("dependencies", {})) for name, group in poetry.get("group", {}).items()}
    groups |= {name: _strings(lines) for name, lines in tools.get("pdm", {}).get("dev-dependencies", {}).items()}
    dev = poetry_lines(poetry.get("dev-dependencies", {}))
    dev += [line for tool in ("uv", "rye") for line in _strings(tools.get(tool, {}).get("dev-dependencies", []))]
    if dev:
        groups["dev"] = groups.get("dev", []) + dev
    for name, environment in tools.get("hatch", {}).get("envs", {}).items():
        lines = [line for key in ("dependencies", "extra-dependencies") for line in _strings(environment.get(key, []))]
        lines += [f"-e .[{extra}]" for extra in _strings(environment.get("features", []))]
        # A field such as {root:uri} is for Hatch to fill in.
        if lines := [line for line in lines if "{" not in line]:
            groups.setdefault(name.removeprefix("hatch-"), lines)
    return groups


def _strings(value: object) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise TypeError(f"{value!r:.60} is not a list of strings")
    return list(value)


def _file_lines(directive: dict[str, Any]) -> list[str]:
    """Translate setuptools' ``{file = ...}``."""
    files = directive.get("file", [])
    return [f"-r {file}" for file in ([files] if isinstance(files, str) else files)]


def _torch_clause(sign: str, vision: Release) -> tuple[str, Release]:
    """Turn a limit on torchvision into one on torch: 0.14 goes with torch 1.13, 0.15 with 2.0, and so on.

    >>> _torch_clause(">=", (0, 10)), _torch_clause("==", (0, 19, 1)), _torch_clause("<", (1,))
    (('>=', (1, 9)), ('==', (2, 4, 1)), ('<', (3,)))
    """
    if vision[0] > 0 or len(vision) == 1:
        return sign, (3,) if vision[0] else (1,)
    return sign, (2, vision[1] - 15, *vision[2:]) if vision[1] >= 15 else (1, max(vision[1] - 1, 0), *vision[2:])


def _range(package: str, lines: Iterable[str]) -> Specifier | None:
    """Combine the lines that ask for a package on this machine, or else on any. Return None if there are none."""
    wanted = [found for found in map(requirement_of, lines) if found and found.name == package]
    here = [found for found in wanted if not found.marker or found.marker.evaluate({"extra": ""})]
    clauses = []
    for requirement in here or wanted[:1]:
        for clause in sorted(requirement.specifier, key=lambda clause: clause.operator, reverse=True):
            release = Version(clause.version.removesuffix(".*")).release[:3]
            # To pip, `>2.7` admits 2.7.1 and `<=2.7` does not. To a Specifier, 2.7 is the whole minor.
            if not clause.version.endswith(".*") and clause.operator not in (">=", "<", "~="):
                release = (*release, 0, 0)[:3]
            clauses.append(clause.operator[:2] + dotted(release))
    return Specifier.parse(",".join(dict.fromkeys(clauses)) or "*") if wanted else None
