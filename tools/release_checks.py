"""Checks this repository's own rules for a package, in addition to sure-release's general checks.

sure-release runs this module as one of its `extra-checks`. It runs in a temporary clone of HEAD, and the first `python`
on PATH is a clean environment with the wheel installed.
"""

import os
import shutil
import sys
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from sure_release import Stamp
from sure_release.scheme import GENERATED_FILE
from tools.commands import git, run
from tools.environments import install
from tools.errors import ToolError
from tools.examples import example_source, run_examples
from tools.interface import snapshots
from tools.workspace import ROOT, Package, find_packages

Files = dict[str, bytes]


def check(name: str, wheel: Path, sdist: Path, previous: str) -> None:
    """Check one package's wheel and sdist. `previous` is the commit of its last release, or is empty."""
    (package,) = (each for each in find_packages() if each.name == name)
    time, commit = git(ROOT, "log", "-1", "--no-show-signature", "--format=%ct %H").split()
    stamp, python = Stamp.of(int(time), commit), shutil.which("python")
    assert python is not None
    if problems := list(_archive_problems(package, wheel, sdist, stamp)):
        raise ToolError("\n  ".join([f"The build of {name} is wrong. Fix the package and commit:", *problems]))
    _check_reported_version(package, python, stamp)
    _check_interface(name, snapshots.package_items(name, python), previous)
    _check_interface(snapshots.NOX, snapshots.nox_items(ROOT, sys.executable), previous)

    readme = (package.path / "README.md").read_text(encoding="utf-8")
    if "\nimport torch\n" in f"\n{example_source(readme)}" and not package.needs_torch:
        install(python, "torch")  # the README's example assumes that the user already has torch
    run_examples(readme, f"packages/{name}/README.md", python)


def _check_reported_version(package: Package, python: str, stamp: Stamp) -> None:
    code = f"import {package.import_name} as p; print(p.__version__, p.__long_version__)"
    reported = run([python, "-I", "-c", code], failure=f"{package.name} must have __version__ and __long_version__.")
    if reported.split()[-2:] != list(stamp):
        raise ToolError(f"{package.name} reports {reported.split()}, not {list(stamp)}. Use {GENERATED_FILE}.")


def _check_interface(name: str, found: set[str], previous: str) -> None:
    """Raise if the interface snapshot `name` lists an item, such as a command option, that is not in `found`.

    The snapshot is read both at HEAD and at `previous`, the last release, so that deleting a line from it does not hide
    a removal.
    """
    path, promised = snapshots.snapshot_path(name), set[str]()
    for commit in filter(None, ("HEAD", previous)):
        if git(ROOT, "ls-tree", commit, "--", path):
            promised |= snapshots.parse(git(ROOT, "cat-file", "blob", f"{commit}:{path}"), name)
    snapshots.refuse_removals(name, promised, found, os.environ.get("SURE_RELEASE_ACCEPTED", "").splitlines())


def _archive_problems(package: Package, wheel: Path, sdist: Path, stamp: Stamp) -> Iterator[str]:
    """Yield a message for each problem with the name or contents of `wheel` and `sdist`.

    Each archive must hold exactly the committed files, the copies of common/ and the generated version file.
    """
    stem, source = f"{package.file_prefix}-{stamp.version}", f"src/{package.import_name}"
    if wheel.name != f"{stem}-py3-none-any.whl":
        yield f"{wheel.name} should be named {stem}-py3-none-any.whl"
    committed = filter(None, git(package.path, "ls-files", "-z").split("\0"))
    expected = {name: (package.path / name).read_bytes() for name in committed}
    yield from (f"{name} is not committed" for name in ("LICENSE", f"{source}/py.typed") if name not in expected)
    if f"{source}/_common/__init__.py" in expected:
        expected = {f"{source}/_common/{file.name}": file.read_bytes() for file in ROOT.glob("common/*.py")} | expected
    expected[f"{source}/{GENERATED_FILE}"] = stamp.source().encode()

    for_wheel = {name.removeprefix("src/"): data for name, data in expected.items() if name.startswith(f"{source}/")}
    for_wheel[f"{stem}.dist-info/licenses/LICENSE"] = expected.get("LICENSE", b"")
    with zipfile.ZipFile(wheel) as archive:
        in_wheel = {name: archive.read(name) for name in archive.namelist()}
    yield from _differences("wheel", for_wheel, in_wheel, made_by_build=(f"{stem}.dist-info/",))

    del expected["pyproject.toml"]  # not compared, because sure-release writes the version into this file
    with tarfile.open(sdist) as tar:
        in_sdist = {each.name.removeprefix(f"{stem}/"): data.read() for each in tar if (data := tar.extractfile(each))}
    made_by_build = ("PKG-INFO", "pyproject.toml", "setup.cfg", f"src/{package.file_prefix}.egg-info/")
    yield from _differences("sdist", expected, in_sdist, made_by_build)


def _differences(kind: str, expected: Files, actual: Files, made_by_build: tuple[str, ...]) -> Iterator[str]:
    for name in sorted(expected.keys() | actual.keys()):
        if name not in actual:
            yield f"the {kind} lacks {name} (list data files in [tool.setuptools.package-data] or MANIFEST.in)"
        elif name not in expected:
            if not name.startswith(made_by_build):
                yield f"the {kind} has {name}, which does not belong in it"
        elif actual[name] != expected[name]:
            yield f"{name} in the {kind} is not what this commit gives"


if __name__ == "__main__":
    try:
        check(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4])
    except ToolError as error:
        sys.exit(f"error: {error}")
