"""Helpers for the tests that reproduce torch's bugs.

Each of those tests asserts what torch should do. upstream-issues.toml lists the versions on which it fails.
"""

import ctypes
import sys
import weakref
from contextlib import contextmanager

from torch.utils._python_dispatch import TorchDispatchMode


class OpLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ops.append(func)
        return func(*args, **(kwargs or {}))


def memory_of(tensor):
    """Return a weak reference that dies when the memory of `tensor` is freed."""
    return weakref.ref(tensor.untyped_storage())


@contextmanager
def lost_references(*objects):
    """Yield a list that, after the block, holds how many references each of `objects` lost.

    The lost references are then restored, so that the interpreter does not crash later.
    """
    before = [sys.getrefcount(each) for each in objects]
    lost = []
    try:
        yield lost
    finally:
        after = [sys.getrefcount(each) for each in objects]
        lost += [old - new for old, new in zip(before, after, strict=True)]
        for each, count in zip(objects, lost, strict=True):
            for _ in range(count):
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(each))
