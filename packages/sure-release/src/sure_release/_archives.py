"""Reads wheels, and reads and writes sdists."""

import functools
import gzip
import io
import tarfile
import zipfile
import zlib
from dataclasses import dataclass
from email import message_from_bytes
from pathlib import Path, PurePosixPath

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from ._errors import ReleaseError

SOURCE_SUFFIXES = (".py", ".pyi")
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


@dataclass(frozen=True)
class Metadata:
    name: str
    """The package's name in canonical form: lower case, with hyphens."""
    version: Version
    requirements: tuple[Requirement, ...] = ()
    classifiers: tuple[str, ...] = ()

    @classmethod
    def parse(cls, content: bytes, source: str) -> "Metadata":
        fields = message_from_bytes(content)
        try:
            return cls(
                canonicalize_name(str(fields["Name"])),
                Version(str(fields["Version"])),
                tuple(Requirement(str(line)) for line in fields.get_all("Requires-Dist", ())),
                tuple(map(str, fields.get_all("Classifier", ()))),
            )
        except (InvalidVersion, InvalidRequirement) as error:
            raise ReleaseError(f"The metadata of {source} is invalid. Correct the package.\n{error}") from None


class Wheel:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.files: set[PurePosixPath] = set()
        """The files that the wheel installs into site-packages, apart from its metadata."""
        self.sources: dict[PurePosixPath, bytes] = {}
        """The contents of the Python files among `files`."""
        self.lfs_pointers: list[PurePosixPath] = []
        self._metadata = b""
        try:
            with zipfile.ZipFile(path) as archive:
                for entry in archive.infolist():
                    if not entry.is_dir():
                        self._add(PurePosixPath(entry.filename), archive.read(entry))
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise ReleaseError(f"{path.name} is damaged ({error}). Build or download it again.") from None

    def _add(self, name: PurePosixPath, content: bytes) -> None:
        top, *rest = name.parts
        if top.endswith(".dist-info"):
            self._metadata = content if rest == ["METADATA"] else self._metadata
            return
        if top.endswith(".data"):
            if rest[0] not in ("purelib", "platlib"):
                return
            name = PurePosixPath(*rest[1:])
        if name.is_absolute() or ".." in name.parts:
            return
        self.files.add(name)
        if name.suffix in SOURCE_SUFFIXES:
            self.sources[name] = content
        if content.startswith(_LFS_POINTER):
            self.lfs_pointers.append(name)

    @functools.cached_property
    def metadata(self) -> Metadata:
        return Metadata.parse(self._metadata, self.path.name)

    @property
    def is_pure(self) -> bool:
        return self.path.name.endswith("-any.whl")


@dataclass
class Sdist:
    """An sdist in memory. Paths are relative to its single top folder."""

    top: str
    files: dict[PurePosixPath, bytes]
    executable: set[PurePosixPath]

    @classmethod
    def read(cls, path: Path, source: Path) -> "Sdist":
        """Read the sdist at `path`, which was built from the folder `source`.

        A symbolic link in the archive is replaced with the file that it points to in `source`.
        """
        sdist = cls("", {}, set())
        try:
            with tarfile.open(path) as archive:
                for member in archive:
                    top, *parts = PurePosixPath(member.name).parts
                    if top == "/" or ".." in (top, *parts):
                        raise tarfile.TarError(f"{member.name} lies outside its folder")
                    sdist.top, name = top, PurePosixPath(*parts)
                    if member.issym():
                        sdist.files |= _follow(source, name)
                    elif content := archive.extractfile(member):
                        sdist.files[name] = content.read()
                        if member.mode & 0o100:
                            sdist.executable.add(name)
        except tarfile.TarError as error:
            raise ReleaseError(f"The sdist {path.name} cannot be unpacked: {error}. Correct the build.") from None
        return sdist

    @staticmethod
    def names(path: Path) -> list[str]:
        """Return the names of the members of the sdist at `path`."""
        with tarfile.open(path) as archive:
            return archive.getnames()

    def write(self, path: Path, time: int) -> None:
        """Write the sdist reproducibly: with sorted entries, the timestamp `time`, and fixed owners and modes.

        setuptools and other back ends let those vary from build to build, so their archive has to be repacked.
        """
        folders = {folder for name in self.files for folder in name.parents}
        with (
            path.open("wb") as file,
            gzip.GzipFile(filename="", mode="wb", fileobj=file, mtime=time) as zipped,
            tarfile.open(fileobj=zipped, mode="w", format=tarfile.PAX_FORMAT) as archive,
        ):
            for name in sorted({*self.files, *folders}, key=lambda name: str(self.top / name)):
                entry, content = tarfile.TarInfo(str(self.top / name)), self.files.get(name, b"")
                entry.type = tarfile.DIRTYPE if name in folders else tarfile.REGTYPE
                entry.size, entry.mtime, entry.mode = len(content), time, self._mode(name)
                archive.addfile(entry, io.BytesIO(content))

    def unpack(self, folder: Path) -> Path:
        for name, content in self.files.items():
            file = folder / self.top / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
            file.chmod(self._mode(name))
        return folder / self.top

    def _mode(self, name: PurePosixPath) -> int:
        return 0o644 if name in self.files and name not in self.executable else 0o755


def _follow(source: Path, link: PurePosixPath) -> dict[PurePosixPath, bytes]:
    """Return the content of the file that `link` points to or, for a link to a folder, of each file in that folder."""
    files = (file for file in (source / link, *(source / link).rglob("*")) if file.is_file())
    return {PurePosixPath(file.relative_to(source).as_posix()): file.read_bytes() for file in files}
