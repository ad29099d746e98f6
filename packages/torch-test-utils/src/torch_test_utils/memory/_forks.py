"""Stops a memory measurement in any process that is forked during it, such as a DataLoader worker.

A forked process inherits our trace function, the running profiler and the disabled garbage collector. It never reaches
the end of the `with` block that would undo those. Without this module it would run slowly, and accumulate profiler
records and garbage for as long as it lives.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_pending: list[Callable[[], None]] = []


@contextmanager
def in_each_fork(undo: Callable[[], None]) -> Iterator[None]:
    """Call `undo` in every process that is forked while the block runs."""
    _pending.append(undo)
    try:
        yield
    finally:
        if undo in _pending:
            _pending.remove(undo)


def _after_fork() -> None:
    while _pending:
        _pending.pop()()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
