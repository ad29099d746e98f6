"""The torch versions that the checker knows, and sets of them.

A *point* is one torch version, such as 2.4.1. A set of points is an integer *mask* with one bit for each point. The
lowest bit is the oldest version.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .._common.versions import typed_range
from .._errors import CheckError


class Release(NamedTuple):
    """A release of torch whose API was recorded."""

    label: str
    """The release's name in reports: a minor such as "2.4", or the full version for a torch that the user recorded."""
    version: str
    """The release's ``torch.__version__``."""


class Point(NamedTuple):
    version: str
    label: str | None
    """The `Release.label` of the recorded release whose API this version has. None if its API was not recorded."""


def numbers(version: str) -> tuple[int, ...]:
    """Return the leading numbers of `version`, such as (2, 5, 0) for ``2.5.0.dev1+cpu``."""
    match = re.match(r"\d+(?:\.\d+)*", version)
    return tuple(map(int, match[0].split("."))) if match else ()


def bits(mask: int) -> Iterator[int]:
    return (index for index in range(mask.bit_length()) if mask >> index & 1)


def matches(spec: str, version: str) -> bool:
    """Return whether `version` meets the specifier `spec`. In `spec`, "2.5" means every patch of 2.5.

    Raises:
        ValueError: If `spec` is not a specifier.
    """
    return typed_range(spec).matches((*numbers(version), 0, 0, 0)[:3])


class Timeline:
    """All torch versions that the checker considers, oldest first. Bit ``i`` of a mask stands for ``points[i]``.

    The list has every patch of the minors in the shipped database, the builds that the user recorded, and a few older
    and newer versions whose API is unknown. Those extra versions distinguish an obsolete version check, whose answer
    changed in the past, from a check for a future release.
    """

    def __init__(self, shipped: Sequence[Release], own: Sequence[Release] = ()) -> None:
        points = []
        for release in shipped:
            points += [
                Point(f"{release.label}.{patch}", release.label) for patch in range(numbers(release.version)[2] + 1)
            ]
        major, minor, patch = numbers(points[-1].version)
        past = ["0.4.0", *(f"1.{minor}.0" for minor in range(13))]
        future = [f"{major}.{minor}.{patch + 1}", f"{major}.{minor + 1}.0", f"{major + 1}.0.0", "99.0.0"]
        points += [Point(version, None) for version in past + future]
        points += [Point(release.version, release.label) for release in own]
        self.points = sorted(points, key=lambda point: numbers(point.version))
        self.everything = (1 << len(points)) - 1
        self.by_version: dict[str, int] = {}
        self.masks: dict[str, int] = {}
        """Maps each release's label, such as "2.4", to a bit mask of its patch versions. The oldest comes first."""
        for index, point in enumerate(self.points):
            self.by_version[point.version] = self.by_version.get(point.version, 0) | 1 << index
            if point.label:
                self.masks[point.label] = self.masks.get(point.label, 0) | 1 << index
        self.recorded = sum(self.masks.values())
        self.own = sum(self.masks[release.label] for release in own)
        self.shipped = self.recorded & ~self.own
        self.past = (self.shipped & -self.shipped) - 1 & ~self.own
        """A bit mask of the torch versions that are older than the shipped database."""
        self.newest = 1 << self.shipped.bit_length() - 1

    def extended(self, recorded: int) -> int:
        """Extend the mask `recorded` to the torch versions before and after those in the database.

        Each such version is assumed to have the API of the nearest release in the shipped database.
        """
        oldest = self.shipped & -self.shipped
        future = self.everything & ~self.recorded & ~self.past
        return recorded | (self.past if recorded & oldest else 0) | (future if recorded & self.newest else 0)

    def select(self, releases: Iterable[tuple[int, ...]], wanted: str) -> int:
        """Return a bit mask of `releases` and of the builds that the user recorded.

        `wanted` describes the requested range in the error that is raised if nothing matches.
        """
        points = {numbers(self.points[index].version): 1 << index for index in bits(self.shipped)}
        # Assume that a patch release that is newer than the database has the API of its minor's last known patch.
        last_of_minor = {version[:2]: point for version, point in points.items()}
        mask = 0
        for release in releases:
            mask |= points.get(release) or last_of_minor.get(release[:2], 0)
        if not mask | self.own:
            raise CheckError(
                f"no known torch release matches {wanted}. "
                f"The database covers {self.describe(self.shipped)}. "
                "Widen the range, upgrade torch-api-check, or add your torch with `torch-api record`."
            )
        return mask | self.own

    def labels(self, mask: int) -> list[str]:
        return [label for label, points in self.masks.items() if points & mask]

    def describe(self, mask: int) -> str:
        """Format the torch versions in `mask` as ranges, such as "2.4 to 2.6, 2.16"."""
        runs: list[list[str]] = [[]]
        for label in self.labels(self.shipped):
            if self.masks[label] & mask:
                runs[-1].append(label)
            else:
                runs.append([])
        shipped = [run[0] if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs if run]
        return ", ".join(shipped + self.labels(mask & self.own))

    def after(self, mask: int) -> int:
        """Return the versions in the shipped database that are newer than all of its versions in `mask`."""
        return self.shipped & -(1 << (mask & self.shipped).bit_length())

    def before_last(self, mask: int) -> int:
        """Return the shipped database's versions up to and including the newest of them in `mask`, or 0 if none is."""
        return self.shipped & ~self.after(mask)

    def older_than_last(self, mask: int) -> int:
        """Return a mask of all torch versions that are older than the newest recorded release in `mask`."""
        return self.everything & ~self.from_oldest(self.masks[self.labels(mask)[-1]])

    def from_oldest(self, mask: int) -> int:
        """Return a mask of the oldest torch version in `mask` and all later versions, including future ones."""
        return self.everything & -(mask & -mask)

    def matching(self, spec: str) -> int:
        return sum(1 << index for index, point in enumerate(self.points) if matches(spec, point.version))
