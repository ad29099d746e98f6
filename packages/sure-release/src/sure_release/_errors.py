"""The one error that the command shows without a traceback."""

from collections.abc import Iterable


class ReleaseError(Exception):
    """Something that the person releasing can put right. The message gives the cause and the remedy."""


def listing(heading: str, items: Iterable[str], remedy: str = "") -> str:
    """Lay out a message that has one indented line for each item."""
    return "\n  ".join([heading, *items]) + (f"\n{remedy}" if remedy else "")
