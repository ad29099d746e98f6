"""Reads a project's dependencies and extras from where its build back end reads them, and from nowhere else."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from email.parser import HeaderParser
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from .errors import ProjectError
from .files import read_text
from .poetry import pep_440, poetry_lines
from .requirement_lines import Declared
from .secrets import excerpt
from .setup_files import SetupFiles

PYPROJECT = "pyproject.toml"
# These build back ends never read setup.py or setup.cfg. Any other back end might wrap setuptools, which does.
_IGNORE_SETUP_FILES = (
    "poetry",
    "hatchling",
    "flit",
    "pdm",
    "uv_build",
    "maturin",
    "mesonpy",
    "scikit_build_core.build",
)


@dataclass(frozen=True)
class Dependencies:
    required: Declared | None = None
    """The required dependencies, or None if the file or table that was read does not list them."""
    optional: dict[str, Declared] = field(default_factory=dict)
    unknown_extras_in: str | None = None
    """The name of a file, such as setup.py, that computes extras whose names we cannot determine. Usually None."""
    requires_python: str = ""


def read_dependencies(root: Path, pyproject: Mapping[str, Any], setup: SetupFiles) -> Dependencies:
    metadata, tools = pyproject.get("project"), pyproject.get("tool", {})
    backend = pyproject.get("build-system", {}).get("build-backend", "")
    is_poetry = backend.startswith("poetry") or (not backend and "poetry" in tools)
    sources = [_hatch(tools), _flit(tools)]
    if not backend.startswith(_IGNORE_SETUP_FILES):
        unknown = "setup.py" if setup.has_unknown_extras else None
        sources += [_setuptools(tools), Dependencies(setup.required, setup.extras, unknown, setup.requires_python)]
    if is_poetry:
        sources.append(_poetry(tools.get("poetry", {})))

    required = next((source.required for source in sources if source.required), None)
    extras = next((source for source in sources if source.optional or source.unknown_extras_in), Dependencies())
    found = replace(
        extras,
        required=required,
        requires_python=next((source.requires_python for source in sources if source.requires_python), ""),
    )
    if metadata is not None:
        has_script = (root / "setup.py").is_file() and not backend.startswith(_IGNORE_SETUP_FILES)
        found = _under_project_table(metadata, found, is_poetry=is_poetry, is_complete=has_script or is_poetry)
    is_open = found.required is not None and not found.required.is_certain
    is_open = is_open or bool(found.unknown_extras_in) or not all(each.is_certain for each in found.optional.values())
    declares_nothing = metadata is None and found.required is None and not found.optional
    return (_built(root) if is_open or declares_nothing else None) or found


def _under_project_table(
    metadata: Mapping[str, Any], others: Dependencies, *, is_poetry: bool, is_complete: bool
) -> Dependencies:
    """Combine the ``[project]`` table with ``others``, the dependencies that the project declares elsewhere.

    A build takes a field from outside ``[project]`` only if ``dynamic`` lists that field, or if the project uses
    Poetry. ``is_complete`` is true if ``others`` covers every source that the build back end reads. If it is false, a
    plugin that we do not know may supply a dynamic field, so a missing field is marked as uncertain.
    """
    dynamic = strings(metadata.get("dynamic", []))

    def is_elsewhere(key: str) -> bool:
        return key not in metadata and (key in dynamic or is_poetry)

    required = Declared(strings(metadata.get("dependencies", [])), PYPROJECT)
    if is_elsewhere("dependencies"):
        required = others.required or Declared([], PYPROJECT, is_certain=is_complete)
    tables = metadata.get("optional-dependencies", {})
    optional, unknown = {name: Declared(strings(lines), PYPROJECT) for name, lines in tables.items()}, None
    if is_elsewhere("optional-dependencies"):
        optional = others.optional
        unknown = others.unknown_extras_in or (None if optional or is_complete else PYPROJECT)
    python = others.requires_python if is_elsewhere("requires-python") else metadata.get("requires-python", "")
    return Dependencies(required, optional, unknown, python)


def _setuptools(tools: Mapping[str, Any]) -> Dependencies:
    def in_files(directive: Mapping[str, Any]) -> Declared:
        files = directive.get("file", [])
        return Declared.in_files([files] if isinstance(files, str) else strings(files))

    dynamic = tools.get("setuptools", {}).get("dynamic", {})
    return Dependencies(
        in_files(dynamic["dependencies"]) if "dependencies" in dynamic else None,
        {name: in_files(directive) for name, directive in dynamic.get("optional-dependencies", {}).items()},
    )


def _hatch(tools: Mapping[str, Any]) -> Dependencies:
    """Read the settings of the plugins hatch-requirements-txt and uv-dynamic-versioning."""
    hooks = tools.get("hatch", {}).get("metadata", {}).get("hooks", {})
    if (table := hooks.get("requirements_txt")) is not None:
        return Dependencies(
            Declared.in_files(strings(table.get("files", [table.get("filename", "requirements.txt")]))),
            {name: Declared.in_files(strings(files)) for name, files in table.get("optional-dependencies", {}).items()},
        )
    return _listed(hooks.get("uv-dynamic-versioning", {}), "dependencies", "optional-dependencies")


def _flit(tools: Mapping[str, Any]) -> Dependencies:
    return _listed(tools.get("flit", {}).get("metadata", {}), "requires", "requires-extra")


def _listed(table: Mapping[str, Any], required: str, optional: str) -> Dependencies:
    return Dependencies(
        Declared(strings(table[required]), PYPROJECT) if required in table else None,
        {name: Declared(strings(lines), PYPROJECT) for name, lines in table.get(optional, {}).items()},
        requires_python=table.get("requires-python", ""),
    )


def _poetry(poetry: Mapping[str, Any]) -> Dependencies:
    table = poetry.get("dependencies", {})
    optional = {}
    for name, wanted in poetry.get("extras", {}).items():
        names = {canonicalize_name(each.partition("[")[0]) for each in strings(wanted)}
        chosen = {key: value for key, value in table.items() if canonicalize_name(key) in names}
        optional[name] = Declared(poetry_lines(chosen, optional=True), PYPROJECT)
    required = Declared(poetry_lines(table), PYPROJECT) if table else None
    return Dependencies(required, optional, requires_python=pep_440(table.get("python", "*")))


def _built(root: Path) -> Dependencies | None:
    """Read the dependencies from the metadata of an unpacked sdist or wheel in ``root``.

    Return None unless the folder has exactly one metadata file, and that file lists dependencies.
    """
    paths = [*root.glob("PKG-INFO"), *root.glob("*.dist-info/METADATA")]
    if len(paths) != 1:
        return None
    name = paths[0].relative_to(root).as_posix()
    try:
        headers = HeaderParser().parsestr(read_text(paths[0]))
    except (OSError, ValueError) as error:
        raise ProjectError(f"cannot read {name}: {getattr(error, 'strerror', error)}") from error
    groups: dict[str, list[str]] = {}
    for line in headers.get_all("Requires-Dist", []):
        for extra in re.findall(r"""\bextra\s*==\s*["'](.*?)["']""", line) or [""]:
            groups.setdefault(extra, []).append(line)
    if not groups:  # Older versions of setuptools do not write Requires-Dist in an sdist.
        return None
    required = Declared(groups.pop("", []), name)
    optional = {extra: Declared(lines, name) for extra, lines in groups.items()}
    return Dependencies(required, optional, requires_python=headers.get("Requires-Python", ""))


def strings(value: object) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise TypeError(f"{excerpt(value, 60)} is not a list of strings")
    return list(value)
