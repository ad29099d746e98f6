"""Queries about the state of autograd's engine in this thread, and callbacks for the end of a backward pass."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any, ClassVar, TypeVar

import torch

_C: Any = torch._C
_State = TypeVar("_State", bound="PerBackward")

#: Returns False within a custom Function's forward and under inference_mode. Under plain no_grad it returns True.
outside_custom_function: Callable[[], bool] = _C._is_fwd_grad_enabled
#: Returns the id of the running backward pass, or NO_BACKWARD outside backward.
backward_id: Callable[[], int] = _C._current_graph_task_id
NO_BACKWARD = -1
#: Returns whether the running backward pass has retain_graph=True. Old torch cannot tell, so there we assume that it
#: has.
retains_graph: Callable[[], bool] = getattr(_C._autograd, "_get_current_graph_task_keep_graph", lambda: True)


def function_with_forward(code: CodeType) -> type[torch.autograd.Function] | None:
    """Return the custom autograd Function whose `forward` has the code object `code`, or None."""
    functions = torch.autograd.Function.__subclasses__()
    for function in functions:
        if getattr(inspect.unwrap(function.forward), "__code__", None) is code:
            return function
        functions += function.__subclasses__()
    return None


@functools.lru_cache(maxsize=4096)
def _function_name(code: CodeType, filename: str) -> str:
    """Return the name of the custom Function whose `forward` has the code object `code`, or an empty string.

    `filename` is only there as part of the cache key: identical code objects from two files compare equal.
    """
    return getattr(function_with_forward(code), "__name__", "")


def only_in_own_function() -> bool:
    """Return whether the only custom Function on the call stack is one that torch generated for a custom op.

    torch wraps a custom op in such a Function if the op has a backward formula.
    """
    running = []
    frame: Any = sys._getframe(1)
    while frame is not None:
        if name := _function_name(frame.f_code, frame.f_code.co_filename):
            running.append(name)
        frame = frame.f_back
    return len(running) == 1 and running[0].startswith("GeneratedBackwardFor_")


class PerBackward:
    """A base class for state that lasts for one backward pass. `finish` is called if the pass succeeds."""

    _running: ClassVar[weakref.WeakValueDictionary[tuple[type, int], Any]] = weakref.WeakValueDictionary()

    @classmethod
    def of(cls: type[_State], backward: int) -> _State:
        found: _State | None = cls._running.get((cls, backward))
        if found is None:
            found = cls._running[cls, backward] = cls()
            # This callback is the only strong reference to `found`. Autograd's engine drops it when the pass ends, even
            # if the pass fails.
            after_backward(found.finish)
        return found

    def finish(self) -> None:
        raise NotImplementedError


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` if the running backward pass succeeds. It is freed after torch has restored the thread state."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
