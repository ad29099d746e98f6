"""Reads the shared libraries and the metadata of a wheel. A lone ``.so`` file counts as a wheel without metadata."""

import email.parser
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from email.message import Message
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO

from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.tags import Tag, parse_tag

from .._common.requirement_lines import TORCH_PACKAGES, leading_name
from .elf import MAGIC, Library, NotForLinuxError, UnreadableError, read_library

MAX_BYTES = 16 * 2**30
"""The limit on an input file's size, both packed and unpacked."""
MAX_RATIO, ANY_RATIO_BYTES = 50, 512 * 2**20
"""A wheel may unpack to `MAX_RATIO` times its size or to `ANY_RATIO_BYTES`, whichever is larger.

For comparison, compiled code compresses to about a quarter of its size.
"""
MAX_FILES = 200_000
MAX_METADATA_BYTES = 8 * 2**20
ONLY_LINUX = "Only torch's builds for Linux on x86-64 are known"

_LIBRARY_NAME = re.compile(r"\.so(\.\d+)*$")
_OTHER_PLATFORMS_NAME = re.compile(r"\.(pyd|dll|dylib)$", re.IGNORECASE)
_OTHER_PLATFORMS_MAGIC = (b"MZ", b"\xcf\xfa\xed\xfe", b"\xce\xfa\xed\xfe", b"\xca\xfe\xba\xbe")
_KNOWN_PLATFORM = re.compile(r"any|(many)?linux\w*_x86_64")
_CHUNK = 2**20


@dataclass(frozen=True)
class Contents:
    libraries: list[Library]
    tags: frozenset[Tag] = frozenset()
    requirements: list[Requirement] | None = None
    """The wheel's ``Requires-Dist`` lines. None if the input is a shared library and not a wheel."""
    pythons: SpecifierSet = field(default_factory=SpecifierSet)


