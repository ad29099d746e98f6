"""Global settings that change an op's result, read in forward so that a replay can run under the same ones."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

from . import _compat

Settings = tuple[Any, ...]

_SMALLEST_NORMAL = sys.float_info.min
_LIBRARY_READERS, _LIBRARY_WRITERS = zip(*_compat.library_settings(), strict=True)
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


@contextlib.contextmanager
def switched(now: Settings, wanted: Settings) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for write, old, new in zip(_WRITERS, now, wanted, strict=False):
            if old != new:
                write(new)
                undo.callback(write, old)
        yield
