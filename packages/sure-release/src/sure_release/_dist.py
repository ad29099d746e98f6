"""Writing built files to the `dist/` folder.

The folder may also hold the user's own files. So a file is deleted only if sure-release wrote it, which means that
`manifest.json` lists it with its current hash.
"""

import itertools
import shutil
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

from ._commands import git
from ._console import warn
from ._errors import ReleaseError
from ._manifest import MANIFEST, Manifest, Release, dumps, is_intact, load, sha256


class Dist:
    def __init__(self, folder: Path, commit: str) -> None:
        """Open `folder` for a build of `commit`.

        If it holds a sure-release build of another commit, delete that build.
        """
        self.folder = folder
        try:
            self._earlier: Manifest | None = load(folder)
        except ReleaseError:
            self._earlier = None
        if self._earlier and self._earlier.commit != commit:
            self._remove_ours(but=())
            (folder / MANIFEST).unlink()
            self._earlier = None

    def earlier(self, package: str) -> Release | None:
        """Return the manifest entry for `package` from an earlier build of the same commit, if there is one."""
        return next((each for each in self._recorded() if each.name == package), None)

    def _recorded(self) -> list[Release]:
        return [*self._earlier.packages, *self._earlier.others] if self._earlier else []

    def fill(self, manifest: Manifest, files: Iterable[Path]) -> None:
        """Copy `files` into the folder and write `manifest`.

        Each file is written under a temporary name and then renamed, so a killed run leaves no truncated file.

        The files of other packages from this commit are kept. If a build is not reproducible, they are the only files
        that can complete an interrupted upload.
        """
        self.folder.mkdir(exist_ok=True)
        self._hide_from_git()
        draft = self.folder / ".sure-release.partial"
        built = {release.name for release in manifest.packages}
        manifest = replace(manifest, others=[release for release in self._recorded() if release.name not in built])
        kept = {file for release in (*manifest.packages, *manifest.others) for file in release.files.items()}
        self._remove_ours(but=kept)
        for file in files:
            if not is_intact(target := self.folder / file.name, sha256(file)):
                _move_aside(target)
                shutil.copyfile(file, draft)
                draft.replace(target)
        if self._earlier is None:
            _move_aside(self.folder / MANIFEST)
        draft.write_text(dumps(manifest), encoding="utf-8", newline="\n")
        draft.replace(self.folder / MANIFEST)

    def _remove_ours(self, but: Collection[tuple[str, str]]) -> None:
        for release in self._recorded():
            for name, digest in release.files.items():
                if (name, digest) not in but and is_intact(self.folder / name, digest):
                    (self.folder / name).unlink()

    def _hide_from_git(self) -> None:
        """Put a `.gitignore` into the folder, unless git already ignores the folder or tracks files in it."""
        if (self.folder / ".gitignore").exists() or self.folder.is_symlink() or git(self.folder, "ls-files"):
            return
        try:
            git(self.folder, "check-ignore", "--quiet", MANIFEST)
        except ReleaseError:
            (self.folder / ".gitignore").write_text("*\n", encoding="utf-8")


def _move_aside(file: Path) -> None:
    if file.exists():
        names = (file.with_name(f"{file.name}.old{number or ''}") for number in itertools.count())
        aside = file.rename(next(name for name in names if not name.exists()))
        warn(f"{file} was not written by this release, and is now {aside.name}.")
