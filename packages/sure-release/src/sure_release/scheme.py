"""The commit-time version scheme: a commit's committer time in UTC, and its hash.

This file needs only the standard library, so that a build script can run it by path.
"""

from datetime import datetime, timezone
from typing import NamedTuple

__all__ = ["GENERATED_FILE", "Stamp"]

GENERATED_FILE = "_setup_info_generated.py"
"""The usual name of the file that tells a package its version."""


class Stamp(NamedTuple):
    """The two versions of a commit."""

    version: str
    """For file names and metadata. It has no ``+local`` part, which public indexes reject."""
    long_version: str
    """The version with the commit's hash."""

    @classmethod
    def of(cls, committed_at: int, commit: str, *, dirty: bool = False, leading_number: int = 1) -> "Stamp":
        """Make the stamp of the commit with this Unix time and full hash.

        >>> Stamp.of(1722470707, "0123456789abcdef")
        Stamp(version='1.20240801.507', long_version='1.20240801.507+git.0123456')
        """
        time = datetime.fromtimestamp(committed_at, timezone.utc)
        # `int` drops the leading zeros of a time such as 000507, as PEP 440 would. The hash keeps its leading zeros.
        version = f"{leading_number}.{time:%Y%m%d}.{int(time.strftime('%H%M%S'))}"
        return cls(version, f"{version}+git.{commit[:7]}{'.dirty' if dirty else ''}")

    def source(self) -> str:
        """Return the whole text of the generated file."""
        return f"version = {self.version!r}\nlong_version = {self.long_version!r}\n"
