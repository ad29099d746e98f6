"""Checks on a package's built archives."""

import sys
import tarfile
import zipfile
from collections.abc import Iterator, Sequence
from email.parser import BytesHeaderParser

from tools.commands import run
from tools.environments import temporary_environment
from tools.errors import ToolError
from tools.examples import run_examples
from tools.interface.snapshots import package_items
from tools.release.build import Archives
from tools.versioning import GENERATED_FILE, Stamp
from tools.workspace import Package

Files = dict[str, bytes]


def committed_files(package: Package) -> Files:
    """The files of an exported package. Read them before a build adds its own."""
    files = (path for path in package.path.rglob("*") if path.is_file())
    return {path.relative_to(package.path).as_posix(): path.read_bytes() for path in files}


def check_archives(package: Package, committed: Files, archives: Archives, stamp: Stamp) -> None:
    """Names, metadata and contents must all say the same as the commit."""
    if problems := list(_problems(package, committed, archives, stamp)):
        raise ToolError("\n  ".join([f"The build of {package.name} is wrong. Fix the package and commit:", *problems]))
    command = [sys.executable, "-m", "twine", "--no-color", "check", "--strict", archives.wheel, archives.sdist]
    run(command, failure=f"An index would not show {package.name} properly. Fix its README or metadata.")


def check_install(package: Package, archives: Archives, stamp: Stamp, siblings: Sequence[Package]) -> set[str]:
    """Install the wheel outside the checkout, with only what it depends on, and run its README's example.

    Returns the interface that the installed wheel has, as the items of a snapshot.
    """
    with temporary_environment() as environment:
        # By path, since on an index a sibling's name may belong to a stranger.
        environment.install(archives.wheel, *(sibling.path for sibling in siblings))
        code = f"import {package.import_name} as p; print(p.__version__, p.__long_version__)"
        failure = f"{package.name} must import when installed alone, and have __version__ and __long_version__."
        command = [environment.python, "-c", code]
        reported = run(command, failure=failure, cwd=environment.path, env=environment.variables).split()
        if reported[-2:] != list(stamp):
            raise ToolError(f"{package.name} reports {reported}, not {list(stamp)}. Import both from {GENERATED_FILE}.")
        readme = (package.path / "README.md").read_text(encoding="utf-8")
        run_examples(readme, f"packages/{package.name}/README.md", environment.python, environment.variables)
        return package_items(package.name, environment.python, environment.variables)


def _problems(package: Package, committed: Files, archives: Archives, stamp: Stamp) -> Iterator[str]:
    stem = f"{package.file_prefix}-{stamp.version}"
    for file, name in ((archives.wheel, f"{stem}-py3-none-any.whl"), (archives.sdist, f"{stem}.tar.gz")):
        if file.name != name:
            yield f"{file.name} should be named {name}"
            return
    with zipfile.ZipFile(archives.wheel) as archive:
        wheel = {name: archive.read(name) for name in archive.namelist()}
    with tarfile.open(archives.sdist) as tar:
        sdist = {each.name.removeprefix(f"{stem}/"): data.read() for each in tar if (data := tar.extractfile(each))}

    source = f"src/{package.import_name}"
    for name in ("LICENSE", f"{source}/py.typed"):
        if name not in committed:
            yield f"{name} is not committed"
    expected = committed | {f"{source}/{GENERATED_FILE}": stamp.source().encode()}

    in_wheel = {name.removeprefix("src/"): data for name, data in expected.items() if name.startswith(f"{source}/")}
    info = f"{stem}.dist-info"
    if "LICENSE" in committed:
        in_wheel[f"{info}/licenses/LICENSE"] = committed["LICENSE"]
    yield from _differences("wheel", in_wheel, wheel, made_by_build=(f"{info}/",))
    made_by_build = ("PKG-INFO", "setup.cfg", f"src/{package.file_prefix}.egg-info/")
    yield from _differences("sdist", expected, sdist, made_by_build)

    for kind, text in (("wheel", wheel.get(f"{info}/METADATA", b"")), ("sdist", sdist.get("PKG-INFO", b""))):
        metadata = BytesHeaderParser().parsebytes(text)
        # This also keeps out a +local part, which public indexes reject and twine does not notice.
        if (metadata["Name"], metadata["Version"]) != (package.name, stamp.version):
            yield f"the {kind}'s metadata says {metadata['Name']} {metadata['Version']}, not {stamp.version}"


def _differences(kind: str, expected: Files, actual: Files, made_by_build: tuple[str, ...]) -> Iterator[str]:
    for name in sorted(expected.keys() | actual.keys()):
        if name not in actual:
            yield f"the {kind} lacks {name} (list data files in [tool.setuptools.package-data] or MANIFEST.in)"
        elif name not in expected:
            if not name.startswith(made_by_build):
                yield f"the {kind} has {name}, which does not belong in it"
        elif actual[name] != expected[name]:
            yield f"{name} in the {kind} is not what this commit gives"
