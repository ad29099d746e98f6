"""Edits a temporary checkout before it is built, so that the sdist and the wheel both get the edits.

The edits set the package's version, and add lower bounds to its requirements on other packages of the workspace.
"""

import ast
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

import tomlkit
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from ._archives import Sdist
from ._errors import ReleaseError
from ._files import parse, table
from ._layout import INIT, committed_packages, is_auxiliary, roots, spelled_like
from ._project import PYPROJECT
from ._settings import TABLE, Settings
from ._tree import Tree
from .scheme import GENERATED_FILE

_SETUP_OVERRIDE = """\
# Added by sure-release: these arguments replace those that this file gives to setup().
import setuptools as _setuptools
_setuptools.setup = (lambda setup: lambda **given: setup(**dict(given, **{!r})))(_setuptools.setup)
"""
_EXTRA = re.compile(r'(?: and )?extra == "([^"]+)"$')


def version_file(tree: Tree, folder: PurePosixPath, name: str | None, settings: Settings) -> PurePosixPath | None:
    """Return the path at which to generate the Python file that holds the version.

    Return None if there is no import package to put it in, as in a project that consists of single modules.
    """
    if settings.version_file:
        return folder / settings.version_file
    base = folder / "src" if any(path.is_relative_to(folder / "src") for path in tree.files) else folder
    files = {path.relative_to(base) for path in tree.files if path.is_relative_to(base)}
    packages = [each for each in committed_packages(tree.files, folder) if not is_auxiliary(each.name)]
    # If there is no regular top-level package, look for a package inside a namespace package.
    packages = packages or [base / root for root in roots(files, name or "") if root / INIT in files]
    packages = [each for each in packages if name and spelled_like(each.name, name)] or packages
    if len(packages) > 1 and name:
        raise ReleaseError(
            f"{name} has the import packages {', '.join(each.name for each in packages)}, so {GENERATED_FILE} has no "
            f"obvious place. Give its path as `version-file` under [{TABLE}] in {PYPROJECT}."
        )
    return packages[0] / GENERATED_FILE if len(packages) == 1 else None


def write_version(tree: Tree, folder: PurePosixPath, version: str) -> None:
    document = _read(tree, folder)
    if "project" in document:
        _make_static(document["project"], "version", version)
    elif poetry := table(document, "tool", "poetry"):
        poetry["version"] = version
    else:
        return _override_setup(tree, folder, {"version": version})
    tree.edit(folder / PYPROJECT, tomlkit.dumps(document).encode())


def needs_lower_bound(requirement: Requirement) -> bool:
    return not any(clause.operator in (">=", ">", "==", "===", "~=") for clause in requirement.specifier)


def write_bounds(
    tree: Tree, folder: PurePosixPath, requirements: Sequence[Requirement], bounds: Mapping[str, Version]
) -> None:
    """Edit the package in `folder` to add a lower bound to each requirement that is named in `bounds` and has none.

    `bounds` has versions of other packages of the workspace. `requirements` must be all of the package's requirements,
    because a dynamic list of dependencies is replaced as a whole.
    """
    document = _read(tree, folder)
    by_extra = _by_extra([_bounded(str(each), bounds) for each in requirements])
    required = by_extra.pop("", [])
    if (project := document.get("project")) is not None:
        for key, value in (("dependencies", required), ("optional-dependencies", by_extra)):
            if key in project.get("dynamic", ()):
                _make_static(project, key, value)
        for lines in (project.get("dependencies", []), *project.get("optional-dependencies", {}).values()):
            for position, line in enumerate(lines):
                lines[position] = _bounded(str(line), bounds)
    elif dependencies := table(document, "tool", "poetry", "dependencies"):
        for name, value in list(dependencies.items()):
            if version := bounds.get(canonicalize_name(name)):
                kept = {key: value[key] for key in table(value) if key not in ("path", "develop")}
                dependencies[name] = {**kept, "version": f">={version}"} if kept else f">={version}"
    else:
        return _override_setup(tree, folder, {"install_requires": required, "extras_require": by_extra})
    tree.edit(folder / PYPROJECT, tomlkit.dumps(document).encode())


def carry_edits(tree: Tree, folder: PurePosixPath, sdist: Sdist) -> None:
    """Copy the files that were edited or generated in `tree` into `sdist`.

    A back end that asks git for the project's files would otherwise omit the generated ones, or pack the committed
    content.
    """
    ignore = PurePosixPath(".gitignore")
    for path, (committed, content) in tree.edits.items():
        name = path.relative_to(folder)
        if sdist.files.get(name) in (None, committed):
            sdist.files[name] = content
        if committed is None and ignore in sdist.files:
            # Un-ignore the generated file. hatchling and maturin leave a file out of the wheel if the sdist's
            # .gitignore matches it.
            sdist.files[ignore] += f"\n!{name.name}\n".encode()


def _read(tree: Tree, folder: PurePosixPath) -> Any:
    return parse(tree.read(folder / PYPROJECT), str(folder / PYPROJECT), tomlkit.parse)


def _make_static(project: Any, key: str, value: object) -> None:
    project[key] = value
    if key in project.get("dynamic", ()):
        project["dynamic"].remove(key)


def _bounded(line: str, bounds: Mapping[str, Version]) -> str:
    requirement = Requirement(line)
    version = bounds.get(canonicalize_name(requirement.name))
    if version is None or not needs_lower_bound(requirement):
        return line
    requirement.url = None  # drop a URL, such as the local path in a Poetry project's requirement
    requirement.specifier &= SpecifierSet(f">={version.public}")
    return str(requirement)


def _by_extra(lines: Sequence[str]) -> dict[str, list[str]]:
    """Group requirement `lines` from built metadata by their extra. Lines without an extra go under the key ""."""
    grouped: dict[str, list[str]] = {}
    for line in lines:
        extra = _EXTRA.search(line)
        grouped.setdefault(extra[1] if extra else "", []).append(_EXTRA.sub("", line).rstrip("; "))
    return grouped


def _override_setup(tree: Tree, folder: PurePosixPath, arguments: Mapping[str, object]) -> None:
    path = folder / "setup.py"
    source = tree.read(path) or b"from setuptools import setup\n\nsetup()\n"
    try:
        module = ast.parse(source, str(path))
    except (SyntaxError, ValueError) as error:
        raise ReleaseError(f"{path} cannot be parsed: {error}. Correct it.") from None
    # Insert the override after the module's docstring and any `from __future__` import, which must come first.
    body = module.body[ast.get_docstring(module) is not None :]
    first = next((each for each in body if getattr(each, "module", None) != "__future__"), None)
    lines = source.splitlines(keepends=True)
    position = min(node.lineno for node in (first, *getattr(first, "decorator_list", ()))) - 1 if first else len(lines)
    lines.insert(position, _SETUP_OVERRIDE.format(dict(arguments)).encode("ascii", "backslashreplace"))
    tree.edit(path, b"".join(lines))
