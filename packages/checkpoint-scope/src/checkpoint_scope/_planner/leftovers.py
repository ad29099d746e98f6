"""Removing the results that an aborted run of the training step has left in the user's program.

A step may collect auxiliary losses in a global list, and empty that list after backward. If `fit` aborts the step
earlier, the list keeps those losses. The next run would then add them to its own, and its backward would fail on them.
"""

import contextlib
import gc
import weakref
from collections import deque
from typing import Any

from torch import Tensor

from .._torch.tensors import is_leaf


def recent_results() -> dict[int, weakref.ref[Tensor]]:
    """Return, by id, the tensors with an autograd graph that were made since the garbage collector last ran."""
    tensors: list[Any] = [each for each in gc.get_objects(0) if issubclass(type(each), Tensor)]
    return {id(each): weakref.ref(each) for each in tensors if not is_leaf(each)}


def discard(results: list[weakref.ref[Tensor]]) -> None:
    """Remove those of `results` that are still alive from every list and deque, and cut them off their graphs."""
    alive = tuple(tensor for reference in results if (tensor := reference()) is not None)
    if not alive:
        return
    objects = gc.get_objects()
    stale = set(map(id, alive))
    # A list's entry may also be a tuple that contains a result.
    tuples = (each for each in objects if issubclass(type(each), tuple))
    stale |= {id(each) for each in tuples if not stale.isdisjoint(map(id, tuple.__iter__(each)))}
    for each in objects:
        if type(each) in (list, deque) and not stale.isdisjoint(map(id, each)):
            kept = [member for member in each if id(member) not in stale]
            each.clear()
            each.extend(kept)
    for tensor in alive:
        with contextlib.suppress(RuntimeError):  # a view cannot be detached in place
            tensor.detach_()
