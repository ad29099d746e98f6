"""Keeps a copy of the project for one cell (a torch release on a Python), so that compiled files go there.

The project is installed from the copy as an editable install, and the tests run in it. Running them in the source tree
would not do: Python would import the package from there, without this cell's compiled parts.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..._common.files import MIB, read_json, write_atomically
from ..._core.sources import CODE_SUFFIXES, MAX_HASHED_BYTES

_BUILD_OUTPUTS = (".so", ".pyd", ".dylib", ".dll", ".o", ".egg-info", "__pycache__")
_BUILD_FOLDERS = ("build", "dist", "_skbuild")


@dataclass(frozen=True)
class SourceCopy:
    root: Path
    """The project's folder."""
    folder: Path
    """The cell's folder."""
    stamps: Mapping[str, str]
    """The project's files by relative path, each with a stamp that changes when its content does."""

    @property
    def top(self) -> Path:
        return self.folder / "source"

    @property
    def path(self) -> Path:
        """The copy of `root`. It lies deep enough in `top` that the project's ``../`` paths stay inside `top`."""
        return self.top / self.root.relative_to(self._base)

    @cached_property
    def _base(self) -> Path:
        """The original folder of which `top` is the copy."""
        return Path(os.path.commonpath([self._repository, *(path.parent for path in self._neighbours)]))

    @cached_property
    def _neighbours(self) -> list[Path]:
        """The folders outside the project that its build files name, such as a dependency in ``../helper``."""
        files = [self.root / name for name in ("pyproject.toml", "setup.py", "setup.cfg") if name in self.stamps]
        names = {name for file in files for name in re.findall(r"(?:\.\./)+\w[\w.-]*", file.read_text("latin-1"))}
        return [Path(os.path.normpath(self.root / name)) for name in sorted(names)]

    @property
    def _repository(self) -> Path:
        return next((folder for folder in (self.root, *self.root.parents) if (folder / ".git").exists()), self.root)

    def update(self) -> None:
        """Copy the files that have changed since the last call, and remove those that are gone."""
        record = self.folder / "copied.json"
        copied = read_json(record, 64 * MIB) if record.exists() and self.top.exists() else {}
        # An extension that the user built in place is not copied, since it was built against the user's own torch.
        wanted = {name: stamp for name, stamp in self.stamps.items() if not _is_extension(name)}
        self.path.mkdir(parents=True, exist_ok=True)
        for name in copied.keys() | wanted.keys():
            if copied.get(name) != wanted.get(name):
                source, target = self.root / name, self.path / name
                self._clear_way(target)
                if name in wanted and not (_is_large_data(source) and _link(source, target)):
                    shutil.copy2(source, target)
        write_atomically(record, json.dumps(wanted))
        # A build may read the version from git, or sources that lie beside the project in the repository.
        for folder in (self.root, *self.root.parents):
            if folder.is_relative_to(self._repository):
                self._link_entries(folder, [".git"] if folder == self.root else os.listdir(folder))
        for path in self._neighbours:
            self._link_entries(path.parent, [path.name])

    def link_ignored_files(self) -> None:
        """Link the files that git ignores, such as test data, into the copy.

        Call this after the build, so that the build cannot write into the source tree through the links.
        """
        for folder in {self.root / parent for name in self.stamps for parent in Path(name).parents}:
            names = [name for name in os.listdir(folder) if not name.endswith(_BUILD_OUTPUTS)]
            self._link_entries(folder, [name for name in names if name not in _BUILD_FOLDERS and name[0] != "."])

    def _link_entries(self, folder: Path, names: list[str]) -> None:
        mirror = self.top / folder.relative_to(self._base)
        for name in names:
            source = folder / name
            if source.exists() and not self.folder.is_relative_to(source) and not os.path.lexists(mirror / name):
                _link(source, mirror / name)

    def _clear_way(self, target: Path) -> None:
        """Remove the old file at ``target``, and any link among its parent folders.

        Such a link leads into the source tree, so writing through it would change the user's files.
        """
        for parent in reversed(target.parents):
            if parent.is_relative_to(self.path) and parent.is_symlink():
                parent.unlink()
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)


def _is_extension(name: str) -> bool:
    return name.endswith((".pyd", ".abi3.so")) or (name.endswith(".so") and not Path(name).name.startswith("lib"))


def _is_large_data(path: Path) -> bool:
    return not path.name.endswith(CODE_SUFFIXES) and path.stat().st_size > MAX_HASHED_BYTES


def _link(source: Path, target: Path) -> bool:
    with contextlib.suppress(OSError):  # Windows allows links only in developer mode
        target.symlink_to(source, target_is_directory=source.is_dir())
        return True
    return False
