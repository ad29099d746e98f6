"""Finds the statements that import a module of the project."""

import ast
import os
import re
from collections.abc import Iterator
from pathlib import Path

from .._source.project import lines_with
from .._source.scopes import Module
from .meanings import OwnModule
from .resolver import Import, Resolver

# Matches a line that may be part of an import statement: it contains `import`, or is only a list of names.
_MAY_BE_AN_IMPORT = re.compile(rb"[^#]*\bimport\b|[\w\s,()\\\x80-\xff]*(#|$)")


def importers(resolver: Resolver, target: Path) -> Iterator[tuple[Module, Import]]:
    """Yield the statements outside the module or package `target` that import from it, nearest files first."""
    project, package = resolver.project, target.parent / "__init__.py"
    # Try the parent package's __init__.py first. The caller often needs no more, and then the project is not searched.
    yield from _imports_in(resolver, package, target)
    if target not in project.possible_importers:
        outside = [path for path in project.mentioning(target.stem) if path != package and not is_inside(path, target)]
        outside.sort(key=lambda path: (not is_inside(path, target.parent), len(project.content(path))))
        project.possible_importers[target] = dict.fromkeys(outside)
    possible = project.possible_importers[target]
    for path in list(possible):
        if found := list(_imports_in(resolver, path, target)):
            yield from found
        else:
            possible.pop(path, None)


def _imports_in(resolver: Resolver, path: Path, target: Path) -> Iterator[tuple[Module, Import]]:
    project = resolver.project
    may_import = any(map(_MAY_BE_AN_IMPORT.match, lines_with(project.content(path), target.stem)))
    module = project.load(path) if may_import else None
    for node in module.nodes_near(target.stem) if module else ():
        if module and isinstance(node, Import):
            found = (resolver.module(path, name, getattr(node, "level", 0)) for name in _imported_names(node))
            if any(isinstance(each, OwnModule) and is_inside(each.path, target) for each in found):
                yield module, node


def _imported_names(node: Import) -> list[str]:
    if isinstance(node, ast.ImportFrom) and node.module:
        return [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return [alias.name for alias in node.names]


def is_inside(path: Path, outer: Path) -> bool:
    """Return whether `path` is `outer` or lies under it. `Path.is_relative_to` is too slow for thousands of files."""
    return f"{path}{os.sep}".startswith(f"{outer}{os.sep}")
