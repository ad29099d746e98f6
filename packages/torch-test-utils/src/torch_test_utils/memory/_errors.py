"""The exceptions that the memory checks raise, and helpers for their messages."""

from __future__ import annotations

from collections.abc import Collection

from .._common.text import closest
from .._common.versions import release_of


class MemoryCheckError(AssertionError):
    """The code was measured successfully, but failed the memory check."""


class MeasurementError(Exception):
    """The memory could not be measured, so the check neither passed nor failed.

    This is deliberately not an `AssertionError` or a `RuntimeError`. An xfail marker for a torch bug accepts those by
    default, and would hide the error.
    """


NOTHING_SEEN = (
    "the profiler saw no torch op and no allocation, so there is nothing to check. It sees only torch's own memory, "
    "on the thread that started it: not numpy's, and not that of other threads or processes."
)


def require_torch() -> None:
    """Raise if torch is missing or too old. The rest of this package works without it."""
    __tracebackhide__ = True
    try:
        import torch
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise MeasurementError("the memory checks need torch, which is not installed: pip install torch") from None
    if release_of(torch.__version__) < (2, 3):
        raise MeasurementError(f"the memory checks need torch 2.3 or later, and this is {torch.__version__}")


def unknown_name(what: str, name: object, known: Collection[str]) -> str:
    """Return an error message for the unknown ``name``, which suggests the closest of the ``known`` names."""
    close = closest(str(name), known)
    hint = f" Did you mean {close!r}?" if close else ""
    return f"unknown {what} {name!r}.{hint} Choose from: {', '.join(known)}."
