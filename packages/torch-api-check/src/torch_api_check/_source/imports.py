"""Finding the statements that import a module of the project."""

import ast
import os
import re
from collections.abc import Iterator
from pathlib import Path

from .project import Project
from .scopes import Module

# Past this many files that have a module's name in them, it is taken to be in general use.
_MAX_FILES = 100

Import = ast.Import | ast.ImportFrom


def importers(project: Project, target: Path) -> Iterator[tuple[Module, Import]]:
    """The statements that import a module, or anything inside a package, from outside it. The nearest come first."""
    for path in _candidates(project, target):
        if not (module := project.load(path)):
            continue
        for node in module.nodes_near(target.stem):
            if isinstance(node, Import):
                found = (project.find(path, name, getattr(node, "level", 0)) for name in _imported_names(node))
                if any(other and _is_inside(other, target) for other in found):
                    yield module, node


def _candidates(project: Project, target: Path) -> Iterator[Path]:
    # The package's own __init__.py often settles the question, and then the project need not be searched.
    package = target.parent / "__init__.py"
    if package.is_file():
        yield package
    outside = [path for path in project.mentioning(target.stem) if path != package and not _is_inside(path, target)]
    outside.sort(key=lambda path: not _is_inside(path, target.parent))
    word = re.escape(target.stem.encode())
    in_import = re.compile(rb"(?:from|import) [^\n#]*\b%b\b|%b(?: as \w+)?,?\r?$" % (word, word), re.MULTILINE)
    for path in outside[:_MAX_FILES]:
        content = project.content(path)
        starts = (content.rfind(b"\n", 0, match.start()) + 1 for match in re.finditer(word, content))
        if any(in_import.match(content[start : start + 1000].lstrip(b" \t\xef\xbb\xbf")) for start in starts):
            yield path


def _imported_names(node: Import) -> list[str]:
    if isinstance(node, ast.ImportFrom) and node.module:
        return [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return [alias.name for alias in node.names]


def _is_inside(path: Path, outer: Path) -> bool:
    """Like `Path.is_relative_to`, which is too slow for thousands of files."""
    return f"{path}{os.sep}".startswith(f"{outer}{os.sep}")
