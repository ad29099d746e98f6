"""Making the results of an aborted run of the training step harmless to the next run.

A step may collect auxiliary losses in a global list, and empty that list after backward. If `fit` aborts the step
earlier, the list keeps those losses. The next run then adds them to its own, and its backward must not enter the
aborted run's graph, which has kept nothing for it.
"""

import contextlib
import gc
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .._torch.tensors import is_leaf


def recent_results() -> dict[int, weakref.ref[Tensor]]:
    """Return, by id, the tensors with an autograd graph that are in the garbage collector's youngest generation.

    `Trials` runs the collector only between two runs of the step. So these are the results of the current run, except
    in a Python without generations, where they include older results too.
    """
    tensors: list[Any] = [each for each in gc.get_objects(0) if issubclass(type(each), Tensor)]
    return {id(each): weakref.ref(each) for each in tensors if not is_leaf(each)}


def detach(results: Iterable[weakref.ref[Tensor]]) -> None:
    """Cut those of `results` that are still alive off their graphs."""
    for reference in results:
        if (tensor := reference()) is not None:
            with contextlib.suppress(RuntimeError):  # a view cannot be detached in place
                tensor.detach_()


def unusable() -> ValueError:
    """Return the error for a backward pass that has reached a result which `detach` could not cut off."""
    return ValueError(
        "the step's backward pass used a result from an earlier run of the step, which fit had stopped before "
        "backward. If the step collects losses in a list, have it empty the list before its forward pass. Or pass "
        "`to=` to fit, which then stops no run"
    )
