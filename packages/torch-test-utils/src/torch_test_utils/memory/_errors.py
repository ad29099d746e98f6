"""The two ways in which a memory check ends badly, and the wording that their messages share."""

from __future__ import annotations

from collections.abc import Collection

from .._common.text import closest


class MemoryCheckError(AssertionError):
    """The code was measured and did not meet the check."""


class MeasurementError(Exception):
    """Nothing could be measured, so the check has no verdict.

    It is neither an `AssertionError` nor a `RuntimeError`, so that an xfail for a bug in torch does not hide it.
    """


NOTHING_SEEN = (
    "the profiler saw no torch op and no allocation, so there is nothing to check. It sees only torch's own memory, "
    "on the thread that started it: not numpy's, and not that of other threads or processes."
)


def require_torch() -> None:
    """Raise if torch is missing. The rest of this package works without it."""
    __tracebackhide__ = True
    try:
        import torch  # noqa: F401
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise MeasurementError("the memory checks need torch, which is not installed: pip install torch") from None


def unknown_name(what: str, name: object, known: Collection[str]) -> str:
    """Return the message for a misspelt name, with the nearest right one."""
    close = closest(str(name), known)
    hint = f" Did you mean {close!r}?" if close else ""
    return f"unknown {what} {name!r}.{hint} Choose from: {', '.join(known)}."
