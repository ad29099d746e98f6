"""Keeping torch.compile from tracing our code, and recognising compiled code, without importing `torch._dynamo`."""

import functools
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar, cast

import torch

_C: Any = torch._C
_F = TypeVar("_F", bound=Callable[..., Any])

_eval_frame = _C._dynamo.eval_frame
_SKIPS_CALLEES = hasattr(_eval_frame, "set_code_exec_strategy")  # added in torch 2.7
_ORIGINAL = "_torchdynamo_orig_callable"


def never_compiled(function: _F) -> _F:
    """Stop dynamo from compiling `function` as a frame of its own. Dynamo can still inline it into a caller."""
    if _SKIPS_CALLEES:
        skip = _eval_frame._FrameAction.SKIP
        _eval_frame.set_code_exec_strategy(function.__code__, _eval_frame._FrameExecStrategy(skip, skip))
    else:
        _eval_frame.skip_code(function.__code__)
    return function


def hidden_from_dynamo(function: _F) -> _F:
    """Stop dynamo from compiling `function` or anything it calls. Use it on callbacks, which compiled code can fire."""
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
    """Return whether inductor-generated code called the current op. Such code may write the op's result by pointer."""
    if "torch._inductor" not in sys.modules:
        return False
    frame: Any = sys._getframe(1)
    for _ in range(10):  # enough frames to get past our own and a few of torch's
        if frame is None:
            break
        if "extern_kernels" in frame.f_globals:
            return True
        frame = frame.f_back
    return False


def callback_handler() -> Any:
    """Return dynamo's registry of callbacks that run around each compilation, or None if dynamo is not imported."""
    return getattr(sys.modules.get("torch._dynamo"), "callback_handler", None)


def at_trace_time(function: _F) -> _F:
    """Have dynamo call `function` while it traces, and leave the call out of the compiled code."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def compiled_attribute(module: torch.nn.Module) -> str | None:
    """Return the name of the attribute of `module` that holds its compiled code, or None if it is not compiled.

    This covers `module.compile()`, the wrapper that `torch.compile(module)` returns, and a compiled `forward`.
    """
    if vars(module).get("_compiled_call_impl") is not None:
        return "_compiled_call_impl"
    forward = module.forward
    # torch.compile sets the attribute `_ORIGINAL` on the function that it returns. But `functools.wraps` copies it to
    # any decorator's wrapper around that function, so exclude such wrappers.
    is_compiled = hasattr(forward, _ORIGINAL) and not hasattr(getattr(forward, "__wrapped__", None), _ORIGINAL)
    return "forward" if is_compiled and not hasattr(forward, "_torchdynamo_disable") else None


def uncompiled(function: Any) -> Callable[..., Any]:
    """Return the original function or method from which torch.compile made `function`."""
    original: Callable[..., Any] = getattr(function, _ORIGINAL)
    return MethodType(original, function.__self__) if type(function) is MethodType else original


def wrapped_module(module: torch.nn.Module) -> torch.nn.Module:
    """If `module` is the wrapper that `torch.compile` returns, return the module inside it. Otherwise `module`."""
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner


def in_compiled_backward() -> bool:
    return type(_C._current_autograd_node()).__name__ == "CompiledFunctionBackward"


def autocast_like_now(device_type: str) -> torch.autocast:
    """Return a context manager that restores the current autocast state. Compiled code is specialised to that state."""
    if hasattr(torch, "get_autocast_dtype"):  # added in torch 2.4
        enabled = _C.is_autocast_enabled(device_type)
    else:
        enabled = _C.is_autocast_cpu_enabled() if device_type == "cpu" else _C.is_autocast_enabled()
    return torch.autocast(device_type, enabled=enabled)
