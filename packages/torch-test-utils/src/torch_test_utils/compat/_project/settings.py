"""Reads ``[tool.torch-compat]`` from pyproject.toml into `Settings`. Errors name the key and say how to fix it."""

from __future__ import annotations

import contextlib
import json
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from packaging.utils import canonicalize_name

from ..._common.files import read_toml
from ..._common.project import PYPROJECT, Project
from ..._common.releases import latest_release, python_name, torch_names
from ..._common.requirement_lines import local_path, option_of, requirement_of
from ..._common.secrets import excerpt
from ..._common.text import closest, suggestion
from ..._common.versions import NUMBER_TRAP, Specifier
from .._errors import CommandError

TABLE = "tool.torch-compat"
_KEYS = ("torch", "python", "extras", "groups", "requirements", "pytest-args", "env", "install", "per-torch")
_PER_TORCH_KEYS = ("python", "requirements", "pytest-args", "env")
_EXAMPLES = {
    "torch": '["2.4", "2.10"]',
    "python": '["3.11"]',
    "extras": '["test"]',
    "groups": '["test"]',
    "requirements": '["numpy", "-r requirements-test.txt"]',
    "pytest-args": '["-m", "not slow"]',
}

_T = TypeVar("_T")


@dataclass(frozen=True)
class PerTorch:
    """One ``[tool.torch-compat.per-torch."RANGE"]`` table: extra settings for the torch releases in that range."""

    torch: Specifier
    python: tuple[str, ...]
    requirements: tuple[str, ...]
    pytest_args: tuple[str, ...]
    env: Mapping[str, str]


@dataclass(frozen=True)
class Settings:
    """The values in ``[tool.torch-compat]``. An empty tuple or None means that the key was not given."""

    torch: tuple[str, ...] = ()
    python: tuple[str, ...] = ()
    extras: tuple[str, ...] | None = None
    groups: tuple[str, ...] | None = None
    requirements: tuple[str, ...] | None = None
    pytest_args: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    install: bool | None = None
    per_torch: tuple[PerTorch, ...] = ()

    def for_torch(self, torch: str) -> list[PerTorch]:
        return [entry for entry in self.per_torch if entry.torch.matches(latest_release(torch))]

    def pythons_for(self, torch: str) -> tuple[str, ...]:
        """Return the Python versions on which to test the release ``torch``.

        The last matching ``per-torch`` table that sets ``python`` wins. If there is none, the top-level ``python`` key
        applies.
        """
        return next((entry.python for entry in reversed(self.for_torch(torch)) if entry.python), self.python)

    def requirements_for(self, torch: str) -> list[str]:
        """List the additional requirements from the ``per-torch`` tables that match the release ``torch``."""
        return [line for entry in self.for_torch(torch) for line in entry.requirements]

    def pytest_args_for(self, torch: str) -> list[str]:
        return [*self.pytest_args, *(word for entry in self.for_torch(torch) for word in entry.pytest_args)]

    def env_for(self, torch: str) -> dict[str, str]:
        """Return the ``env`` variables for the release ``torch``.

        A later ``per-torch`` table overrides an earlier one.
        """
        tables = [self.env, *(entry.env for entry in self.for_torch(torch))]
        return {name: value for table in tables for name, value in table.items()}


def read_settings(project: Project) -> Settings:
    values = _find_table(project)
    table = _Table(TABLE, values, _KEYS)
    install = values.get("install")
    if not isinstance(install, bool | None):
        table.refuse("install", f"{install!r} is neither true nor false; write install = false, without quotes")
    if install and not project.is_package:
        table.refuse("install", "the project has no [project] table or setup.py to install from; remove this key")
    extras = table.each("extras", lambda name: _known(name, project.extras, "extra", project.groups, "groups"))
    groups = table.each("groups", lambda name: _known(name, project.groups, "group", project.extras or (), "extras"))
    return Settings(
        torch=tuple(name for names in table.each("torch", torch_names, needs_one=True) for name in names),
        python=table.each("python", python_name, needs_one=True),
        extras=extras if "extras" in values else None,
        groups=groups if "groups" in values else None,
        requirements=table.requirements(project.root) if "requirements" in values else None,
        pytest_args=table.pytest_args(),
        env=table.env(),
        install=install,
        per_torch=_per_torch(table, project.root),
    )


