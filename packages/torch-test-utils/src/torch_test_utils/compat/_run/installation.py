"""Decides what goes into a cell's environment, from the project, its table and the command line."""

from __future__ import annotations

import hashlib
import os
import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from packaging.specifiers import SpecifierSet

from ..._common.project import Project
from ..._common.requirement_lines import TORCH_PACKAGES, flattened, local_path, option_of, requirement_of
from ..._common.text import shown
from .._envs.environment import Recipe
from .._envs.own_wheel import own_files
from .._envs.venv import Installer
from .._project.settings import Settings
from .sources import NATIVE_SUFFIXES, stamps

# Where projects list what their tests need. The first row of names that the project uses is taken.
_TEST_NAMES = (("test", "tests", "testing"), ("dev", "develop", "development"), ("default",))
_TEST_FILES = (
    *("requirements-{}.txt", "requirements_{}.txt", "requirements.{}.txt", "requirements/{}.txt"),
    *("{}-requirements.txt", "{}_requirements.txt", "{}/requirements.txt"),
)
_BROUGHT_BY_TORCH = re.compile(r"triton|nvidia-[\w-]+-cu[0-9]+")
_OWN_NAME = re.compile(r"torch[-_.]test[-_.]utils", re.IGNORECASE)
# An upper bound below pytest 8, which the plugin needs.
_OLD_PYTEST = re.compile(r"(==|~=|<=?)[0-7](?![0-9])|<8(\.0)*(?![0-9.])")
_BUILD_FILES = re.compile(r"(.*/)?setup\.(py|cfg)|.+/pyproject\.toml|uv\.toml|.*(requirements|constraints).*\.(txt|in)")
# Tables of pyproject.toml that change often and that no build reads.
_NOT_BUILD = ("torch-compat", "torch-api", "pytest", "coverage", "mypy", "ruff")


@dataclass(frozen=True)
class Needs:
    """What the tests need beside the project's own dependencies."""

    extras: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    requirements: tuple[str, ...] = ()


@dataclass
class Installation:
    project: Project
    settings: Settings
    installer: Installer
    added: Sequence[str] = ()
    """Requirement lines from the command line."""
    outputs: Sequence[Path] = ()
    """Folders that torch-compat writes to, which are no part of the project."""

    @cached_property
    def needs(self) -> Needs:
        given = (self.settings.extras, self.settings.groups, self.settings.requirements)
        if any(value is not None for value in given):
            return Needs(*(value or () for value in given))
        return _usual_needs(self.project)

    @property
    def installs_project(self) -> bool:
        return self.project.is_package and self.settings.install is not False

    def description(self) -> str:
        """Say what is installed beside torch and pytest."""
        parts = ["the project"] if self.installs_project else ["its dependencies"] * bool(self.project.required.lines)
        parts += [f"extra {name}" for name in self.needs.extras] + [f"group {name}" for name in self.needs.groups]
        parts += [line.removeprefix("-r ") for line in (*self._main_file(), *self.needs.requirements, *self.added)]
        return ", ".join(parts) or "nothing else"

    def recipes(self, torch: str, python: str) -> list[Recipe]:
        """List the ways to make the environment. The second, if there is one, is for when the first fails."""
        choices = [self.installs_project]
        if self.installs_project and not self.project.surely_builds and not self.settings.install:
            choices.append(False)
        return [self._recipe(torch, python, with_project) for with_project in choices]

    def loosened_pins(self, torch: str) -> list[str]:
        """List the requirement lines whose versions are ignored, because they would hold torch or pytest in place."""
        lines = self._lines(torch, self.installs_project)
        return [line.split(" --")[0].strip() for line in lines if _loosened(line) not in (line, None)]

    def key(self, recipe: Recipe) -> str:
        """Return a digest of everything that decides what an environment holds."""
        root = self.project.root
        tools = {
            name: table for name, table in self.project.pyproject.get("tool", {}).items() if name not in _NOT_BUILD
        }
        native = {name: stamp for name, stamp in self._stamps.items() if name.endswith(NATIVE_SUFFIXES)}
        if native and recipe.build_requirements is not None:
            return secrets.token_hex()  # all environments build into the project's folder, each for its own torch
        inputs = {name: stamp for name, stamp in self._stamps.items() if _BUILD_FILES.fullmatch(name)}
        # An editable install follows its folder. Any other is a copy, which goes stale.
        paths = [found[0] for word in recipe.arguments if word[0] != "-" and (found := local_path(word, root))]
        copies = [stamps(path, self.outputs) if path.is_dir() else path.stat().st_mtime_ns for path in paths]
        variables = {name: value for name, value in sorted(os.environ.items()) if _is_installer_setting(name)}
        recipe = replace(recipe, installer=replace(recipe.installer, uv=recipe.installer.name, cache=None))
        parts = (recipe, root, self.project.pyproject | {"tool": tools}, native, inputs, copies, variables)
        return hashlib.sha256(ascii((parts, self._own_digest)).encode()).hexdigest()

    @cached_property
    def _stamps(self) -> dict[str, str]:
        return stamps(self.project.root, self.outputs)

    @cached_property
    def _own_digest(self) -> str:
        return hashlib.sha256(b"\0".join(own_files().values())).hexdigest()

    def _main_file(self) -> list[str]:
        """A project that declares no dependencies has them in its requirements file, unless the table names others."""
        project = self.project
        lines = project.required.lines
        if project.required.file in ("setup.py", "setup.cfg"):  # which often list less than the requirements file
            declares = self.installs_project and any(map(_is_torch, (*lines, *project.setup_strings)))
        else:
            declares = bool(lines)
        names_files = any(option_of(line)[0] == "r" for line in self.settings.requirements or ())
        return [f"-r {project.main_file}"] if project.main_file and not (declares or names_files) else []

    def _named(self, with_project: bool) -> Needs:
        """Pick the extras and groups that the installer gets by name. The others go line by line, less their pins."""
        project = self.project

        def is_usable(lines: list[str]) -> bool:
            lines = flattened(lines, project.root)
            # uv finds a package's source only through the name of the extra or group, and would ask the index instead.
            names = {found.name for found in map(requirement_of, lines) if found} - set(TORCH_PACKAGES)
            return bool(names & project.uv_sources) or all(_loosened(line) == line for line in lines)

        extras, groups = project.extras or {}, project.standard_groups
        return Needs(
            tuple(name for name in self.needs.extras if with_project and is_usable(extras.get(name, []))),
            tuple(name for name in self.needs.groups if name in groups and is_usable(groups[name])),
        )

    def _lines(self, torch: str, with_project: bool) -> list[str]:
        project, named = self.project, self._named(with_project)
        lines = [] if with_project else list(project.required.lines)
        for name in self.needs.extras:
            lines += [] if name in named.extras else (project.extras or {}).get(name, [])
        for name in self.needs.groups:
            lines += (project.other_groups if name in named.groups else project.groups).get(name, [])
        lines += [*self._main_file(), *self.needs.requirements, *self.added]
        lines += self.settings.requirements_for(torch)
        return flattened(lines, project.root)

    def _recipe(self, torch: str, python: str, with_project: bool) -> Recipe:
        project, root, named = self.project, self.project.root, self._named(with_project)
        extras, lines, arguments = list(named.extras), [], []
        for line in filter(None, map(_loosened, self._lines(torch, with_project))):
            path, its_extras = local_path(line, root) or (None, [])
            if path is None:
                lines.append(line)
            elif path == root and with_project:
                extras += its_extras
            else:
                # uv rebuilds a folder that the command line names, but may reuse an old build for a line in a file.
                arguments.append(("--editable=" if option_of(line)[0] else "") + _target(path, root, its_extras))
        if with_project:
            arguments.append(f"--editable={_target(root, root, extras)}")
        arguments += [f"--group={name}" for name in named.groups]
        if self.installer.uv:
            # Such a source is an index of one CUDA version, which has only a few torch releases.
            arguments += [f"--no-sources-package={name}" for name in TORCH_PACKAGES if name in project.uv_sources]
        build = tuple(line for line in project.build_requirements if not _is_torch(line))
        return Recipe(
            self.installer,
            python,
            tuple(arguments),
            tuple(lines),
            build_requirements=build if with_project and project.builds_with_torch else None,
            overrides_own_package=bool(
                _OWN_NAME.search(repr((project.pyproject, project.required, project.setup_strings)))
            ),
        )


