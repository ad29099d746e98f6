"""Finds the source files of a project."""

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .._errors import CheckError

# Every suffix that pre-commit classifies as C++ or CUDA, since it passes all such files to our hook.
CPP_SUFFIXES = (
    ".cpp", ".cc", ".cxx", ".c++", ".cu", ".cuh", ".h", ".hpp", ".hh", ".hxx", ".mm",
    ".cppm", ".ccm", ".cxxm", ".c++m", ".ixx", ".inl", ".ino", ".ipp", ".tpp",
)  # fmt: skip
SUFFIXES = (".py", ".ipynb", *CPP_SUFFIXES)
_NEVER_SOURCE = {
    ".git", ".hg", ".ipynb_checkpoints", ".tox", ".nox", ".eggs", "__pycache__", "node_modules", "site-packages",
}  # fmt: skip


def _git(folder: Path, *arguments: str) -> list[str] | None:
    """Run git in `folder` and return the file names that it prints, or None outside a repository."""
    # Turn off fsmonitor, since a repository's configuration could use it to make git run a program. Also remove GIT_DIR
    # and GIT_WORK_TREE from the environment: git sets them while it runs a hook, and they may not fit `folder`.
    command = ["git", "-c", "core.fsmonitor=false", *arguments]
    variables = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_WORK_TREE")}
    try:
        done = subprocess.run(command, cwd=folder, env=variables, input=b"", capture_output=True)
    except OSError:
        return None
    return None if done.returncode else os.fsdecode(done.stdout).split("\0")


class Listing(NamedTuple):
    """The result of searching folders for source files."""

    files: list[Path]
    unreadable: dict[Path, str]
    """The folders that could not be listed and the broken symlinks, each with the cause."""
    links: list[Path]
    """The symlinks to folders, which are not followed."""


def list_folder(folder: Path) -> Listing:
    """Find the Python files, notebooks and C++ files under `folder`, skipping virtualenvs and what git ignores."""
    ignored: set[str] = set()
    # If git ignores `folder` itself, skip nothing on git's account: the user named it and so wants it checked.
    if _git(folder, "check-ignore", "--quiet", ".") is None:
        listed = _git(folder, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
        ignored = {str(folder / name) for name in listed or ()}
    found, pending = Listing([], {}, []), [str(folder)]
    while pending:
        here = pending.pop()
        try:
            with os.scandir(here) as scan:
                entries = sorted(scan, key=lambda entry: entry.name)
        except OSError as error:
            found.unreadable[Path(here)] = f"the folder cannot be read: {error.strerror}"
            continue
        if here != str(folder) and any(entry.name in ("pyvenv.cfg", "conda-meta") for entry in entries):
            continue
        inner = []
        for entry in entries:
            if entry.name in _NEVER_SOURCE or entry.path in ignored:
                continue
            if entry.is_dir(follow_symlinks=False):
                inner.append(entry.path)
            elif entry.is_symlink() and os.path.isdir(entry.path):
                found.links.append(Path(entry.path))
            elif not entry.name.endswith(SUFFIXES) or entry.name.startswith(".#"):  # `.#NAME` is an Emacs lock file.
                continue
            elif entry.is_file(follow_symlinks=False) or os.path.isfile(entry.path):
                found.files.append(Path(entry.path))
            elif entry.is_symlink():
                found.unreadable[Path(entry.path)] = "it is a link that leads to no file. Repair it or exclude it"
        pending += reversed(inner)
    return found


def list_paths(paths: Sequence[Path]) -> Listing:
    """Find the source files in `paths`, the files and folders that the user named."""
    named = [Path(os.path.abspath(given)) for given in paths]
    found = Listing([], {}, [])
    for given, path in zip(paths, named, strict=True):
        if os.path.isfile(path):
            found.files.append(path)
        elif os.path.isdir(path):
            inside = list_folder(path)
            found.files.extend(inside.files)
            found.unreadable.update(inside.unreadable)
            found.links.extend(inside.links)
        else:
            raise CheckError(f"{given} is not a file or a folder. Check the spelling and the working directory.")
    # Do not report a symlink as unchecked if its target is inside a folder that is being checked anyway.
    real = [path.resolve() for path in named] if found.links else []
    links = [link for link in found.links if not any(link.resolve().is_relative_to(path) for path in real)]
    return Listing(list(dict.fromkeys(found.files)), found.unreadable, list(dict.fromkeys(links)))


def repository_of(folder: Path) -> Path | None:
    return next((each for each in (folder, *folder.parents) if os.path.exists(each / ".git")), None)
