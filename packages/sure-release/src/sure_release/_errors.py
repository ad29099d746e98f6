"""`ReleaseError`, which the command prints as a message without a traceback."""

from collections.abc import Iterable


class ReleaseError(Exception):
    """A problem that the user can fix, such as a failed check. The message gives the cause and the remedy."""


def listing(heading: str, items: Iterable[str], remedy: str = "") -> str:
    """Format a message: `heading`, then one indented line for each of `items`, then `remedy`."""
    return "\n  ".join([heading, *items]) + (f"\n{remedy}" if remedy else "")
