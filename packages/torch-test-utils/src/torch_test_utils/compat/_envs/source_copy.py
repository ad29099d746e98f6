"""Maintains a copy of a project with compiled code, so that each pair of torch and Python has its own build.

The copy is installed in editable mode, and the tests run inside it. If they ran in the original source tree, Python
would import the package from there, without the extension modules that were built for this torch.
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
    """The folder for this pair of torch and Python, which holds both the virtual environment and the copy."""
    stamps: Mapping[str, str]
    """Maps the relative path of each project file to a fingerprint that changes when its content does."""

    @property
    def top(self) -> Path:
        return self.folder / "source"

    @property
    def path(self) -> Path:
        """The copy of the project's folder. It is nested deep enough that paths such as ``../helper`` stay in `top`."""
        return self.top / self.root.relative_to(self._base)

    @cached_property
    def _base(self) -> Path:
        """The original folder that `top` mirrors. It contains the git repository and all of `_neighbours`."""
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
        # Do not copy extension modules that the user built in place, because they were built against a different torch.
        wanted = {name: stamp for name, stamp in self.stamps.items() if not _is_extension(name)}
        self.path.mkdir(parents=True, exist_ok=True)
        for name in copied.keys() | wanted.keys():
            if copied.get(name) != wanted.get(name):
                source, target = self.root / name, self.path / name
                self._clear_way(target)
                if name in wanted and not (_is_large_data(source) and _link(source, target)):
                    shutil.copy2(source, target)
        write_atomically(record, json.dumps(wanted))
        # Symlink .git and everything else in the repository around the project. The build may read its version from
        # git, or use sources outside the project's folder.
        for folder in (self.root, *self.root.parents):
            if folder.is_relative_to(self._repository):
                self._link_entries(folder, [".git"] if folder == self.root else os.listdir(folder))
        for path in self._neighbours:
            self._link_entries(path.parent, [path.name])

    def link_ignored_files(self) -> None:
        """Symlink the files that git ignores, such as test data, into the copy.

        Call this only after the build. Otherwise the build could write through the links into the user's source tree.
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
        """Remove the old file at ``target``, and replace any symlink among its parent folders with a real folder.

        Those symlinks point into the original source tree, so writing through one would change the user's files.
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
    with contextlib.suppress(OSError):  # Windows allows symlinks only in developer mode.
        target.symlink_to(source, target_is_directory=source.is_dir())
        return True
    return False
