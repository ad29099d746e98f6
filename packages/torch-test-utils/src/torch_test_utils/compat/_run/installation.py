"""Decides what to install beside torch, from the project, its ``[tool.torch-compat]`` and the command line."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from packaging.specifiers import SpecifierSet

from ..._common.project import Project
from ..._common.requirement_lines import TORCH_PACKAGES, flattened, leading_name, local_path, option_of, requirement_of
from ..._common.text import shown
from ..._core.sources import NATIVE_SUFFIXES, digest, stamp, stamps
from .._envs.environment import Recipe
from .._envs.own_wheel import own_files
from .._envs.uv_settings import TORCH_INDEX, filtered_settings
from .._envs.venv import Installer, Venv
from .._project.settings import Settings
from .discovery import package_to_name, setuptools_settings

# The usual names of the extras, dependency groups and requirements files that list test dependencies. The tuples are
# tried in order, and the first one with a name that the project uses wins.
_TEST_NAMES = (("test", "tests", "testing"), ("dev", "develop", "development"), ("default",))
_TEST_FILES = (
    *("requirements-{}.txt", "requirements_{}.txt", "requirements.{}.txt", "requirements/{}.txt"),
    *("{}-requirements.txt", "{}_requirements.txt", "{}/requirements.txt"),
)
_BROUGHT_BY_TORCH = re.compile(r"(pytorch-)?triton|nvidia-[\w-]+-cu[0-9]+")
_OWN_NAME = re.compile(r"torch[-_.]test[-_.]utils", re.IGNORECASE)
# Matches a version limit that excludes pytest 8. Our plugin needs pytest 8 or later.
_OLD_PYTEST = re.compile(r"(==|~=|<=?)[0-7](?![0-9])|<8(\.0)*(?![0-9.])")
_BUILD_FILES = re.compile(r"(.*/)?setup\.(py|cfg)|.+/pyproject\.toml|uv\.toml|.*(requirements|constraints).*\.(txt|in)")
_COMPILER_VARIABLES = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "CUDA_HOME", "TORCH_CUDA_ARCH_LIST")
# These [tool.*] tables of pyproject.toml do not affect a build, so editing them must not force a reinstall.
_NOT_BUILD = ("torch-compat", "torch-api", "pytest", "coverage", "mypy", "ruff")


@dataclass(frozen=True)
class Needs:
    """The extras, dependency groups and requirement lines that the tests need, on top of the project's dependencies."""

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
    """The folders that torch-compat writes to. They are ignored when we look for changes in the project's files."""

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
        """Return a phrase for the user that lists what is installed in addition to torch and pytest."""
        parts = ["the project"] if self.installs_project else ["its dependencies"] * bool(self.project.required.lines)
        parts += [f"extra {name}" for name in self.needs.extras] + [f"group {name}" for name in self.needs.groups]
        parts += [line.removeprefix("-r ") for line in (*self._main_file(), *self.needs.requirements, *self.added)]
        return ", ".join(parts) or "nothing else"

    def recipes(self, torch: str, python: str) -> list[Recipe]:
        """Return the recipes to try in order when creating the environment for ``torch`` and ``python``.

        A project without a build system gets a second recipe, which installs only its dependencies.
        """
        choices = [self.installs_project]
        if self.installs_project and not self.project.surely_builds and not self.settings.install:
            choices.append(False)
        return [self._recipe(torch, python, with_project) for with_project in choices]

    def loosened_pins(self, torch: str) -> list[str]:
        """List the requirement lines whose version pins we drop, because they conflict with the torch or pytest that we
        need.
        """
        lines = self._lines(torch, self.installs_project)
        return [line.split(" --")[0].strip() for line in lines if _loosened(line) not in (line, None)]

    def key(self, recipe: Recipe) -> str:
        """Return a hash of everything that decides what ``recipe`` installs.

        If it is unchanged, the environment can be reused.
        """
        root = self.project.root
        tools = {
            name: table for name, table in self.project.pyproject.get("tool", {}).items() if name not in _NOT_BUILD
        }
        inputs = {name: text for name, text in self.stamps().items() if _is_build_input(name)}
        compilers = _COMPILER_VARIABLES if recipe.is_compiled else ()
        variables = sorted(
            item for item in os.environ.items() if _is_installer_setting(item[0]) or item[0] in compilers
        )
        recipe = replace(recipe, installer=replace(recipe.installer, uv="", cache=None), setuptools_settings="")
        parts = (recipe, root, self.project.pyproject | {"tool": tools}, inputs, variables, self._own_digest)
        return digest(ascii(parts).encode())

    def stamps(self) -> dict[str, str]:
        """Return the current fingerprint of each of the project's files, by relative path."""
        return stamps(self.project.root, self.outputs)

    def local_dependencies(self, venv: Venv) -> dict[Path, bool]:
        """Map the path of each package that ``venv`` installed from a local folder or archive to whether it is
        editable.
        """
        found = {}
        for package in metadata.distributions(path=[str(venv.site_packages)]):
            record = json.loads(package.read_text("direct_url.json") or "{}")
            url = urlsplit(record.get("url", ""))
            if url.scheme == "file" and not _OWN_NAME.fullmatch(package.name):
                found[Path(url2pathname(url.path)).resolve()] = record.get("dir_info", {}).get("editable", False)
        if found.get(self.project.root):
            del found[self.project.root]
        # Leave out paths inside our temporary copy of the project, since they only mirror the project's own files.
        return {path: found[path] for path in sorted(found) if not path.is_relative_to(venv.folder.resolve())}

    def built_from(self, path: Path, is_editable: bool = False) -> str:
        """Return a hash of the file or folder at ``path``, such as a local dependency, to detect changes to it.

        If ``is_editable``, only build files and native sources are hashed, because editing Python files needs no
        reinstall.
        """
        if not path.is_dir():
            return stamp(path) if path.exists() else ""
        files = stamps(path, self.outputs).items()
        wanted = [item for item in files if not is_editable or _is_build_input(item[0]) or item[0] == "pyproject.toml"]
        return digest(ascii(wanted).encode())

    @cached_property
    def _own_digest(self) -> str:
        return digest(b"\0".join(own_files().values()))

    def _main_file(self) -> list[str]:
        """Return the ``-r FILE`` line for the project's main requirements file, if that file is needed.

        It is needed if the project declares no dependencies, unless ``[tool.torch-compat]`` names other requirements
        files.
        """
        project = self.project
        lines = project.required.lines
        # A setup.py or setup.cfg often lists only some of the dependencies. Trust it only if it mentions torch.
        if project.required.file in ("setup.py", "setup.cfg"):
            declares = self.installs_project and any(map(_is_torch, (*lines, *project.setup_strings)))
        else:
            declares = bool(lines)
        names_files = any(option_of(line)[0] == "r" for line in self.settings.requirements or ())
        return [f"-r {project.main_file}"] if project.main_file and not (declares or names_files) else []

    def _named(self, with_project: bool) -> Needs:
        """Return the extras and dependency groups that we pass to uv by name, as in ``.[test]`` or ``--group``.

        The others contain pins that fit only one torch version. We pass their requirement lines one by one instead, so
        that we can remove those pins.
        """
        project = self.project

        def is_usable(lines: list[str]) -> bool:
            lines = flattened(lines, project.root)
            # A list that has a package from [tool.uv.sources] must be passed by name, even if it has pins. uv ignores
            # those sources for separate requirement lines, and would look for the package on the index.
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
                # Pass a local folder on the command line, where uv always rebuilds it. In a requirements file, uv might
                # reuse an outdated build.
                arguments.append(("--editable=" if option_of(line)[0] else "") + _target(path, root, its_extras))
        if with_project:
            arguments.append(f"--editable={_target(root, root, extras)}")
        arguments += [f"--group=pyproject.toml:{name}" for name in named.groups]
        # Ignore [tool.uv.sources] for torch, torchvision and torchaudio. It usually points to the index for one CUDA
        # version, which has only a few torch releases.
        arguments += [f"--no-sources-package={name}" for name in TORCH_PACKAGES if name in project.uv_sources]
        arguments += [f"--refresh-package={name}" for name in self._named_local_packages(lines)]
        build = tuple(line for line in project.build_requirements if not _is_torch(line))
        return Recipe(
            self.installer,
            python,
            tuple(arguments),
            tuple(lines),
            has_project=with_project,
            is_compiled=with_project and (project.builds_with_torch or _has_extensions(project)),
            build_requirements=build if with_project and project.builds_with_torch else None,
            overrides_own_package=bool(
                _OWN_NAME.search(repr((project.pyproject, project.required, project.setup_strings)))
            ),
            variables=self.settings.env_for(torch),
            uv_settings=filtered_settings(root, _holds_back),
            setuptools_settings=setuptools_settings(self.package_to_name) if self.package_to_name else "",
        )

    @cached_property
    def package_to_name(self) -> str | None:
        return package_to_name(self.project, self.outputs) if self.installs_project else None

    def _named_local_packages(self, lines: list[str]) -> list[str]:
        """List the packages that are required by name but come from a local folder, as in ``helper @ file:///...``.

        We pass them to ``--refresh-package``. Otherwise uv would reuse its cached build after their code has changed.
        """
        project = self.project
        sources = project.pyproject.get("tool", {}).get("uv", {}).get("sources", {})
        names = [
            name for name, source in sources.items() if "'path':" in repr(source) or "'workspace':" in repr(source)
        ]
        declared = [*project.required.lines, *(line for each in (project.extras or {}).values() for line in each)]
        declared += [line for each in project.groups.values() for line in each]
        found = filter(None, map(requirement_of, [*lines, *declared]))
        return sorted({*names, *(each.name for each in found if each.url and not re.match(r"https?:|git\+", each.url))})


