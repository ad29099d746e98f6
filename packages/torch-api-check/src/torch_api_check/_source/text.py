"""Decodes and parses a source file, and maps positions in the parsed source back to the file."""

import ast
import io
import os
import sys
import tokenize
import warnings
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

MAX_SOURCE_BYTES = 5 * 2**20

TOO_DEEP = "it nests too deeply. Split the deepest expression, or exclude the file"
_SYNTAX_REMEDY = "Correct it, or run torch-api on a newer Python than {}.{} if it needs one".format(*sys.version_info)


class Unreadable(Exception):
    """A file or a notebook's cell cannot be checked. The message gives the cause."""


class Origin(NamedTuple):
    """The location in the original file or notebook of one line of parsed source."""

    cell: int
    """The cell's number, counted from 1 over all cells of a notebook. 0 in a Python file."""
    line: int
    shift: int
    """How many characters were taken off the start of the line, such as the six before ``x`` in ``%time x``."""
    written: str
    """The line as its author wrote it."""


@dataclass
class Text:
    """The source of one module. For a notebook, that is its code cells joined, without IPython's own syntax."""

    decoded: str
    """The source with the line ends that it has in the file."""
    encoding: str = "utf-8"
    origins: list[Origin] = field(default_factory=list)
    """The original location of each line of a notebook's source. Empty for a Python file."""
    _characters: dict[int, list[int]] = field(default_factory=dict)

    @cached_property
    def source(self) -> str:
        """The source with a plain newline at the end of each line."""
        return self.decoded.replace("\r\n", "\n").replace("\r", "\n")

    @cached_property
    def lines(self) -> list[str]:
        return self.source.split("\n")

    @cached_property
    def tokens(self) -> list[tokenize.TokenInfo]:
        """The source's tokens. Tokenizing takes longer than parsing, so use this only in the few files that need it."""
        return list(tokenize.generate_tokens(io.StringIO(self.source).readline))

    @cached_property
    def comments(self) -> dict[int, str]:
        """Maps the number of each line that has a comment to that comment."""
        return {token.start[0]: token.string for token in self.tokens if token.type == tokenize.COMMENT}

    def origin(self, line: int) -> Origin:
        return self.origins[line - 1] if self.origins else Origin(0, line, 0, self.lines[line - 1])

    def character(self, line: int, offset: int) -> int:
        """Convert `offset`, a column from `ast` that counts UTF-8 bytes, to a character index in line `line`."""
        text = self.lines[line - 1]
        if text.isascii():
            return offset
        if line not in self._characters:
            starts = [index for index, character in enumerate(text) for _ in character.encode(errors="replace")]
            self._characters[line] = [*starts, len(text)]
        return self._characters[line][offset]


def parse(source: str) -> ast.Module:
    """Parse the source into a syntax tree. Raises `Unreadable` if it is not Python."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source)
    except SyntaxError as error:
        place = f"line {error.lineno}: " if error.lineno else ""
        raise Unreadable(f"it does not parse: {place}{error.msg}. {_SYNTAX_REMEDY}") from None
    except ValueError as error:
        raise Unreadable(f"it does not parse: {error}") from None
    except (RecursionError, MemoryError):
        raise Unreadable(TOO_DEEP) from None


def read_bytes(path: Path, limit: int = MAX_SOURCE_BYTES) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # Without a buffer, thousands of files are read twice as fast.
            if os.fstat(file.fileno()).st_size > limit:
                raise Unreadable(f"it is too large: the limit is {limit >> 20} MB. Split it or exclude it")
            return file.readall()
    except OSError as error:
        raise Unreadable(f"it cannot be read: {error.strerror}") from None


def read_python(path: Path) -> Text:
    return decode_python(read_bytes(path))


def decode_python(data: bytes) -> Text:
    try:
        # Normalise line ends before detecting the encoding. Python treats a lone CR as a line end, but `readline` does
        # not.
        encoding, _ = tokenize.detect_encoding(io.BytesIO(data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")).readline)
        return Text(data.decode(encoding), encoding)
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise Unreadable(f"it cannot be decoded: {error}. Save it as UTF-8") from None
