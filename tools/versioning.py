"""Gives our packages sure-release's commit-time version when they are built from a clone or a `git archive`.

Each package's setup.py runs this file by path inside an isolated build, so it imports nothing from `tools`.

The version contains the commit's time, but setuptools-scm reports only its date. So we give it the Unix time as a
fake tag, both in the output of its describe command and in `.git_archival.txt`. Real tags and the depth of a clone do
not affect the version.
"""

import os
import re
import runpy
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sure_release.scheme import GENERATED_FILE, Stamp
else:
    # sure-release is not published on an index, so an isolated build cannot install it. Its version scheme is one
    # self-contained file, so load that file by path.
    _SCHEME = runpy.run_path(str(Path(__file__).parents[1] / "packages/sure-release/src/sure_release/scheme.py"))
    GENERATED_FILE, Stamp = _SCHEME["GENERATED_FILE"], _SCHEME["Stamp"]

_OVERRIDE = "SETUPTOOLS_SCM_PRETEND_VERSION"
_LONG_VERSION = re.compile(r"(1\.\d{8}\.(?:0|[1-9]\d{0,5}))\+git\.[0-9a-f]{7}(?:\.dirty)?")
# Matches our .git_archival.txt after `git archive` has filled it in. The `project` line distinguishes it from another
# project's file.
_OUR_ARCHIVAL = re.compile(
    rb"project: torch-infra\s+node: [0-9a-f]+\s+node-date: \S+\s+describe-name: \d+-0-g[0-9a-f]{40,}\s*"
)
_MAX_ARCHIVAL_BYTES = 4096
# Git sets these variables when it runs a hook. If we passed them on, they would point git at another repository.
GIT_LOCATION_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")


class UnknownVersion(Exception):
    """The commit of the source tree cannot be determined. The message gives the remedy."""


def read_stamp(root: Path) -> Stamp:
    """Return the version of the clone or unpacked `git archive` at `root`. Ignore repositories in parent folders."""
    override = _read_override()
    try:
        stamp = _read_tree(root)
    except UnknownVersion:
        if override is None:
            raise
        return override
    if override not in (None, stamp):
        raise UnknownVersion(f"{_OVERRIDE} contradicts this tree, which is {stamp.long_version}. Unset the variable.")
    return stamp


def setup_package(package: Path) -> None:
    """Write the version file of the package in the folder `package`, and run setuptools on the package."""
    from setuptools import setup

    try:
        stamp = read_stamp(package.parent.parent)
    except UnknownVersion as error:
        raise SystemExit(f"error: cannot tell the version of {package.name}: {error}") from None

    import_packages = [init.parent for init in package.glob("src/*/__init__.py")]
    if len(import_packages) != 1:
        raise SystemExit(f"error: {package} needs exactly one src/NAME/__init__.py, and has {len(import_packages)}.")
    generated = import_packages[0] / GENERATED_FILE
    content = stamp.source().encode()
    if not generated.is_file() or generated.read_bytes() != content:
        generated.write_bytes(content)

    # In a clone, setuptools-scm would add every committed file to the sdist. Turn that off, so that a clone and an
    # archive give the same files.
    os.environ["SETUPTOOLS_SCM_IGNORE_VCS_ROOTS"] = str(package.parent.parent)
    # A build/lib left by an earlier build would ship modules that have since been deleted.
    with tempfile.TemporaryDirectory(prefix="build-") as build_base:
        setup(version=stamp.version, options={"build": {"build_base": build_base}})


def _read_override() -> Stamp | None:
    text = os.environ.get(_OVERRIDE)
    if not text:
        return None
    match = _LONG_VERSION.fullmatch(text)
    if match is None:
        raise UnknownVersion(
            f"{_OVERRIDE} is {text!r}, which is not a long version such as 1.20240715.135107+git.23d666c. "
            "Unset the variable, or give it the time and hash of the commit that this tree came from."
        )
    return Stamp(match[1], text)


def _read_tree(root: Path) -> Stamp:
    from setuptools_scm import get_version

    with _without_overrides():
        if (root / ".git").exists():
            _git(root, "rev-parse", "--verify", "HEAD")
            # setuptools-scm's own dirty check ignores untracked files, but a build includes them.
            dirty = bool(_git(root, "status", "--porcelain", "--untracked-files=normal"))
        elif _is_our_archive(root):
            dirty = False
        else:
            raise UnknownVersion(
                f"{root} is neither a git clone nor an unpacked `git archive` of this project. Build from one of those "
                f"or from an sdist, or set {_OVERRIDE} to the long version of the commit that this tree came from."
            )
        described = get_version(
            root=root,
            fallback_root=root,
            version_scheme=lambda found: str(found.tag),
            local_scheme=lambda found: f"+{(found.node or '').removeprefix('g')}",
            scm={"git": {"describe_command": ["git", "log", "-1", "--no-show-signature", "--format=%ct-0-g%H"]}},
        )
    committed_at, _, commit = described.partition("+")
    if not (committed_at.isdigit() and len(commit) >= 7):
        raise UnknownVersion(f"setuptools-scm described {root} as {described!r}. Check that `git log -1` works there.")
    return Stamp.of(int(committed_at), commit, dirty=dirty)


def _is_our_archive(root: Path) -> bool:
    archival = root / ".git_archival.txt"
    is_small = archival.is_file() and archival.stat().st_size <= _MAX_ARCHIVAL_BYTES
    return is_small and _OUR_ARCHIVAL.fullmatch(archival.read_bytes()) is not None


def _git(root: Path, *args: str) -> str:
    command = ["git", "--no-optional-locks", f"--git-dir={root / '.git'}", f"--work-tree={root}", *args]
    try:
        return subprocess.run(command, cwd=root, capture_output=True, check=True, text=True, errors="replace").stdout
    except FileNotFoundError:
        raise UnknownVersion("git is not on PATH. Install it, or build from an sdist.") from None
    except subprocess.CalledProcessError as error:
        raise UnknownVersion(
            f"`git {args[0]}` failed in {root}: {error.stderr.strip()}\nBuild in an intact clone that has a commit."
        ) from None


@contextmanager
def _without_overrides() -> Iterator[None]:
    prefixes = ("SETUPTOOLS_SCM_PRETEND", "VCS_VERSIONING_PRETEND", *GIT_LOCATION_VARIABLES)
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(prefixes)}
    try:
        yield
    finally:
        os.environ.update(hidden)