def _has_extensions(project: Project) -> bool:
    script = project.root / "setup.py"
    in_script = script.is_file() and re.search(rb"\b(ext_modules|rust_extensions)\b", script.read_bytes())
    return bool(in_script) or "ext-modules" in project.pyproject.get("tool", {}).get("setuptools", {})


def _usual_needs(project: Project) -> Needs:
    """Guess the test dependencies of ``project``: the extras, groups and requirements files named "test", "dev" and so
    on.
    """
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
    """Remove from the requirement ``line`` any pin that conflicts with the torch or pytest that we install.

    For example, ``torchvision==0.19`` becomes ``torchvision``. Return None to drop the whole line, as for a pin of
    triton (which torch brings itself), PyTorch's index, or torch-test-utils.
    """
    requirement = requirement_of(line)
    if requirement is None:
        if line.startswith(("-i", "--index-url", "--extra-index-url")) and TORCH_INDEX.search(line):
            return None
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


def _holds_back(line: str) -> bool:
    """Tell whether this uv constraint or override could block installing the torch under test or our pytest plugin."""
    name = leading_name(line) or ""
    return name in TORCH_PACKAGES or bool(_BROUGHT_BY_TORCH.fullmatch(name)) or _loosened(line) != line


def _is_build_input(name: str) -> bool:
    return name.endswith(NATIVE_SUFFIXES) or bool(_BUILD_FILES.fullmatch(name))


def _is_torch(line: str) -> bool:
    requirement = requirement_of(line)
    return requirement is not None and requirement.name == "torch"


def _is_installer_setting(variable: str) -> bool:
    return variable.startswith(("UV_", "PIP_")) and not variable.endswith(("_CACHE_DIR", "_RECURSION_DEPTH"))


def _target(path: Path, root: Path, extras: Iterable[str]) -> str:
    """Format ``path`` and ``extras`` as an argument for uv, such as ``./helper[test]``.

    A path inside ``root`` is made relative, so that it also works when uv runs in a copy of the project.
    """
    names = ",".join(dict.fromkeys(extras))
    spelled = f"./{shown(path, root)}" if root in path.parents else shown(path, root)
    return f"{spelled}[{names}]" if names else spelled
