"""Finding the files of a project."""

import os
import re
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from .._errors import CheckError

SUFFIXES = (".py", ".ipynb")
_NEVER_SOURCE = {
    ".git", ".hg", ".ipynb_checkpoints", ".tox", ".nox", ".eggs", "__pycache__", "node_modules", "site-packages",
}  # fmt: skip


def _git(folder: Path, *arguments: str) -> list[str] | None:
    """The names that git prints, or None outside a repository."""
    # A repository's own configuration could otherwise make git start a program. Hooks set the two variables.
    command = ["git", "-c", "core.fsmonitor=false", *arguments]
    variables = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_WORK_TREE")}
    try:
        done = subprocess.run(command, cwd=folder, env=variables, input=b"", capture_output=True)
    except OSError:
        return None
    return None if done.returncode else os.fsdecode(done.stdout).split("\0")


def files_under(folder: Path) -> Iterator[Path]:
    """The Python files and notebooks in a folder, without virtual environments and what git ignores."""
    ignored: set[str] = set()
    # A user who names an ignored folder wants it checked.
    if _git(folder, "check-ignore", "--quiet", ".") is None:
        listed = _git(folder, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
        ignored = {str(folder / name) for name in listed or ()}
    for here, folders, names in os.walk(folder):
        if here != str(folder) and ("pyvenv.cfg" in names or "conda-meta" in folders):
            folders.clear()
            continue
        folders[:] = sorted(name for name in set(folders) - _NEVER_SOURCE if os.path.join(here, name) not in ignored)
        paths = (os.path.join(here, name) for name in sorted(names) if name.endswith(SUFFIXES))
        yield from (Path(path) for path in paths if path not in ignored and os.path.isfile(path))


def _without_excluded(paths: Iterable[Path], root: Path, patterns: Sequence[str]) -> list[Path]:
    """The patterns are read like the lines of a .gitignore file in `root`."""
    from pathspec import GitIgnoreSpec  # slow to import

    try:
        spec = GitIgnoreSpec.from_lines(re.sub(r"^\./", "/", pattern.replace("\\", "/")) for pattern in patterns)
    except ValueError as error:
        raise CheckError(f"[tool.torch-api] exclude: {error}. Write patterns as in a .gitignore file.") from None
    return [p for p in paths if not spec.match_file(p.relative_to(root) if p.is_relative_to(root) else p.name)]


def find_files(paths: Sequence[Path], root: Path, exclude: Sequence[str]) -> tuple[list[Path], int]:
    """The files to check, and how many others were excluded."""
    found: dict[Path, None] = {}
    for given in paths:
        path = Path(os.path.abspath(given))
        if not (path.is_dir() or path.is_file()):
            raise CheckError(f"{given} is not a file or a folder. Check the spelling and the working directory.")
        found.update(dict.fromkeys(files_under(path) if path.is_dir() else [path]))
    kept = _without_excluded(found, root, exclude) if exclude else list(found)
    return kept, len(found) - len(kept)
