"""Lists and fingerprints a project's files, so that we can tell later whether any of them has changed.

A *stamp* is the fingerprint of one file: a short string that changes when the content does. A *snapshot* holds the
stamps of the files that can affect a test. It is saved in the results file, and is the same for any two checkouts of
one commit, even on different machines.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import re
import stat
import subprocess
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from .._common.files import MIB, read_toml
from .results import is_own_file

NATIVE_SUFFIXES = (
    *(".c", ".cc", ".cpp", ".cxx", ".cu", ".hip", ".m", ".mm", ".metal", ".rs", ".pyx", ".pxd", ".pxi"),
    *(".h", ".hh", ".hpp", ".hxx", ".cuh", ".inl", ".inc", ".cmake", "CMakeLists.txt", "meson.build", "Makefile"),
)
CODE_SUFFIXES = (".py", ".pyi", ".toml", ".cfg", ".ini", *NATIVE_SUFFIXES)
MAX_HASHED_BYTES = MIB
_MAX_FILES = 10_000
# Matches the files to ignore: bytecode, torch-compat's own logs, and .log or .out files in the project's top folder. In
# a subfolder, a .log or .out file is more likely to be a test's expected output, so it is not ignored.
_LOG_OR_BYTECODE = re.compile(r"[^/]*\.(log|out)|.*/torch-[^/]*-py3[^/]*\.log|.*\.pyc")
_PROSE_SUFFIXES = (".md", ".rst", ".html")

Snapshot = dict[str, str | None]
"""Maps each file's path, relative to the project, to its `stamp`. The value is None if the tests wrote the file."""
Skip = Callable[[Path], bool]


def project_files(root: Path, skipped: Collection[Path] = ()) -> list[str]:
    """List the files below ``root``, except virtual environments, caches, the ``skipped`` folders and git-ignored
    files.
    """

    @functools.cache
    def is_left_out(folder: Path) -> bool:
        return folder != root and (is_left_out(folder.parent) or folder in skipped or _is_generated(folder))

    names = _listed_by_git(root, is_left_out) or _walk(root, root, is_left_out)
    return sorted(
        name for name in names if not _LOG_OR_BYTECODE.fullmatch(name) and not is_left_out((root / name).parent)
    )


def stamps(root: Path, skipped: Collection[Path] = ()) -> dict[str, str]:
    """Return the `stamp` of each of the `project_files`.

    Our own results files and reports are left out, and so is a file to which stdout or stderr is redirected. The stamps
    of large files include modification times, so they can be compared only on this machine.
    """
    found, streams = {}, _output_streams()
    names = project_files(root, skipped)
    for name in names:
        with contextlib.suppress(OSError):  # The file may have been deleted, or be unreadable.
            status = (root / name).stat()
            if not any(os.path.samestat(status, stream) for stream in streams) and not is_own_file(root / name):
                found[name] = stamp(root / name, len(names) <= _MAX_FILES or name.endswith(CODE_SUFFIXES))
    return found


def stamp(path: Path, may_read: bool = True) -> str:
    """Return a fingerprint of the file: a hash of its content if it is small and ``may_read``, or else
    ``SIZE:MTIME``.
    """
    status = path.stat()
    if may_read and stat.S_ISREG(status.st_mode) and status.st_size <= MAX_HASHED_BYTES:
        # Normalise line endings, because git converts them on Windows.
        return digest(path.read_bytes().replace(b"\r\n", b"\n"))
    return f"{status.st_size}:{status.st_mtime_ns}"


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def snapshot(root: Path, before: Mapping[str, str], after: Mapping[str, str], registry: Path) -> Snapshot:
    """Describe the source that a run tested, from the stamps at its start and at its end.

    The registry, the list of cells, prose and hidden files are left out, since editing them changes no test's error.
    """
    found: Snapshot = {}
    for name in sorted(before.keys() | after.keys()):
        is_hidden = any(part.startswith(".") and part != ".." for part in name.split("/"))
        if is_hidden or name.endswith(_PROSE_SUFFIXES) or root / name == registry:
            continue
        if before.get(name) == after.get(name):
            found[name] = before[name].partition(":")[0]
        elif name in before and name.endswith(CODE_SUFFIXES):  # This source file was edited while the tests ran.
            found[name] = before[name]
        else:
            found[name] = None
    if found.get("pyproject.toml"):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            document = read_toml(root / "pyproject.toml")
            document.setdefault("tool", {}).pop("torch-compat", None)
            found["pyproject.toml"] = digest(json.dumps(document, sort_keys=True, default=str).encode())
    return found


def _output_streams() -> list[os.stat_result]:
    streams = []
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            streams.append(os.fstat(descriptor))
    return streams


def _listed_by_git(root: Path, is_left_out: Skip) -> list[str]:
    """List the project's files as git sees them. The list is empty if git is missing or knows no file here."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    try:
        listing = subprocess.run(command, cwd=root, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return []
    names: list[str] = []
    for name in filter(None, os.fsdecode(listing).split("\0")):
        # git lists a submodule, or a symbolic link to a folder, as a single entry. List the files inside it ourselves.
        names += _walk(root / name, root, is_left_out) if os.path.isdir(os.path.join(root, name)) else [name]
    return names


def _walk(top: Path, root: Path, is_left_out: Skip) -> Iterator[str]:
    for parent, folders, files in os.walk(top):
        folders[:] = [name for name in folders if not (name.startswith(".") or is_left_out(Path(parent, name)))]
        prefix = Path(parent).relative_to(root)
        yield from ((prefix / name).as_posix() for name in files)


def _is_generated(folder: Path) -> bool:
    if folder.name in ("__pycache__", "node_modules") or folder.name.endswith(".egg-info"):
        return True
    if folder.name in ("build", "dist") and not os.path.exists(folder / "__init__.py"):
        return True
    return any(os.path.exists(folder / marker) for marker in ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"))
