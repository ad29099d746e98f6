"""Versions derived from a commit's committer time in UTC, such as `1.20240715.135107`.

This file imports only the standard library, so that a build script can load it by path without installing sure-release.
"""

from datetime import datetime, timezone
from typing import NamedTuple

__all__ = ["GENERATED_FILE", "Stamp"]

GENERATED_FILE = "_setup_info_generated.py"
"""The default name of the module that the build generates inside a package to hold the package's version."""


class Stamp(NamedTuple):
    """The version that is derived from a commit's time, in a short and a long form."""

    version: str
    """The form for file names and metadata. It has no ``+local`` part, because public indexes reject that."""
    long_version: str
    """The same version followed by the commit's short hash, as in ``1.20240801.507+git.0123456``."""

    @classmethod
    def of(cls, committed_at: int, commit: str, *, dirty: bool = False, leading_number: int = 1) -> "Stamp":
        """Compute the versions of a commit from its committer time (a Unix timestamp) and its full hash.

        >>> Stamp.of(1722470707, "0123456789abcdef")
        Stamp(version='1.20240801.507', long_version='1.20240801.507+git.0123456')
        """
        time = datetime.fromtimestamp(committed_at, timezone.utc)
        # `int` turns a time such as 000507 into 507, because PEP 440 normalises versions that way.
        version = f"{leading_number}.{time:%Y%m%d}.{int(time.strftime('%H%M%S'))}"
        return cls(version, f"{version}+git.{commit[:7]}{'.dirty' if dirty else ''}")

    def source(self) -> str:
        """Return the source code of the generated module, which defines `version` and `long_version`."""
        return f"version = {self.version!r}\nlong_version = {self.long_version!r}\n"
