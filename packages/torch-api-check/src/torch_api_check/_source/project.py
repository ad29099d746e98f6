"""Finds the project's modules by import name or by a word that they contain, and parses them on demand."""

import os
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

from .files import list_folder
from .scopes import Module
from .settings import has_project_files
from .text import Unreadable, decode_python, read_bytes, read_python

# The most source code whose syntax trees are cached. A tree takes about 30 times the memory of its source.
_MAX_KEPT_SOURCE = 12 * 2**20
# If the cache fills up again within this many checked files, the same trees are being parsed over and over. Its limit
# then grows, up to three times `_MAX_KEPT_SOURCE`.
_FILES_PER_OVERFLOW = 50
# Build a word index after this many searches. Building it costs about as much as 30 searches of every file.
_SEARCHES_BEFORE_INDEX = 30
_NEAR_BYTES = 250
_ONLY_WORDS = bytes(byte if byte > 127 or chr(byte).isalnum() or chr(byte) == "_" else 32 for byte in range(256))


class Project:
    def __init__(self, root: Path, edited: Mapping[Path, bytes] | None = None) -> None:
        """`edited` maps paths to contents that are used instead of the files on disk."""
        self.root, self.edited = root, edited or {}
        self.possible_importers: dict[Path, dict[Path, None]] = {}
        """Maps a module to the files that may import it. `_names.importers` removes those that turn out not to."""
        self.free_importers: dict[Path, tuple[Path | None, int]] = {}
        """Cached results of `Callers._free_importer`. They stay valid after `release` drops the modules."""
        self._modules: dict[Path, Module | None] = {}
        self._imported: set[Path] = set()
        self._imported_size = 0
        self._kept_limit, self._closed_since_overflow = _MAX_KEPT_SOURCE, _FILES_PER_OVERFLOW
        self._found: dict[tuple[Path, str, int], Path | None] = {}
        self._top_packages: dict[Path, Path | None] = {}
        self._contents = dict(self.edited)
        self._searches: dict[str, list[Path]] = {}
        self._matches: dict[re.Pattern[bytes], bool] = {}

    def has_match(self, pattern: re.Pattern[bytes], word: str) -> bool:
        """Return whether `pattern` matches near ``.word``, ``"word`` or ``'word`` in any file of the project."""
        if pattern not in self._matches:
            contents = map(self.content, self.mentioning(word))
            self._matches[pattern] = any(
                pattern.search(content, max(position - _NEAR_BYTES, 0), position + _NEAR_BYTES)
                for content in contents
                for position in _positions(content, word.encode())
                if content[position - 1] in b".\"'"
            )
        return self._matches[pattern]

    def open(self, path: Path) -> Module:
        """Parse the Python file `path` in order to check it. Call `close` on the path afterwards.

        Raises:
            Unreadable: If the file cannot be read or parsed.
        """
        module = self._modules[path] = self._modules.get(path) or self._parse(path)
        return module

    def _parse(self, path: Path) -> Module:
        return Module(path, decode_python(self.edited[path]) if path in self.edited else read_python(path))

    def close(self, path: Path) -> None:
        """Drop the module `path` from the cache unless another imports it. Empty the cache if it is too large."""
        if path not in self._imported and (module := self._modules.pop(path, None)):
            module.release()
        self._closed_since_overflow += 1
        if self._imported_size > self._kept_limit:
            if self._closed_since_overflow < _FILES_PER_OVERFLOW:
                self._kept_limit = min(self._kept_limit + _MAX_KEPT_SOURCE, 3 * _MAX_KEPT_SOURCE)
            self._closed_since_overflow = 0
            self.release()

    def release(self) -> None:
        """Free all parsed modules. This is much faster than leaving their syntax trees to the garbage collector."""
        for module in filter(None, self._modules.values()):
            module.release()
        self._modules.clear()
        self._imported.clear()
        self._imported_size = 0

    def load(self, path: Path) -> Module | None:
        """Parse the module `path`, which another module refers to. Return None for a folder or an unreadable file.

        No error is raised here, since an unreadable file is reported when that file itself is checked.
        """
        if path not in self._modules:
            try:
                self._modules[path] = self._parse(path) if path.suffix == ".py" else None
            except Unreadable:
                self._modules[path] = None
        module = self._modules[path]
        if path not in self._imported:
            self._imported.add(path)
            self._imported_size += len(module.text.source) if module else 0
        return module

    def top_package(self, folder: Path) -> Path | None:
        """Return the outermost Python package that is or contains `folder`, or None."""
        if folder not in self._top_packages:
            above = self.top_package(folder.parent) if folder != self.root and folder != folder.parent else None
            self._top_packages[folder] = above or (folder if os.path.isfile(folder / "__init__.py") else None)
        return self._top_packages[folder]

    def may_affect(self, path: Path, user: Path) -> bool:
        """Return whether the code in the file `path` may set things up for the code in the file `user`.

        That excludes other packages, and the files that pytest collects, since those do not run in normal use.
        """
        if path == user:
            return True
        if is_a_test_file(path):
            return False
        if path.name == "conftest.py":
            return user.is_relative_to(path.parent) and user.name.startswith("test_")
        package = self.top_package(user.parent)
        return package is None or package == self.top_package(path.parent)

    def find(self, importer: Path, name: str, level: int = 0) -> Path | None:
        """Resolve an import of `name` in the file `importer` to a project file or a namespace package's folder."""
        here = importer.parent
        if level:
            for _ in range(level - 1):
                here = here.parent
        elif package := self.top_package(here):
            here = package.parent
        key = (here, name, min(level, 1))
        if key not in self._found:
            around = [] if level else [each for each in here.parents if each.is_relative_to(self.root)]
            folders = [here] if level else [here, *around, *self._source_folders]
            found = (self.submodule(folder, name) for folder in folders)
            self._found[key] = min(filter(None, found), key=lambda path: path.suffix != ".py", default=None)
        return self._found[key]

    @staticmethod
    def submodule(folder: Path, name: str) -> Path | None:
        path = os.path.join(folder, *name.split("."))
        for candidate in (os.path.join(path, "__init__.py"), f"{path}.py"):
            if os.path.isfile(candidate):
                return Path(candidate)
        return Path(path) if os.path.isdir(path) else None

    @cached_property
    def _source_folders(self) -> list[Path]:
        patterns = ("src", "lib", "python", "*/*/src") if has_project_files(self.root) else ("src",)
        return [self.root, *(path for pattern in patterns for path in self.root.glob(pattern))]

    @cached_property
    def _files(self) -> list[Path]:
        if has_project_files(self.root):
            return [path for path in list_folder(self.root).files if path.suffix == ".py"]
        # Without packaging files, the root may be something like a home directory. So search only its top-level files
        # and its packages.
        packages = (marker.parent for marker in sorted(self.root.glob("*/__init__.py")))
        inside = (path for package in packages for path in list_folder(package).files if path.suffix == ".py")
        return [*sorted(self.root.glob("*.py")), *inside]

    def content(self, path: Path) -> bytes:
        """Return the bytes of `path`, or b"" if it is unreadable. Use them only to decide whether to parse it."""
        if path not in self._contents:
            try:
                self._contents[path] = read_bytes(path)
            except Unreadable:
                self._contents[path] = b""
        return self._contents[path]

    @cached_property
    def _all_contents(self) -> list[bytes]:
        return [self.content(path) for path in self._files]

    @cached_property
    def _vocabularies(self) -> list[bytes]:
        """The distinct words of each file. They take a tenth of the file's size, and so are faster to search."""
        return [b" %b " % b" ".join(set(content.translate(_ONLY_WORDS).split())) for content in self._all_contents]

    def mentioning(self, word: str) -> list[Path]:
        """Return the project's Python files in which `word` occurs as a whole word."""
        if word not in self._searches:
            encoded = word.encode()
            if len(self._searches) < _SEARCHES_BEFORE_INDEX:
                hits = (has_word(content, encoded) for content in self._all_contents)
            else:
                spaced = b" %b " % encoded
                hits = (spaced in words for words in self._vocabularies)
            self._searches[word] = [path for path, is_hit in zip(self._files, hits, strict=True) if is_hit]
        return self._searches[word]


def package_around(module: Path) -> Path:
    """Return the path of the __init__.py of the package that contains `module`. That file may not exist."""
    folder = module.parent.parent if module.stem == "__init__" else module.parent
    return folder / "__init__.py"


def is_a_test_file(path: Path) -> bool:
    """Return whether pytest collects the file `path` by default."""
    return path.name.startswith("test_") or path.name.endswith("_test.py")


def _positions(content: bytes, word: bytes) -> Iterator[int]:
    position = content.find(word) if word else -1
    while position >= 0:
        end = position + len(word)
        if not (content[max(position - 1, 0) : position] + content[end : end + 1]).translate(_ONLY_WORDS).strip():
            yield position
        position = content.find(word, end)


def has_word(content: bytes, word: bytes) -> bool:
    return word in content and next(_positions(content, word), None) is not None


def lines_with(content: bytes, word: str) -> Iterator[bytes]:
    """Yield the lines of `content` in which `word` occurs as a whole word."""
    end = 0
    for position in _positions(content, word.encode()):
        if position >= end:
            end = content.find(b"\n", position) + 1 or len(content)
            yield content[content.rfind(b"\n", 0, position) + 1 : end]
