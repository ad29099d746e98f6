"""What autograd's engine is doing in this thread."""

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

#: False within a custom Function's forward and under inference_mode, but true under no_grad.
outside_custom_function: Callable[[], bool] = _C._is_fwd_grad_enabled
#: The number of the running backward pass, or NO_BACKWARD.
backward_id: Callable[[], int] = _C._current_graph_task_id
NO_BACKWARD = -1
#: Whether the running backward pass retains its graph. Old versions cannot tell, so assume that it does.
retains_graph: Callable[[], bool] = getattr(_C._autograd, "_get_current_graph_task_keep_graph", lambda: True)


def function_with_forward(code: CodeType) -> type[torch.autograd.Function] | None:
    """A custom Function whose forward has this code, if there is one."""
    functions = torch.autograd.Function.__subclasses__()
    for function in functions:
        if getattr(inspect.unwrap(function.forward), "__code__", None) is code:
            return function
        functions += function.__subclasses__()
    return None


@functools.lru_cache(maxsize=4096)
def _function_name(code: CodeType, filename: str) -> str:
    """The name of the custom Function whose forward has this code, or an empty string.

    `filename` is part of the cache's key, since equal code in two files compares equal.
    """
    return getattr(function_with_forward(code), "__name__", "")


def only_in_own_function() -> bool:
    """Whether the only running custom Function is torch's own wrapper around a custom op with a backward formula."""
    running = []
    frame: Any = sys._getframe(1)
    while frame is not None:
        if name := _function_name(frame.f_code, frame.f_code.co_filename):
            running.append(name)
        frame = frame.f_back
    return len(running) == 1 and running[0].startswith("GeneratedBackwardFor_")


class PerBackward:
    """A base for state that lasts for one backward pass. `finish` is called if the pass succeeds."""

    _running: ClassVar[weakref.WeakValueDictionary[tuple[type, int], Any]] = weakref.WeakValueDictionary()

    @classmethod
    def of(cls: type[_State], backward: int) -> _State:
        found: _State | None = cls._running.get((cls, backward))
        if found is None:
            found = cls._running[cls, backward] = cls()
            after_backward(found.finish)  # the engine holds the only reference, and drops it also if the pass fails
        return found

    def finish(self) -> None:
        raise NotImplementedError


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when the running pass succeeds. The engine drops the callback once it has restored thread state."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