def _find_table(project: Project) -> Any:
    tools = project.pyproject.get("tool", {})
    for prefix, names in (("tool.", tools), ("", project.pyproject), ("tools.", project.pyproject.get("tools", ()))):
        for name in names:
            if prefix + name != TABLE and re.sub(r"[\W_]", "", name.lower()) in ("torchcompat", "pytorchcompat"):
                raise CommandError(f"{PYPROJECT}: [{prefix}{name}] is not read; rename the table to [{TABLE}]")
    if not project.pyproject:
        _refuse_subfolder(project.root)
    return tools.get("torch-compat", {})


def _refuse_subfolder(folder: Path) -> None:
    """Raise an error if a parent of ``folder`` has ``[tool.torch-compat]`` in its pyproject.toml.

    The user has probably started the command in a subfolder of the project, where those settings would be silently
    ignored.
    """
    for child, parent in zip([folder, *folder.parents], folder.parents, strict=False):
        if (child / ".git").exists() or (child / "setup.py").exists():
            return
        with contextlib.suppress(OSError, ValueError, TypeError):
            if "torch-compat" in read_toml(parent / PYPROJECT).get("tool", {}):
                raise CommandError(f"[{TABLE}] is in {parent / PYPROJECT}; run the command in that folder")


class _Table:
    """Validates one table of pyproject.toml. Each method returns a checked value or raises CommandError."""

    def __init__(self, name: str, values: object, keys: tuple[str, ...]) -> None:
        if not isinstance(values, dict):
            raise CommandError(f"{PYPROJECT}: {name} is not a table; write [{name}] once, with its keys on lines below")
        self.name, self.values = name, values
        for key in values:
            if key in _KEYS and key not in keys:
                self.refuse(key, f"this key cannot differ by torch version; move it up, directly below [{TABLE}]")
            if key not in keys:
                self.refuse(key, f"unknown key{suggestion(key.lower(), keys)}; the keys are {', '.join(keys)}")

    def refuse(self, key: str, problem: str) -> NoReturn:
        raise CommandError(f"{PYPROJECT}: [{self.name}] {key}: {problem}")

    def each(self, key: str, convert: Callable[[str], _T], *, needs_one: bool = False) -> tuple[_T, ...]:
        """Apply ``convert`` to each string in the list at ``key``. A single string is treated as a list of one."""
        value = self.values.get(key, [])
        items = value if isinstance(value, list) else [value]
        if needs_one and key in self.values and not items:
            self.refuse(key, f"the list is empty; write {key} = {_EXAMPLES[key]}, or remove the key")
        for item in items:
            if isinstance(item, int | float) and not isinstance(item, bool):
                trap = f" ({NUMBER_TRAP})" if key in ("torch", "python") else ""
                self.refuse(key, f'{item!r} is a number{trap}; put it in quotes: "{item!r}"')
            if not isinstance(item, str):
                hint = f'; for some releases only, use [{TABLE}.per-torch."<2.5"]' if isinstance(item, dict) else ""
                self.refuse(key, f"{excerpt(item, 60)} is not a string; write {key} = {_EXAMPLES[key]}{hint}")
            if "\0" in item:
                self.refuse(key, f"{excerpt(item, 60)} holds a null character; remove that")
        try:
            return tuple(map(convert, items))
        except ValueError as error:
            self.refuse(key, str(error))

    def requirements(self, root: Path) -> tuple[str, ...]:
        return self.each("requirements", lambda text: requirement_line(text, root))

    def env(self) -> dict[str, str]:
        variables = self.values.get("env", {})
        if not isinstance(variables, dict):
            self.refuse("env", 'this is not a table; write env = { MAX_JOBS = "2" }')
        for name, value in variables.items():
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                self.refuse("env", f"{name!r} is not the name of a variable; use letters, digits and underscores")
            if type(value) not in (str, int) or "\0" in str(value):
                self.refuse("env", f'the value of {name} is not plain text; put it in quotes, as in {name} = "1"')
        return {name: str(value) for name, value in variables.items()}

    def pytest_args(self) -> tuple[str, ...]:
        # If the value is a single string, split it as a shell would. pytest does the same with addopts.
        split = _split if isinstance(self.values.get("pytest-args"), str) else _one_argument
        return tuple(word for words in self.each("pytest-args", split) for word in words)


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        raise ValueError(f"{text!r} has a quote that is not closed; close it, or write a list of arguments") from None


