"""Stamps a project's files, to tell later whether any of them has changed."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

NATIVE_SUFFIXES = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".pxd", ".pyx", ".rs")
CODE_SUFFIXES = (".py", ".pyi", ".toml", ".cfg", ".ini", *NATIVE_SUFFIXES)
_MAX_HASHED_BYTES = 1024 * 1024
_OUTPUT_SUFFIXES = (".pyc", ".log", ".out")


def stamps(root: Path, skipped: Sequence[Path] = ()) -> dict[str, str]:
    """Map each file's path from ``root`` to a string that changes with the file.

    Files that git ignores are left out, and so are environments, caches and the folders in ``skipped``.
    """
    below = [folder.relative_to(root).as_posix() for folder in skipped if root in folder.parents]
    prefixes = tuple(f"{folder}/" for folder in below)
    found = {}
    for name in sorted(_listed_by_git(root) or _walk(root, root, skipped)):
        if not (name.startswith(prefixes) or name.endswith(_OUTPUT_SUFFIXES) or ".egg-info/" in name):
            with contextlib.suppress(OSError):  # deleted or unreadable
                found[name] = _stamp(root / name)
    return found


def _stamp(path: Path) -> str:
    status = path.stat()
    # Data can be large, so only code and lists of requirements are read.
    if (
        path.suffix in (*CODE_SUFFIXES, ".txt", ".in")
        and stat.S_ISREG(status.st_mode)
        and status.st_size <= _MAX_HASHED_BYTES
    ):
        return hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    return f"{status.st_size}:{status.st_mtime_ns}"


def _listed_by_git(root: Path) -> list[str]:
    """Return nothing if git is missing or knows no file here."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    try:
        listing = subprocess.run(command, cwd=root, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return []
    names: list[str] = []
    for name in filter(None, os.fsdecode(listing).split("\0")):
        # git lists a submodule as one name.
        names += _walk(root / name, root, ()) if os.path.isdir(os.path.join(root, name)) else [name]
    return names


def _walk(top: Path, root: Path, skipped: Sequence[Path]) -> Iterator[str]:
    for parent, folders, files in os.walk(top):
        folders[:] = [name for name in folders if not _is_foreign(Path(parent, name), skipped)]
        prefix = Path(parent).relative_to(root)
        yield from ((prefix / name).as_posix() for name in files)


def _is_foreign(folder: Path, skipped: Sequence[Path]) -> bool:
    if folder in skipped or folder.name.startswith(".") or folder.name in ("__pycache__", "node_modules"):
        return True
    if folder.name in ("build", "dist") and not os.path.exists(folder / "__init__.py"):
        return True
    return any(os.path.exists(folder / marker) for marker in ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"))
