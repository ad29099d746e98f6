"""Global settings that affect an op's result. We read them in forward, and recompute the op under the same ones."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import get_default_dtype, get_num_threads

from .._torch.flags import Setting, matmul_settings, other_settings

_T = TypeVar("_T")
#: The values of the global settings, in the order of `_WRITERS`. The tuple ends early if the rest do not affect the op.
Settings = tuple[Any, ...]

_SMALLEST_NORMAL = sys.float_info.min
_MATMUL = matmul_settings()
_FLAGS = _MATMUL + other_settings()


def _flushes_denormals() -> bool:
    """Return the mode of `set_flush_denormal`, which has no getter. The mode also applies to Python's floats."""
    return not _SMALLEST_NORMAL / 2


#: The getter and the setter of each global setting.
ALL: list[Setting] = [
    (get_default_dtype, torch.set_default_dtype),
    (get_num_threads, torch.set_num_threads),
    (_flushes_denormals, torch.set_flush_denormal),
    *_FLAGS,
]
_WRITERS = [write for _, write in ALL]
#: `_READERS[op.flags]` lists the getters of the backend flags that affect `op`: none, those of matmuls, or all.
_READERS = [[read for read, _ in settings] for settings in ([], _MATMUL, _FLAGS)]


def current(flags: int) -> Settings:
    """Return the current values of the global settings that affect an op. `flags` is the op's `Op.flags`."""
    found: Settings = (get_default_dtype(), get_num_threads(), _flushes_denormals())
    return found + tuple([read() for read in _READERS[flags]]) if flags else found


def all_current() -> list[Settings]:
    """Return `[current(0), current(1), current(2)]`, reading each setting only once."""
    found = current(len(_READERS) - 1)
    return [found[: 3 + len(readers)] for readers in _READERS]


def for_device(wanted: Settings, now: Settings) -> Settings:
    """Return `wanted` with the thread count and denormal mode of `now`. Neither affects an op on an accelerator."""
    return (wanted[0], *now[1:3], *wanted[3:])


def call_under(wanted: Settings, now: Settings, function: Callable[[], _T]) -> _T:
    """Call `function` with the global settings set to `wanted`, and then restore them to `now`."""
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
