"""Reads a module's top-level functions and classes by text searches, which is much faster than parsing the module.

The answers only tell whether the module is worth parsing. Where a search finds nothing, the caller parses the module.
"""

import re
from typing import NamedTuple

from .._source.project import has_word
from .meanings import OwnModule

_NEXT_DEFINITION = re.compile(rb"\n(?:def|class) ")
_CLASS_HEADING = re.compile(rb"class \w+(?:\(([\w\s.,]*)\))?:")
_FROM_IMPORT = re.compile(rb"\nfrom (\.*)([\w.]*) import (\([^)]*\)|.*)")


class Definition(NamedTuple):
    """A top-level function or class in a module of the project, found by a text search."""

    module: OwnModule
    name: str
    content: bytes
    begin: int
    """The offset of the word ``def`` or ``class`` in `content`, which is the module's source."""

    def has_match(self, pattern: re.Pattern[bytes]) -> bool:
        """Return whether `pattern` occurs in the definition, or in what follows it before the next one."""
        following = _NEXT_DEFINITION.search(self.content, self.begin)
        return bool(pattern.search(self.content, self.begin, following.start() if following else len(self.content)))

    def bases(self) -> list[str] | None:
        """Return the bases of this class as they are written, or None if they are not all plain dotted names."""
        heading = _CLASS_HEADING.match(self.content, self.begin)
        return heading and (heading[1] or b"").decode().replace(",", " ").split()

    def import_of(self, name: str) -> tuple[str, int] | None:
        """Return the module from which this file imports `name` above the definition, and the count of leading dots."""
        for statement in _FROM_IMPORT.finditer(self.content, 0, self.begin):
            if has_word(statement[3], name.encode()) and b" as " not in statement[3]:
                return statement[2].decode(), len(statement[1])
        return None


def find_definition(module: OwnModule, content: bytes, name: str) -> Definition | None:
    """Return the top-level function or class `name` in `content`, which is the source of `module`."""
    starts = (content.find(form % name.encode()) + 1 for form in (b"\nclass %b(", b"\ndef %b(", b"\nclass %b:"))
    begin = next(filter(None, starts), 0)
    return Definition(module, name, content, begin) if begin else None
