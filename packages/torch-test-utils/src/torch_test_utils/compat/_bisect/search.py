"""Chooses the torch release that ``bisect`` should try next.

We keep no list of releases, since it would go out of date. Installing ``torch==2.4.*`` gives the last patch of 2.4,
which tells us how many patches 2.4 has. The search bisects the minor versions first, and then the remaining patches.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from ..._common.versions import Release
from .._errors import CommandError

_LAST_MINOR = {1: 13}


def minors(first: Release, last: Release) -> list[Release]:
    """List the minor versions from ``first`` to ``last`` inclusive, such as [(2, 4), (2, 5), (2, 6)]."""
    found: list[Release] = []
    for major in range(first[0], last[0] + 1):
        if major != last[0] and major not in _LAST_MINOR:
            raise CommandError(f"cannot tell which minor of torch {major} is the last; bisect each major apart")
        end = last[1] if major == last[0] else _LAST_MINOR[major]
        found += [(major, minor) for minor in range(first[1] if major == first[0] else 0, end + 1)]
    return found


@dataclass
class Search:
    """The state of a bisection: the outcome changes after release ``old`` and no later than release ``new``."""

    old: Release
    new: Release
    old_ends_minor: bool
    """True if ``old`` is known to be the last patch of its minor version."""
    unusable: set[Release] = field(default_factory=set)

    def between(self) -> list[Release]:
        """List the releases that may lie between ``old`` and ``new``: first minor versions, then single patches."""
        if self.old[:2] == self.new[:2]:
            return [(*self.new[:2], patch) for patch in range(self.old[2] + 1, self.new[2])]
        patches = [(*self.new[:2], patch) for patch in range(self.new[2])]
        return minors(self.old, self.new)[int(self.old_ends_minor) : -1] + patches

    def next(self) -> Release | None:
        usable = [release for release in self.between() if release not in self.unusable]
        whole = [release for release in usable if len(release) == 2]
        if whole:
            return whole[len(whole) // 2]
        if not usable:
            return None
        # Behaviour rarely changes in a patch release, so try x.y.0 first. That usually ends the search.
        return usable[0] if usable[0][2] == 0 else usable[len(usable) // 2]

    def record(self, asked: Release, got: Release, like_old: bool) -> None:
        if like_old:
            self.old, self.old_ends_minor = got, len(asked) == 2
        else:
            self.new = got
