"""Shared by the reproducers. Each of those asserts what torch should do; the registry says where it does not."""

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
    """Returns a weak reference that dies when the tensor's memory is freed."""
    return weakref.ref(tensor.untyped_storage())


@contextmanager
def lost_references(*objects):
    """Counts the references that each object loses in the block, and gives them back so that nothing crashes later."""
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