def read_contents(path: Path, exclude: Sequence[str] = ()) -> Contents:
    try:
        if path.exists() and not path.is_file():
            raise UnreadableError("is not a file. Name wheels or shared libraries, as in dist/*.whl")
        if (size := path.stat().st_size) > MAX_BYTES:
            raise UnreadableError(f"is larger than the limit of {MAX_BYTES >> 30} GB")
        with path.open("rb") as stream:
            start = stream.read(len(MAGIC))
            if start == MAGIC:
                return Contents([read_library(path.name, stream)])
            _refuse_other_platform(start)
            with zipfile.ZipFile(stream) as archive:
                _refuse_oversized(archive, size)
                return _read_wheel(path.name, archive, exclude)
    except NotForLinuxError as error:
        raise UnreadableError(f"{error}. {ONLY_LINUX}") from None
    except OSError as error:
        raise UnreadableError(f"cannot be read: {error.strerror or error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        cause = f"is damaged, or is no wheel or shared library ({error or 'it is cut short'})"
        raise UnreadableError(f"{cause}. Build or download it again") from None


def _refuse_other_platform(start: bytes) -> None:
    if start.startswith(_OTHER_PLATFORMS_MAGIC):
        raise NotForLinuxError(f"is for another platform ({'Windows' if start.startswith(b'MZ') else 'macOS'})")


def _refuse_oversized(archive: zipfile.ZipFile, size: int) -> None:
    """Raise `UnreadableError` if `archive` has too many files or too much data, or an unusual compression.

    zipfile never unpacks more of a deflated file than the archive declares, so checking the declared sizes is enough.
    """
    members = archive.infolist()
    if len(members) > MAX_FILES:
        raise UnreadableError(f"has more than the limit of {MAX_FILES:,} files")
    unpacked, limit = sum(each.file_size for each in members), min(max(ANY_RATIO_BYTES, MAX_RATIO * size), MAX_BYTES)
    if unpacked > limit:
        raise UnreadableError(
            f"unpacks to {unpacked >> 20:,} MB. The limit for a file of its size is {limit >> 20:,} MB"
        )
    if any(each.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for each in members):
        raise UnreadableError("is compressed with another method than deflate. Pack it again with `wheel pack`")


def _read_wheel(filename: str, archive: zipfile.ZipFile, exclude: Sequence[str]) -> Contents:
    # Use the tags in the file's name, as installers do. Fall back on the tags inside the wheel if it was renamed.
    named = re.fullmatch(r".+?-\d[^-]*(?:-\d[^-]*)?-([^-]+-[^-]+-[^-]+)\.whl", filename)
    written = [named[1]] if named else _headers(archive, "WHEEL").get_all("Tag", [])
    tags = frozenset(tag for text in written for tag in parse_tag(str(text).strip()))
    if tags and not any(_KNOWN_PLATFORM.fullmatch(tag.platform) for tag in tags):
        raise NotForLinuxError(f"is for another platform ({min(tag.platform for tag in tags)})")
    metadata = _headers(archive, "METADATA")
    requirements = list(_requirements(metadata.get_all("Requires-Dist", [])))
    try:
        pythons = SpecifierSet(str(metadata.get("Requires-Python", "")))
    except InvalidSpecifier:  # Ignore an invalid Requires-Python, as installers do.
        pythons = SpecifierSet()

    members = [each for each in archive.infolist() if not any(fnmatchcase(each.filename, glob) for glob in exclude)]
    libraries = list(_libraries(archive, members))
    if not libraries and (other := next((m for m in members if _OTHER_PLATFORMS_NAME.search(m.filename)), None)):
        raise NotForLinuxError(f"is for another platform (it holds {other.filename})")
    return Contents(libraries, tags, requirements, pythons)


def _requirements(lines: Sequence[object]) -> Iterator[Requirement]:
    """Parse ``Requires-Dist`` lines. Older wheels often have invalid ones, so skip those unless they concern torch."""
    for line in (" ".join(str(each).split()) for each in lines):
        try:
            requirement = Requirement(line)
            # Try each clause now, since a version number with thousands of digits raises only when it is compared.
            for clause in requirement.specifier:
                clause.contains("1")
        except ValueError:
            if leading_name(line) in TORCH_PACKAGES:
                raise UnreadableError(f"has an invalid Requires-Dist ({line[:80]}). Correct it") from None
        else:
            yield requirement


def _headers(archive: zipfile.ZipFile, name: str) -> Message:
    found = [each for each in archive.infolist() if re.fullmatch(rf"[^/]+\.dist-info/{name}", each.filename)]
    if len(found) != 1:
        raise ValueError(f"it has {len(found)} files named *.dist-info/{name}, not one")
    if found[0].file_size > MAX_METADATA_BYTES:
        raise UnreadableError(f"has a {name} file that is larger than the limit of {MAX_METADATA_BYTES >> 20} MB")
    with archive.open(found[0]) as stream:
        return email.parser.HeaderParser().parsestr(stream.read(MAX_METADATA_BYTES).decode("utf-8-sig", "replace"))


def _libraries(archive: zipfile.ZipFile, members: Sequence[zipfile.ZipInfo]) -> Iterator[Library]:
    for member in members:
        is_named_so = _LIBRARY_NAME.search(member.filename)
        with archive.open(member) as stream:
            start = stream.read(len(MAGIC))
            try:
                if start == MAGIC:
                    yield _unpacked_library(member.filename, stream)
                elif is_named_so:
                    _refuse_other_platform(start)
                    raise UnreadableError("is not a shared library. Build it again, or leave it out with --exclude")
            except UnreadableError as error:
                # Skip an ELF file that is not a Linux library unless it is named like one. It may be a program, an
                # object file or GPU code.
                if is_named_so or not isinstance(error, NotForLinuxError):
                    raise type(error)(f"holds {member.filename}, which {error}") from None
            while stream.read(_CHUNK):  # Read to the end, which makes zipfile verify the checksum.
                pass


def _unpacked_library(path: str, after_magic: IO[bytes]) -> Library:
    """Copy a library from the wheel to a temporary file, and parse the copy.

    Parsing needs random access, and each backward seek in a compressed file would decompress it again.
    """
    with tempfile.TemporaryFile() as copy:
        copy.write(MAGIC)
        shutil.copyfileobj(after_magic, copy, _CHUNK)
        copy.flush()
        return read_library(path, copy)
