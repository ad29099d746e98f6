"""Reads the symbols and libraries that a shared library for Linux on x86-64 needs, and the symbols it defines."""

import itertools
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from elftools.common.exceptions import ELFError
from elftools.construct import ConstructError
from elftools.elf.elffile import ELFFile

MAGIC = b"\x7fELF"
MAX_TABLE_BYTES = 256 * 2**20
_MAX_ENTRIES = 10_000
"""The limit on the number of sections, needed libraries and symbol versions. Real libraries have dozens."""
_SYMBOL = struct.Struct("<IBxH16x")  # Elf64_Sym: the name's offset, the binding and type, and the section
_LOCAL, _WEAK = 0, 2
_LINUX_ABIS = ("ELFOSABI_SYSV", "ELFOSABI_LINUX")
_PARSER_ERRORS = (ELFError, ConstructError, struct.error, ValueError, LookupError, TypeError, AttributeError)
"""The exceptions that pyelftools raises on damaged input, which are not limited to its own `ELFError`."""


class UnreadableError(Exception):
    """The file cannot be checked. The message completes a sentence that starts with the file's name."""


class NotForLinuxError(UnreadableError):
    """The file is not damaged, but it is not a shared library for Linux on x86-64."""


@dataclass(frozen=True, eq=False)
class Library:
    path: str
    soname: str | None
    needed: tuple[str, ...]
    defined: frozenset[str]
    undefined: dict[str, str | None]
    """The non-weak symbols that the library needs. A versioned symbol maps to its library, any other to None."""

    @property
    def names(self) -> set[str]:
        """The names by which another library can ask for this one."""
        return {self.path.rpartition("/")[2], *([self.soname] if self.soname else [])}


def read_library(path: str, stream: IO[bytes]) -> Library:
    try:
        return _read(path, ELFFile(stream))
    except (*_PARSER_ERRORS, AssertionError, OverflowError, RecursionError, OSError) as error:
        raise UnreadableError(f"is a damaged library ({error}). Build or download it again") from None


def _read(path: str, elf: Any) -> Library:
    if (elf["e_machine"], elf.elfclass) != ("EM_X86_64", 64) or elf["e_ident"]["EI_OSABI"] not in _LINUX_ABIS:
        system = str(elf["e_ident"]["EI_OSABI"]).removeprefix("ELFOSABI_")
        raise NotForLinuxError(f"is for another platform ({elf.get_machine_arch()}, {elf.elfclass} bits, {system})")
    if elf["e_type"] != "ET_DYN":
        raise NotForLinuxError("is not a shared library")
    if not 0 < elf.num_sections() <= _MAX_ENTRIES:
        raise ValueError(f"it has {elf.num_sections()} section headers")
    sections = {section["sh_type"]: section for section in elf.iter_sections()}
    if "SHT_DYNSYM" not in sections or "SHT_DYNAMIC" not in sections:
        raise NotForLinuxError("is not a shared library")  # such as a file of debug information
    tags = list(_limited(sections["SHT_DYNAMIC"].iter_tags()))
    table = _bytes_of(sections["SHT_DYNSYM"])
    strings = _bytes_of(sections["SHT_DYNSYM"].stringtable).decode("latin-1")

    library_of_version = {}
    if needs := sections.get("SHT_GNU_verneed"):
        pairs = ((each["vna_other"], need.name) for need, versions in needs.iter_versions() for each in versions)
        library_of_version = dict(_limited(pairs))
    versions = _bytes_of(sections["SHT_GNU_versym"]) if library_of_version else b""

    # Unpack the symbol table directly. pyelftools takes 50 times as long for each symbol, and a library can have a few
    # hundred thousand.
    defined, undefined, length = set(), {}, 0
    for index, (offset, info, section) in enumerate(_SYMBOL.iter_unpack(table)):
        if info >> 4 == _LOCAL:
            continue
        name = strings[offset : strings.index("\0", offset)]
        if (length := length + len(name)) > MAX_TABLE_BYTES:
            raise ValueError(f"its symbols' names take more than {MAX_TABLE_BYTES >> 20} MB")
        if section:
            defined.add(name)
        elif info >> 4 != _WEAK:
            version = int.from_bytes(versions[2 * index : 2 * index + 2], "little") & 0x7FFF
            undefined[name] = library_of_version.get(version)
    return Library(
        path,
        next((tag.soname for tag in tags if tag["d_tag"] == "DT_SONAME"), None),
        tuple(tag.needed for tag in tags if tag["d_tag"] == "DT_NEEDED"),
        frozenset(defined),
        undefined,
    )


def _limited(entries: Iterator[Any]) -> Iterator[Any]:
    yield from itertools.islice(entries, _MAX_ENTRIES)
    if next(entries, None) is not None:
        raise ValueError(f"one of its tables has more than {_MAX_ENTRIES} entries")


def _bytes_of(section: Any) -> bytes:
    """Return the bytes of `section`. Unlike `section.data()`, check the size first and never decompress."""
    start, size, stream = section["sh_offset"], section["sh_size"], section.stream
    if start + size > stream.seek(0, os.SEEK_END):
        raise ValueError("it is cut short")
    if size > MAX_TABLE_BYTES:
        raise ValueError(f"one of its tables is larger than {MAX_TABLE_BYTES >> 20} MB")
    stream.seek(start)
    return bytes(stream.read(size))
