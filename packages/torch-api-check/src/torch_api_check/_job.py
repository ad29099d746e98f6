"""Decides which files to check, and finds each file's project, settings and range of torch releases."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ._common.project import read_project
from ._common.releases import patches_in
from ._common.support import Support, supported_torch
from ._common.versions import typed_range
from ._data.releases import Timeline
from ._errors import CheckError, reading
from ._source.files import Listing, list_paths
from ._source.settings import SettingsByFolder

PathArgument = str | os.PathLike[str]


class Part(NamedTuple):
    """A project's root folder, and the files from ``torch-api record`` that it is also checked against."""

    root: Path
    recordings: tuple[Path, ...]


class Range(NamedTuple):
    points: int
    sentence: str
    """A sentence for the report that says which releases are checked, and why."""


class Job:
    def __init__(self, paths: Sequence[PathArgument], recordings: Sequence[PathArgument]) -> None:
        given = [Path(path) for path in paths] or [Path()]
        self.settings = SettingsByFolder()
        self._recordings = recordings
        self._support = functools.cache(_support)
        self._range = functools.cache(self._find_range)
        self.only_files = all(os.path.isfile(path) for path in given)
        """Whether the user named files and no folder."""
        found = list_paths(given)
        self.listing = Listing(
            [path for path in found.files if not self.settings.of(path.parent).is_excluded(path)],
            {path: cause for path, cause in found.unreadable.items() if self._is_wanted(path)},
            list(filter(self._is_wanted, found.links)),
        )
        # It is no error if all the named files are excluded, since pre-commit passes whichever files a commit has.
        if not (self.listing.files or self.listing.unreadable or (found.files and self.only_files)):
            cause = (
                "All are excluded by [tool.torch-api]"
                if found.files
                else "Virtual environments, links to folders and what git ignores are skipped"
            )
            raise CheckError(
                f"no Python files or notebooks in {', '.join(map(str, paths)) or 'this folder'}. "
                f"{cause}; name another path."
            )

    def _is_wanted(self, folder: Path) -> bool:
        return not self.settings.of(folder.parent).is_excluded(folder / "_")

    def part_of(self, folder: Path) -> Part:
        settings = self.settings.of(folder)
        recordings = dict.fromkeys(Path(path).absolute() for path in (*settings.recordings, *self._recordings))
        return Part(settings.projects[0], tuple(recordings))

    def range_of(self, folder: Path, torch: str | None, timeline: Timeline) -> Range:
        """Return the torch releases to check in `folder`. `torch` is the value of ``--torch``, if given."""
        settings = self.settings.of(folder)
        if torch is not None:
            return self._range(timeline, torch, "--torch", ())
        return self._range(timeline, settings.torch, "[tool.torch-api]", settings.projects)

    def _find_range(self, timeline: Timeline, typed: str | None, origin: str, projects: tuple[Path, ...]) -> Range:
        def chosen(releases: Sequence[tuple[int, ...]], wanted: str) -> Range:
            points = timeline.select(releases, wanted)
            return Range(points, f"Checked against torch {timeline.describe(points)} ({wanted}).")

        if typed is not None:
            try:
                specifier = typed_range(typed)
            except ValueError:
                raise CheckError(
                    f"{origin}: {typed!r} is not a version range. Write one such as '>=2.4,<2.10'."
                ) from None
            return chosen(patches_in(specifier), f"torch{specifier if specifier.clauses else ''}, from {origin}")
        found = None
        for root in projects:
            if support := self._support(root):
                declared = chosen(support.releases(), support.described(os.path.relpath(root / support.file)))
                # If this project requires `torch` without limits, as a folder of examples might, try the enclosing
                # project.
                if declared.points != timeline.recorded:
                    return declared
                found = found or declared
        releases = timeline.describe(timeline.recorded)
        sentence = f"Found no torch requirement, so checked all releases ({releases}). Narrow that with --torch."
        return found or Range(timeline.recorded, sentence)


def _support(root: Path) -> Support | None:
    with reading(root):
        return supported_torch(read_project(root))
