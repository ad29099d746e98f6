"""`gradient_checkpoint_scope`, the public context manager and decorator."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from ._engine.session import close_scope, open_scope
from ._history import history_of
from ._options import Keep, Options, Through, caller_location
from ._torch.dynamo import hidden_from_dynamo, never_compiled

_F = TypeVar("_F", bound=Callable[..., Any])


class _Idle:
    """A scope that does nothing. Its constructor takes no arguments, so that every version of dynamo can trace it."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, exc_type: object, exc_value: object, traceback: object) -> None:
        pass

    def __call__(self, function: _F) -> _F:
        return function


class _Scope(_Idle):
    """An enabled scope. It holds only its options, so it can be reused, nested and shared between threads."""

    def __init__(self, options: Options) -> None:
        self._options = options

    @never_compiled
    def __enter__(self) -> None:
        if not torch.compiler.is_dynamo_compiling():
            open_scope(self, self._options)

    @never_compiled
    def __exit__(self, exc_type: object, exc_value: object, traceback: object) -> None:
        if not torch.compiler.is_dynamo_compiling():
            close_scope(self)

    def __call__(self, function: _F) -> _F:
        _check_decorated(function)

        @functools.wraps(function)
        def scoped(*args: Any, **kwargs: Any) -> Any:
            # Skip the scope under torch.compile. Dynamo can only enter a context manager whose creation it has traced.
            if torch.compiler.is_dynamo_compiling():
                return function(*args, **kwargs)
            # Make a new `_Scope` for each call. If Ctrl-C interrupts `__exit__`, the scope is still closed when that
            # object is freed.
            with _Scope(self._options):
                return function(*args, **kwargs)

        return cast(_F, scoped)


@never_compiled
def gradient_checkpoint_scope(
    *, enabled: bool = True, keep: Keep = None, name: str | None = None, verify: bool = False, through: Through = None
) -> _Idle:
    """Recompute the tensors made in this block during backward instead of storing them.

    That holds even when an op after the block saves them. Outputs, gradients, buffers and random numbers are the
    same, bit for bit, as without the scope. Python code is not run again: the recorded ATen ops are.

        with gradient_checkpoint_scope():
            noisy = weight + 0.1 * torch.randn_like(weight)
        y = x @ noisy  # stores a recipe for `noisy`

    It can also decorate a function. Under `no_grad`, `torch.compile` and `torch.func` it does nothing.

    Args:
        enabled: If false, the scope does nothing.
        keep: Ops whose results are stored where backward needs them: `"expensive"` for matmul, convolution and
            attention, ops such as `torch.ops.aten.mm`, a predicate `keep(op)` or `keep(op, *args, **kwargs)`, or a
            list of these.
        name: Shown in errors and reports, next to the scope's file and line.
        verify: Guard every run as closely as the scope's first two, compare every recomputed tensor with the
            original, and name the first op that differs. It reads all results and waits for the device.
        through: Custom `torch.autograd.Function` classes and custom ops that are known to be plain, pure torch code.
            Their results are recomputed; those of all others are stored.

    Raises:
        RecomputeError: In backward, if a tensor that recomputation needs was freed, or was changed in a way
            that the scope's first runs did not show.
    """
    if torch.compiler.is_dynamo_compiling():
        return _Idle()
    return _make_scope(enabled, keep, name, verify, through)


@hidden_from_dynamo
def _make_scope(enabled: bool, keep: Keep, name: str | None, verify: bool, through: Through) -> _Idle:
    options = Options(caller_location(), keep, name, verify, through)
    options.history = history_of(options.site)
    return _Scope(options) if enabled else _Idle()


def _check_decorated(function: object) -> None:
    if isinstance(function, (type, torch.nn.Module)) or not callable(function):
        raise TypeError(
            f"gradient_checkpoint_scope decorates functions and methods, not {function!r}. "
            "For modules, decorate forward or use checkpoint_scope.apply(model, to)"
        )
    lazy = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    if any(test(function) for test in lazy):
        raise TypeError(
            f"the body of {function!r} runs after the call has returned, and so after the scope has closed. "
            "Use `with gradient_checkpoint_scope():` inside it, around code that neither yields nor awaits"
        )
