"""Building an sdist, and a wheel from it, whose bytes depend on the commit alone."""

import gzip
import io
import os
import shutil
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tools.commands import run
from tools.workspace import Package


@dataclass(frozen=True)
class Archives:
    wheel: Path
    sdist: Path


def build(package: Package, commit_time: int, destination: Path) -> Archives:
    """Build a package of an exported tree with the running environment's pinned tools."""
    foreign = ("SETUPTOOLS_", "VCS_VERSIONING_", "DIST_EXTRA_CONFIG", "PYTHONPATH", "TWINE_")
    variables = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    with tempfile.TemporaryDirectory(prefix="build-") as scratch:
        # An empty home keeps ~/.pydistutils.cfg out.
        variables |= {"SOURCE_DATE_EPOCH": str(commit_time), "TZ": "UTC", "HOME": scratch, "USERPROFILE": scratch}
        _reset_modes(package.path)
        # With neither --sdist nor --wheel, build makes the wheel from the sdist.
        command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", scratch, package.path]
        umask = -1 if os.name == "nt" else 0o022
        run(command, failure=f"Building {package.name} failed.", cwd=Path(scratch), env=variables, umask=umask)
        (wheel,), (sdist,) = Path(scratch).glob("*.whl"), Path(scratch).glob("*.tar.gz")
        archives = Archives(destination / wheel.name, destination / sdist.name)
        shutil.copyfile(wheel, archives.wheel)
        _repack(sdist, archives.sdist, commit_time)
    return archives


def _reset_modes(folder: Path) -> None:
    """The wheel records the modes of source files, which the export made under the user's umask."""
    for path in folder.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)


def _repack(sdist: Path, target: Path, time: int) -> None:
    """setuptools ignores SOURCE_DATE_EPOCH in sdists, so order, times, owners and modes are set here."""
    packed = io.BytesIO()
    with tarfile.open(sdist) as old, tarfile.open(fileobj=packed, mode="w", format=tarfile.PAX_FORMAT) as new:
        for member in sorted(old, key=lambda member: member.name):
            entry = tarfile.TarInfo(member.name)
            entry.type, entry.size, entry.mtime = member.type, member.size, time
            entry.mode = 0o755 if member.isdir() else 0o644
            new.addfile(entry, old.extractfile(member))
    with target.open("wb") as file, gzip.GzipFile(filename="", mode="wb", fileobj=file, mtime=time) as zipped:
        zipped.write(packed.getvalue())