def _usual_needs(project: Project) -> Needs:
    """Find the extras, groups and requirements files that have the usual names."""
    for names in _TEST_NAMES:
        files = [pattern.format(name) for name in names for pattern in _TEST_FILES]
        found = Needs(
            tuple(name for name in names if name in project.likely_extras),
            tuple(name for name in names if name in project.groups),
            tuple(f"-r {file}" for file in files if (project.root / file).is_file()),
        )
        if found != Needs():
            return found
    return Needs()


def _loosened(line: str) -> str | None:
    """Free a line from a pin that suits only one torch. Return None for a line that the environment supplies itself."""
    requirement = requirement_of(line)
    if requirement is None:
        is_own_package = _OWN_NAME.search(line.rstrip("/").rpartition("/")[2]) and option_of(line)[0] in ("", "e")
        return None if is_own_package else line
    if _OWN_NAME.fullmatch(requirement.name):
        return "torch-test-utils[plot]" if "plot" in requirement.extras else None
    pins = [clause.version for clause in requirement.specifier if clause.operator in ("==", "===", "~=")]
    if pins and _BROUGHT_BY_TORCH.fullmatch(requirement.name):
        return None
    holds_torch = requirement.name in TORCH_PACKAGES and (pins or requirement.url)
    holds_pytest = requirement.name == "pytest" and _OLD_PYTEST.search(str(requirement.specifier))
    if not (holds_torch or holds_pytest):
        return line
    requirement.specifier, requirement.url = SpecifierSet(), None
    return str(requirement)


def _is_torch(line: str) -> bool:
    requirement = requirement_of(line)
    return requirement is not None and requirement.name == "torch"


def _is_installer_setting(variable: str) -> bool:
    return variable.startswith(("UV_", "PIP_")) and not variable.endswith(("_CACHE_DIR", "_RECURSION_DEPTH"))


def _target(path: Path, root: Path, extras: Iterable[str]) -> str:
    """Spell a path for an installer. It is relative where it can be, since pip misreads brackets in a folder's name."""
    names = ",".join(dict.fromkeys(extras))
    spelled = f"./{shown(path, root)}" if root in path.parents else shown(path, root)
    return f"{spelled}[{names}]" if names else spelled
