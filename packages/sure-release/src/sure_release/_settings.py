"""Reads and validates the table `[tool.sure-release]` of pyproject.toml."""

import difflib
import re
import shlex
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ._errors import ReleaseError
from ._files import table
from ._history import Commit
from .scheme import Stamp

TABLE = "tool.sure-release"
CHECKS = ("api", "contents", "install", "metadata", "public-version", "submodules")
PLACEHOLDER = re.compile(r"\{(\w+)\}")
_COMMAND_PLACEHOLDERS = ("name", "version", "folder", "wheel", "sdist", "previous", "tool_python")


@dataclass(frozen=True)
class ExtraCheck:
    """One entry of the setting `extra-checks`."""

    run: str
    """The command, with placeholders such as `{wheel}`."""
    wheels: str = "*"
    """A glob pattern. The command runs only for the wheels whose file names match it."""

    @property
    def reads_wheel_file(self) -> bool:
        return "{wheel}" in self.run


@dataclass(frozen=True)
class Settings:
    """The settings of one package. Each field is a key of `[tool.sure-release]`, where it is spelled with hyphens."""

    version: str = "project"
    leading_number: int = 1
    version_file: str | None = None
    tag: str | None = None
    changelog: str | None = None
    require_changelog: bool = False
    extra_paths: Collection[str] = ()
    build_isolation: bool = True
    skip_checks: Collection[str] = ()
    extra_checks: Collection[ExtraCheck] = ()
    check_requirements: Collection[str] = ()
    not_shipped: Collection[str] = ()

    @property
    def by_commit_time(self) -> bool:
        return self.version == "commit-time"

    def stamp(self, commit: Commit, *, dirty: bool = False) -> Stamp:
        return Stamp.of(commit.time, commit.hash, dirty=dirty, leading_number=self.leading_number)

    @property
    def new_version(self) -> str:
        """The advice that error messages give when the package's version is already taken."""
        if self.by_commit_time:
            return "Make a new commit (`git commit --allow-empty` will do) and release that."
        return "Give the package a new version, commit, and release that."


@dataclass(frozen=True)
class ProjectSettings:
    file: str
    folders: list[str] | None
    """The glob patterns in the setting `packages`, or None if it is not set."""
    shared: Settings
    by_package: Mapping[str, Settings] = field(default_factory=dict)

    def of(self, package: str) -> Settings:
        return self.by_package.get(package, self.shared)


def _is_path(value: Any) -> bool:
    if not isinstance(value, str):
        return False
    return bool(value) and "\\" not in value and not value.startswith("/") and ".." not in PurePosixPath(value).parts


def _is_tag_pattern(value: Any) -> bool:
    shape = r"(?![-./])(?!.*(\.\.|//|/\.|[./]$|\.lock$))([\w@=+./-]|\{name\}|\{version\})+"
    return isinstance(value, str) and value.count("{version}") == 1 and re.fullmatch(shape, value) is not None


def _is_command(value: Any) -> bool:
    try:
        words = shlex.split(value) if isinstance(value, str) else []
    except ValueError:
        return False
    return bool(words) and set(PLACEHOLDER.findall(value)) <= set(_COMMAND_PLACEHOLDERS)


def _is_extra_check(value: Any) -> bool:
    if not isinstance(value, dict):
        return _is_command(value)
    return value.keys() == {"run", "wheels"} and _is_command(value["run"]) and isinstance(value["wheels"], str)


def _is_requirement(value: Any) -> bool:
    if not isinstance(value, str):
        return False
    try:
        Requirement(value)
    except InvalidRequirement:
        return False
    return True


def _list_of(is_item: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(is_item, value))