def _one_argument(text: str) -> list[str]:
    if re.match(r"--[\w-]+\s", text):  # pytest would take a single argument such as "--maxfail 2" for a file name.
        raise ValueError(f"{text!r} would be one argument; write {', '.join(map(json.dumps, _split(text)))}")
    return [text]


def _per_torch(parent: _Table, root: Path) -> tuple[PerTorch, ...]:
    tables = parent.values.get("per-torch", {})
    example = f'write [{TABLE}.per-torch."<2.5"], with its keys on lines below'
    if not isinstance(tables, dict):
        parent.refuse("per-torch", f"this is not a table of torch ranges; {example}")
    entries = []
    for key, values in tables.items():
        if key in _KEYS:
            parent.refuse("per-torch", f"{key} is not below a torch range; {example}")
        if key.isdigit() and isinstance(values, dict) and (minor := next(filter(str.isdigit, values), None)):
            parent.refuse("per-torch", f'TOML splits {key}.{minor} at the dot; put it in quotes: "{key}.{minor}"')
        try:
            specifier = Specifier.parse(f"=={key.strip()}" if key.strip()[:1].isdigit() else key)
        except ValueError as error:
            parent.refuse("per-torch", str(error))
        if specifier.is_empty():
            parent.refuse("per-torch", f"no version matches {key!r}; all its comparisons must hold, so correct one")
        table = _Table(f"{TABLE}.per-torch.{json.dumps(key)}", values, _PER_TORCH_KEYS)
        python = table.each("python", python_name, needs_one=True)
        entries.append(PerTorch(specifier, python, table.requirements(root), table.pytest_args(), table.env()))
    return tuple(entries)


def _known(
    name: str, known: Mapping[str, object] | list[str] | None, kind: str, others: Iterable[str], other_key: str
) -> str:
    """Look up the extra or group ``name`` in ``known``, and return it as the project spells it.

    If it is not there, raise ValueError. ``kind``, ``others`` and ``other_key`` are used for the message.
    """
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name.strip(), re.ASCII):
        raise ValueError(f'{name!r} is not a name; give each {kind} a string of its own, as in ["test", "plot"]')
    if known is None:
        return name.strip()
    wanted = canonicalize_name(name.strip())
    for candidate in known:
        if canonicalize_name(candidate) == wanted:
            return candidate
    if wanted in map(canonicalize_name, others):
        raise ValueError(f"the project has no {kind} {name}; it is one of its {other_key}, so move it to that key")
    remedy = f"choose from {', '.join(known)}" if known else f"it declares no {kind}s, so remove this key"
    raise ValueError(f"the project has no {kind} {name}{suggestion(name, known)}; {remedy}")


def requirement_line(text: str, root: Path) -> str:
    """Validate ``text``, an item of ``requirements`` or ``--with``, and return it as a line for a requirements file."""
    line = text.strip()
    if "\n" in line or "\r" in line:
        raise ValueError(f"{excerpt(text, 60)} has several lines; give each requirement a string of its own")
    if re.fullmatch(r"[^-@<>=;][^@<>=;]*\.(txt|in)", line):
        line = f"-r {line}"
    letter, value = option_of(line)
    if letter in ("r", "c") and "://" not in value and not (root / value).is_file():
        nearby = closest(value, (file.relative_to(root).as_posix() for file in root.glob("*.txt")))
        hint = f" (did you mean {nearby}?)" if nearby else ""
        raise ValueError(f"there is no file {value}{hint}; give its path from the folder of {PYPROJECT}")
    if letter in ("r", "c", "f") or "://" in value or local_path(line, root):
        return line
    if line.startswith("--"):
        raise ValueError(f"{line!r} is an installer's option; give it on the command line or in a requirements file")
    if letter or line.startswith((".", "/")):
        raise ValueError(f"there is no {value}; give its path from the folder of {PYPROJECT}")
    requirement = requirement_of(line)
    if requirement is None:
        raise ValueError(f'{text!r} is not a requirement; write one such as "numpy<2", "-r FILE" or "./FOLDER"')
    if requirement.name == "torch":
        raise ValueError(f"{text!r} would choose torch; remove it, and name versions with the torch key or --torch")
    return line
