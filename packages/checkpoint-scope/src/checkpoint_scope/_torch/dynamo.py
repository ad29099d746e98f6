"""Keeping torch.compile out of our code, and recognising its code, without importing it."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_C: Any = torch._C
_F = TypeVar("_F", bound=Callable[..., Any])

_eval_frame = _C._dynamo.eval_frame
_SKIPS_CALLEES = hasattr(_eval_frame, "set_code_exec_strategy")  # from 2.7


def never_compiled(function: _F) -> _F:
    """Keep dynamo from compiling `function` as a frame of its own. It can still inline it."""
    if _SKIPS_CALLEES:
        skip = _eval_frame._FrameAction.SKIP
        _eval_frame.set_code_exec_strategy(function.__code__, _eval_frame._FrameExecStrategy(skip, skip))
    else:
        _eval_frame.skip_code(function.__code__)
    return function


def hidden_from_dynamo(function: _F) -> _F:
    """Keep dynamo out of `function` and all that it calls. For callbacks, which can fire within compiled code."""
    if _SKIPS_CALLEES:
        return never_compiled(function)
    set_eval_frame = _eval_frame.set_eval_frame

    @functools.wraps(function)
    def hidden(*args: Any, **kwargs: Any) -> Any:
        callback = set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_eval_frame(callback)

    return cast(_F, never_compiled(hidden))


def in_inductor_code() -> bool:
    """Whether code that inductor generated called the current op. Its kernels may write the op's result by pointer."""
    if "torch._inductor" not in sys.modules:
        return False
    frame: Any = sys._getframe(1)
    for _ in range(10):  # our own frames, and a few of torch's
        if frame is None:
            break
        if "extern_kernels" in frame.f_globals:
            return True
        frame = frame.f_back
    return False


def callback_handler() -> Any:
    """The object that calls back around each compilation; None if dynamo has not been imported."""
    return getattr(sys.modules.get("torch._dynamo"), "callback_handler", None)
