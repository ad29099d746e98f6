"""The project's modules, found by import name or by a word that they contain, and parsed on demand."""

import ast
import gc
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from .files import files_under
from .scopes import Module
from .text import MAX_SOURCE_BYTES, Unreadable, read_text

# A syntax tree takes about 30 times the memory of its source.
_MAX_KEPT_SOURCE = 12 * 2**20
# Searching every file for a word costs about a thirtieth of indexing all words.
_SEARCHES_BEFORE_INDEX = 30
# A check of more files than this nearly always comes to need the index, so it starts with it.
_FILES_FOR_INDEX = 500
_STAR_IMPORT = re.compile(rb"import[\s\\]*\*")
_ONLY_WORDS = bytes(byte if byte > 127 or re.match(rb"\w", bytes([byte])) else 32 for byte in range(256))


def top_package(path: Path) -> Path:
    """The outermost package that holds a file, or the file itself."""
    while (path.parent / "__init__.py").is_file() and path.parent != path.parent.parent:
        path = path.parent
    return path


def _read(paths: Iterable[Path]) -> dict[Path, bytes]:
    contents = {}
    for path in paths:
        try:
            if path.stat().st_size <= MAX_SOURCE_BYTES:
                contents[path] = path.read_bytes()
        except OSError:
            continue
    return contents


class Project:
    def __init__(self, root: Path, files: Sequence[Path]) -> None:
        self.root = root
        self._files = files
        self._modules: dict[Path, Module | None] = {}
        self._imported: set[Path] = set()
        self._imported_size = 0
        self._found: dict[tuple[Path, str, int], Path | None] = {}
        self._searches: dict[str, list[Path]] = {}
        self._mentions: dict[str, set[Path]] = {}
        self._has_star_import: dict[Path, bool] = {}

    def open(self, path: Path) -> Module:
        """The module to check next. Pass it to `close` afterwards.

        Raises:
            Unreadable: If the file cannot be read or parsed.
        """
        module = self._modules[path] = self._modules.get(path) or Module(path, read_text(path))
        return module

    def close(self, path: Path) -> None:
        """Forget a checked module unless another imports it. Forget all of them once they take too much memory."""
        if path not in self._imported:
            self._modules.pop(path, None)
        if self._imported_size > _MAX_KEPT_SOURCE:
            self._modules.clear()
            self._imported.clear()
            self._imported_size = 0
            gc.collect()  # Their trees are in cycles, and too old for the collection that follows each file.

    def load(self, path: Path) -> Module | None:
        """A module that another refers to. None if it cannot be read, which its own check reports."""
        if path not in self._modules:
            try:
                self._modules[path] = Module(path, read_text(path))
            except Unreadable:
                self._modules[path] = None
        module = self._modules[path]
        if path not in self._imported:
            self._imported.add(path)
            self._imported_size += len(module.text.source) if module else 0
        return module

    def find(self, importer: Path, name: str, level: int = 0) -> Path | None:
        """The file, or the folder of a namespace package, that an import in `importer` leads to."""
        key = (importer.parent, name, level)
        if key not in self._found:
            if level:
                folders = list(importer.parents)[level - 1 : level]
            else:
                inside = [folder for folder in top_package(importer).parents if folder.is_relative_to(self.root)]
                folders = [top_package(importer).parent, *inside, *self._source_folders]
            found = (self.submodule(folder, name) for folder in folders)
            self._found[key] = min(filter(None, found), key=lambda path: path.suffix != ".py", default=None)
        return self._found[key]

    def imported_from(self, importer: Path, node: ast.ImportFrom) -> Path | None:
        return self.find(importer, node.module or "", node.level)

    @staticmethod
    def submodule(folder: Path, name: str) -> Path | None:
        path = os.path.join(folder, *name.split("."))
        for candidate in (os.path.join(path, "__init__.py"), f"{path}.py"):
            if os.path.isfile(candidate):
                return Path(candidate)
        return Path(path) if os.path.isdir(path) else None

    @cached_property
    def _source_folders(self) -> list[Path]:
        return [
            self.root,
            *(path for pattern in ("src", "lib", "python", "*/*/src") for path in self.root.glob(pattern)),
        ]

    @cached_property
    def _contents(self) -> dict[Path, bytes]:
        # Without a project file, the root may be a folder of unrelated things, such as a home directory.
        is_project = any(
            os.path.exists(self.root / name) for name in ("pyproject.toml", "setup.cfg", "setup.py", ".git")
        )
        folders = (
            {self.root} if is_project else {top_package(folder / "_") for folder in {f.parent for f in self._files}}
        )
        others = {path for folder in folders if folder.is_dir() for path in files_under(folder)}.difference(self._files)
        return dict(sorted({**self.checked_contents, **_read(others)}.items(), key=lambda item: str(item[0])))

    @cached_property
    def checked_contents(self) -> dict[Path, bytes]:
        """The files that were given to check, without the rest of their project."""
        return _read(self._files)

    @cached_property
    def _index(self) -> dict[bytes, list[Path]]:
        index = defaultdict(list)
        for path, content in self._contents.items():
            for word in set(content.translate(_ONLY_WORDS).split()):
                index[word].append(path)
        return index

    def mentioning(self, word: str) -> list[Path]:
        """The files in which `word` occurs as a whole word."""
        encoded = word.encode()
        use_index = len(self._searches) >= _SEARCHES_BEFORE_INDEX or len(self._files) > _FILES_FOR_INDEX
        if use_index and word not in self._searches:
            return self._index.get(encoded, [])
        if word not in self._searches:
            literal = re.escape(encoded)
            pattern = re.compile(rb"%b(?![\w\x80-\xff])(?<![\w\x80-\xff]%b)" % (literal, literal))
            self._searches[word] = [path for path, content in self._contents.items() if pattern.search(content)]
        return self._searches[word]

    def may_bind(self, path: Path, name: str) -> bool:
        """False if a module surely lacks a name. It spares parsing all that a package gathers with ``import *``."""
        if path not in self._contents:
            return True
        if path not in self._has_star_import:
            self._has_star_import[path] = bool(_STAR_IMPORT.search(self._contents[path]))
        if name not in self._mentions:
            self._mentions[name] = set(self.mentioning(name))
        return self._has_star_import[path] or path in self._mentions[name]

    def content(self, path: Path) -> bytes:
        return self._contents.get(path, b"")
