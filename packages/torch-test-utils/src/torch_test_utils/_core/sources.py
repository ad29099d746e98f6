"""Lists and fingerprints a project's files, so that we can tell later whether any of them has changed.

A *stamp* is the fingerprint of one file: a short string that changes when the content does. A *snapshot* holds the
stamps of the files that can affect a test. It is saved in the results file, and is the same for any two checkouts of
one commit, even on different machines.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import json
import os
import re
import stat
import subprocess
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path

from .._common.files import MIB, read_toml
from .results import is_own_file

NATIVE_SUFFIXES = (
    *(".c", ".cc", ".cpp", ".cxx", ".cu", ".hip", ".m", ".mm", ".metal", ".rs", ".pyx", ".pxd", ".pxi"),
    *(".h", ".hh", ".hpp", ".hxx", ".cuh", ".inl", ".inc", ".cmake", "CMakeLists.txt", "meson.build", "Makefile"),
)
CODE_SUFFIXES = (".py", ".pyi", ".toml", ".cfg", ".ini", *NATIVE_SUFFIXES)
HAND_WRITTEN_SUFFIXES = (*CODE_SUFFIXES, ".md", ".rst")
"""If such a file changes while the tests run, we assume that the user edited it, and not that a test wrote it."""
MAX_HASHED_BYTES = MIB
MAX_IGNORED_FILES = 50_000
_MAX_FILES = 10_000
# Matches the files to ignore: bytecode, torch-compat's own logs, and .log or .out files in the project's top folder. In
# a subfolder, a .log or .out file is more likely to be a test's expected output, so it is not ignored.
_LOG_OR_BYTECODE = re.compile(r"[^/]*\.(log|out)|.*/torch-[^/]*-py3[^/]*\.log|.*\.pyc")

Snapshot = dict[str, str | None]
"""Maps each file's path, relative to the project, to its `stamp`. The value is None if the tests wrote the file."""
Skip = Callable[[Path], bool]


def project_files(root: Path, skipped: Collection[Path] = ()) -> list[str]:
    """List the files below ``root``.

    Virtual environments, caches, the ``skipped`` folders and the files that git ignores are left out.
    """
    is_left_out = _folder_filter(root, skipped)
    names = list(_expanded(_git_files(root, "--cached", "--others"), root, is_left_out))
    return sorted(_wanted(names or _walk(root, root, is_left_out), root, is_left_out))


def tracked_files(root: Path) -> set[str]:
    """Return the files below ``root`` that have been added to git."""
    return set(_git_files(root, "--cached"))


def stamps(root: Path, skipped: Collection[Path] = ()) -> dict[str, str]:
    """Return the `stamp` of each of the `project_files`.

    Our own results files and reports are left out, and so is a file to which stdout or stderr is redirected. The stamps
    of large files include modification times, so they can be compared only on this machine.
    """
    names = project_files(root, skipped)
    return _stamped(root, names, hash_data=len(names) <= _MAX_FILES)


def ignored_stamps(root: Path, skipped: Collection[Path] = ()) -> dict[str, str] | None:
    """Return the `stamp` of each file below ``root`` that git ignores, such as test data.

    Hidden folders are left out, as are those that `project_files` leaves out. Return None if there are more than
    `MAX_IGNORED_FILES`, since checking a whole data set would take too long.
    """
    is_left_out = _folder_filter(root, skipped)
    entries = _git_files(root, "--others", "--ignored", "--directory")
    visible = [name for name in entries if not re.search(r"(^|/)\.[^/]*/", name)]
    found = _wanted(_expanded(visible, root, is_left_out), root, is_left_out)
    names = list(itertools.islice(found, MAX_IGNORED_FILES + 1))
    return _stamped(root, names, hash_data=False) if len(names) <= MAX_IGNORED_FILES else None


def _stamped(root: Path, names: list[str], hash_data: bool) -> dict[str, str]:
    found, streams = {}, _output_streams()
    for name in names:
        with contextlib.suppress(OSError):  # The file may have been deleted, or be unreadable.
            status = (root / name).stat()
            if not any(os.path.samestat(status, stream) for stream in streams) and not is_own_file(root / name):
                found[name] = stamp(root / name, hash_data or name.endswith(CODE_SUFFIXES))
    return found


def stamp(path: Path, may_read: bool = True) -> str:
    """Return a hash of the file's content, or ``SIZE:MTIME`` if the file is large or ``may_read`` is false."""
    status = path.stat()
    if may_read and stat.S_ISREG(status.st_mode) and status.st_size <= MAX_HASHED_BYTES:
        # Normalise line endings, because git converts them on Windows.
        return digest(path.read_bytes().replace(b"\r\n", b"\n"))
    return f"{status.st_size}:{status.st_mtime_ns}"


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def snapshot(root: Path, before: Mapping[str, str], after: Mapping[str, str], registry: Path) -> Snapshot:
    """Describe the source that the tests ran on, from the stamps taken ``before`` and ``after`` them.

    The ``registry`` file, ``[tool.torch-compat]`` and hidden files are left out, since editing them does not change
    the error that a test raises.
    """
    found: Snapshot = {}
    for name in sorted(before.keys() | after.keys()):
        is_hidden = any(part.startswith(".") and part != ".." for part in name.split("/"))
        if is_hidden or root / name == registry:
            continue
        if before.get(name) == after.get(name):
            found[name] = before[name].partition(":")[0]
        elif name in before and name.endswith(HAND_WRITTEN_SUFFIXES):  # The user edited it while the tests ran.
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


def _git_files(root: Path, *options: str) -> list[str]:
    """Run ``git ls-files`` with ``options``. The list is empty if git is missing or ``root`` is in no repository."""
    command = ["git", "ls-files", "-z", "--exclude-standard", *options]
    try:
        listing = subprocess.run(command, cwd=root, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return []
    return list(filter(None, os.fsdecode(listing).split("\0")))


def _expanded(names: list[str], root: Path, is_left_out: Skip) -> Iterator[str]:
    """Replace each folder in ``names`` with its files. git lists a submodule or a link to a folder as one name."""
    for name in names:
        if not os.path.isdir(os.path.join(root, name)):
            yield name
        elif not is_left_out(root / name):
            yield from _walk(root / name, root, is_left_out)


def _wanted(names: Iterable[str], root: Path, is_left_out: Skip) -> Iterator[str]:
    return (name for name in names if not _LOG_OR_BYTECODE.fullmatch(name) and not is_left_out((root / name).parent))


def _folder_filter(root: Path, skipped: Collection[Path]) -> Skip:
    """Return a function that tells whether a folder below ``root`` is generated, ``skipped``, or inside such a one."""

    @functools.cache
    def is_left_out(folder: Path) -> bool:
        return folder != root and (is_left_out(folder.parent) or folder in skipped or _is_generated(folder))

    return is_left_out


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
