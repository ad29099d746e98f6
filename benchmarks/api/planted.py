"""Measures how many errors torch-api misses when an error is inserted into every function of a project."""

import ast
import shutil
import tempfile
from pathlib import Path

from torch_api_check import check

NAME = "torch.jit.trace"  # the inserted error: torch 2.16 removed this function


def _plant(path: Path) -> list[int]:
    """Insert `NAME` before the last statement of each function in `path`, and at the end of the file.

    Returns the numbers of the inserted lines. A file without the line ``import torch`` is left unchanged.
    """
    lines = path.read_text(encoding="utf-8").split("\n")
    if "import torch" not in lines:
        return []
    endings = [node.body[-1] for node in ast.walk(ast.parse("\n".join(lines))) if isinstance(node, ast.FunctionDef)]
    for ending in sorted(endings, key=lambda node: node.lineno, reverse=True):
        before = lines[ending.lineno - 1][: ending.col_offset]
        if before.isspace() and not getattr(ending, "decorator_list", None):
            lines.insert(ending.lineno - 1, before + NAME)
    path.write_text("\n".join([*lines, NAME, ""]), encoding="utf-8")
    return [number for number, line in enumerate([*lines, NAME], 1) if line.strip() == NAME]


def missed_in(project: Path) -> tuple[list[str], int]:
    """Insert errors into a copy of `project`. Return the locations of those missed, and the number inserted."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(shutil.copytree(project, Path(scratch, project.name), ignore=shutil.ignore_patterns(".git")))
        planted = {(path, line) for path in copy.rglob("*.py") for line in _plant(path)}
        found = {
            (each.place.path, each.place.line) for each in check([copy], torch=">=2.8").findings if each.name == NAME
        }
    return [f"{path.relative_to(copy)}:{line}" for path, line in sorted(planted - found)], len(planted)
