"""The scope as users write it: a context manager and a decorator."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from . import _compat, _tracking
from ._hooks import Hooks
from ._options import Keep, Options, Through, caller_location
from ._recorder import Recorder
from ._tracking import Region, Tracker

_F = TypeVar("_F", bound=Callable[..., Any])


class _Idle:
    """A scope that does nothing. It takes no arguments, so that every version of dynamo can trace it."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, exc_type: object, exc_value: object, traceback: object) -> None:
        pass

    def __call__(self, function: _F) -> _F:
        return function


class _Scope(_Idle):
    """Holds no state of its own, so it can be reused, nested and shared by threads."""

    def __init__(self, options: Options) -> None:
        self._options = options

    @_compat.never_compiled
    def __enter__(self) -> None:
        if not torch.compiler.is_dynamo_compiling():
            open_scope(self, self._options)

    @_compat.never_compiled
    def __exit__(self, exc_type: object, exc_value: object, traceback: object) -> None:
        if not torch.compiler.is_dynamo_compiling():
            close_scope(self)

    def __call__(self, function: _F) -> _F:
        _check_decorated(function)

        @functools.wraps(function)
        def scoped(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():  # it cannot enter an object that it did not see made
                return function(*args, **kwargs)
            with self:
                return function(*args, **kwargs)

        return cast(_F, scoped)


@_compat.never_compiled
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
        verify: Compare every recomputed tensor with the original, and name the first op that differs. For
            debugging: it reads all results and waits for the device.
        through: Custom `torch.autograd.Function` classes and custom ops that are known to be plain, pure torch code.
            Their results are recomputed; those of all others are stored.

    Raises:
        RecomputeError: In backward, if a tensor that recomputation needs was changed or freed.
    """
    if torch.compiler.is_dynamo_compiling():
        return _Idle()
    return _make_scope(enabled, keep, name, verify, through)


@_compat.hidden_from_dynamo
def _make_scope(enabled: bool, keep: Keep, name: str | None, verify: bool, through: Through) -> _Idle:
    options = Options(caller_location(), keep, name, verify, through)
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


@_compat.hidden_from_dynamo
def open_scope(owner: object, options: Options) -> None:
    """Start or join this thread's recording, unless a scope can do nothing here. `owner` must close it."""
    tracker = _tracking.this_thread()
    if tracker.recorder is None:
        # The region comes first: while the thread has none, a freed tensor would take the hooks off again.
        region = Region(tracker, options.site, options.verify)
        reason = _why_idle() or tracker.hooks.install(functools.partial(Hooks, tracker))
        if tracker.ledger is not None:
            tracker.ledger.opened(options.site, reason)
        if reason is not None:
            region.close([])
            return
        _tracking.yield_to_transforms()
        tracker.recorder = Recorder(region)
        tracker.recorder.start()
    elif _why_idle() is None:
        tracker.hooks.install(functools.partial(Hooks, tracker))  # someone may have pushed theirs since
    tracker.recorder.scopes.append((owner, options))
    tracker.recorder.scopes_changed()


@_compat.hidden_from_dynamo
def close_scope(owner: object) -> None:
    tracker = _tracking.this_thread()
    recorder: Recorder | None = tracker.recorder
    if recorder is None:
        return
    for index in reversed(range(len(recorder.scopes))):
        if recorder.scopes[index][0] is owner:
            del recorder.scopes[index]
            break
    if recorder.scopes:
        recorder.scopes_changed()
    else:
        _stop_recording(tracker, recorder)


def _stop_recording(tracker: Tracker, recorder: Recorder) -> None:
    recorder.stop()
    tracker.recorder = None
    recorder.region.close(recorder.results.mark_survivors(recorder.region))


def _why_idle() -> str | None:
    if not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        return "gradients are off"
    if _compat.in_transform():
        return "inside torch.func or a tracer"
    return None
