"""Global settings that change an op's result, read in forward so that a replay can run under the same ones."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .._torch.flags import library_settings

_T = TypeVar("_T")
#: One entry for each of `_WRITERS`, or only for the first three.
Settings = tuple[Any, ...]

_SMALLEST_NORMAL = sys.float_info.min
_LIBRARY_READERS, _LIBRARY_WRITERS = zip(*library_settings(), strict=True)
_WRITERS: tuple[Any, ...] = (
    torch.set_default_dtype,
    torch.set_num_threads,
    torch.set_flush_denormal,
    *_LIBRARY_WRITERS,
)


def current(with_libraries: bool) -> Settings:
    # torch has no getter for flush_denormal, but Python's own floats obey it.
    basic = (torch.get_default_dtype(), torch.get_num_threads(), not _SMALLEST_NORMAL / 2)
    return (*basic, *[read() for read in _LIBRARY_READERS]) if with_libraries else basic


def for_device(wanted: Settings, now: Settings) -> Settings:
    """What an op that runs on an accelerator needs of `wanted`. The host's threads and denormals do not affect it."""
    return (wanted[0], *now[1:3], *wanted[3:])


def call_under(wanted: Settings, now: Settings, function: Callable[[], _T]) -> _T:
    """Switch from the settings `now` to those `wanted` for one call."""
    changes = [(write, old, new) for write, old, new in zip(_WRITERS, now, wanted, strict=False) if old != new]

    def restore() -> None:
        for write, old, _ in reversed(changes):
            write(old)

    try:
        for write, _, new in changes:
            write(new)
        result = function()
        restore()
    except BaseException:  # see _interrupts.py for why this is not `finally`
        restore()
        raise
    return result