_FLAG = (lambda value: isinstance(value, bool), "true or false")
# Maps each setting to a function that validates its value, and a description of a valid value for the error message.
_KEYS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "version": (lambda value: value in ("project", "commit-time"), '"project" or "commit-time"'),
    "leading-number": (lambda value: type(value) is int and value >= 0, "a whole number without quotes, such as 2"),
    "version-file": (
        lambda value: _is_path(value) and value.endswith(".py"),
        'the path of a Python file inside the package\'s folder, such as "src/demo/_version.py"',
    ),
    "tag": (_is_tag_pattern, 'a tag name with {version} and perhaps {name} in it, such as "{name}-v{version}"'),
    "changelog": (_is_path, 'a path inside the project, such as "docs/changes.md"'),
    "require-changelog": _FLAG,
    "extra-paths": (_list_of(_is_path), 'a list of paths inside the project, such as ["common"]'),
    "build-isolation": _FLAG,
    "skip-checks": (_list_of(CHECKS.__contains__), f"a list with some of {', '.join(CHECKS)}"),
    "extra-checks": (
        _list_of(_is_extra_check),
        'a list of commands, such as ["python -m demo --help"]. They may use '
        + ", ".join(f"{{{name}}}" for name in _COMMAND_PLACEHOLDERS)
        + '. To check only some wheels, write a command as { run = "COMMAND", wheels = "*linux*" }',
    ),
    "check-requirements": (
        _list_of(_is_requirement),
        'a list of requirements, such as ["pytest"]',
    ),
    "not-shipped": (_list_of(_is_path), 'a list of patterns in the package\'s folder, such as ["demo/drafts/*"]'),
}
_PROJECT_KEYS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "packages": (lambda value: value and _list_of(_is_path)(value), 'a list of folders, such as ["packages/*"]'),
    "package": (
        lambda value: isinstance(value, dict) and all(isinstance(each, dict) for each in value.values()),
        f"one table for each package, headed [{TABLE}.package.NAME], or use `packages` for a list of folders",
    ),
}


def read_settings(pyproject: Mapping[str, Any], file: str) -> ProjectSettings:
    tools = table(pyproject, "tool")
    for misspelt in difflib.get_close_matches("sure-release", tools.keys() - {"sure-release"}, cutoff=0.85):
        raise ReleaseError(f"{file}: [tool.{misspelt}] would be ignored. Write [{TABLE}].")
    given = tools.get("sure-release", {})
    if not isinstance(given, dict):
        raise ReleaseError(f"{file}: {TABLE} is {given!r}. Write a table, headed [{TABLE}].")
    shared = _apply(Settings(), given, _KEYS | _PROJECT_KEYS, f"{file}: [{TABLE}]")
    by_package = {
        str(canonicalize_name(name)): _apply(shared, own, _KEYS, f"{file}: [{TABLE}.package.{name}]")
        for name, own in given.get("package", {}).items()
    }
    return ProjectSettings(file, given.get("packages"), shared, by_package)


def _apply(
    base: Settings, given: Mapping[str, Any], keys: Mapping[str, tuple[Callable[[Any], bool], str]], where: str
) -> Settings:
    for key, value in given.items():
        if key not in keys:
            close = difflib.get_close_matches(key, keys, n=1)
            remedy = f"Did you mean `{close[0]}`?" if close else f"Use one of {', '.join(sorted(keys))}."
            raise ReleaseError(f"{where} has the unknown key `{key}`. {remedy}")
        is_valid, expected = keys[key]
        if not is_valid(value):
            raise ReleaseError(f"{where} `{key}` is {value!r}. Write {expected}.")
    settings = replace(base, **{key.replace("-", "_"): value for key, value in given.items() if key in _KEYS})
    if "extra-checks" in given:
        checks = [ExtraCheck(**each) if isinstance(each, dict) else ExtraCheck(each) for each in given["extra-checks"]]
        settings = replace(settings, extra_checks=checks)
    for key in ("leading-number", "version-file"):
        if key in given and not settings.by_commit_time:
            raise ReleaseError(f'{where} `{key}` has no effect by itself. Add version = "commit-time", or remove it.')
    return settings
