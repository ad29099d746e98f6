"""Opening and closing scopes. If Ctrl-C interrupts either, torch's state is restored: see _interrupts.py."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _reasons, _tensors
from .._ops import Op
from .._options import Options
from .._torch.dynamo import hidden_from_dynamo
from .._torch.functions import keep_saved_objects
from . import audit, buffers
from .recorder import OpenScope, Recorder
from .saved_hooks import Hooks, before_function_saves, in_transform
from .tracker import this_thread, yield_to_transforms


class _Session(threading.local):
    #: The dispatch mode that records this thread's open scopes. It is None exactly when `Tracker.open_region` is None.
    recorder: Recorder | None = None


_session = _Session()


@hidden_from_dynamo
def open_scope(owner: object, options: Options, recompute: Callable[[Op], bool] | None = None) -> None:
    """Open a scope: start recording this thread's ops, or join the recording of an enclosing scope.

    Nothing is recorded where a scope can have no effect, such as under `no_grad`.

    Args:
        owner: Any object. The scope ends at `close_scope(owner)`, or else when `owner` is freed.
        recompute: Called once for each op that could be recorded, before the op runs. If it returns False, the op's
            results are stored, as with `keep=`.
    """
    audit.raise_if_failed()
    scope = OpenScope(weakref.ref(owner, _owner_freed), options, recompute)
    try:
        _open(scope)
    except BaseException:
        _close(scope)
        raise


@hidden_from_dynamo
def close_scope(owner: object) -> None:
    """Close the scope that was opened last with this `owner`. Does nothing if there is no such open scope."""
    scope = None
    try:
        scope = _innermost_of(owner)
        recorder = _session.recorder
        # `release_pins` may recompute tensors. Skip it if an exception is ending the scope, since that exception may be
        # an out-of-memory error.
        if recorder is not None and recorder.scopes == (scope,) and sys.exc_info()[0] is None:
            this_thread().paused(recorder.region.release_pins)
        _close(scope)
    except BaseException:
        _close(scope or _innermost_of(owner))
        raise


@hidden_from_dynamo
def store_now(tensor: Tensor, reason: str = _reasons.KEPT) -> None:
    """Keep `tensor` in memory for backward instead of recomputing it. Ops recorded later treat it as an input."""
    storage = _tensors.storage_of(tensor)
    if storage is not None and (buffer := buffers.find(id(storage))) is not None:
        buffer.store(storage, reason)


def _open(scope: OpenScope) -> None:
    tracker, options = this_thread(), scope.options
    idle = _why_idle()
    recorder = _session.recorder
    if recorder is not None:
        if idle is None:
            # Install our hooks again, in case other code has pushed its own hooks since the outer scope opened.
            tracker.hooks.install(functools.partial(Hooks, tracker))
        recorder.set_scopes((*recorder.scopes, scope))
        return
    if idle is None:
        # Begin the `Region` before installing the hooks. While the thread has no region, the callback of any freed
        # tensor could remove the hooks again.
        region = tracker.begin_region(options.site, options.verify)
        idle = tracker.hooks.install(functools.partial(Hooks, tracker))
    for observer in tracker.observers:
        observer.scope_opened(options.site, idle)
    if idle is not None:
        tracker.end_region([])
        tracker.settle()
        return
    yield_to_transforms()
    keep_saved_objects(before_function_saves)
    recorder = _session.recorder = Recorder(region)
    recorder.set_scopes((scope,))
    recorder.start()


def _close(scope: OpenScope | None) -> None:
    """Close `scope`, and all scopes whose owner was freed. Safe to call twice, or after `_open` was interrupted."""
    tracker, recorder = this_thread(), _session.recorder
    if recorder is None:
        tracker.end_region([])
        return
    recorder.set_scopes(tuple(other for other in recorder.scopes if other is not scope and other.owner() is not None))
    if not recorder.scopes:
        tracker.end_region(recorder.finish())
        _session.recorder = None
        for observer in recorder.region.observers:
            observer.scope_closed(recorder.region.site)


def _innermost_of(owner: object) -> OpenScope | None:
    scopes = () if _session.recorder is None else _session.recorder.scopes
    return next((scope for scope in reversed(scopes) if scope.owner() is owner), None)


@hidden_from_dynamo
def _owner_freed(_: weakref.ref[Any]) -> None:
    """Close the scopes whose owner object has been freed without a call of `close_scope`.

    That happens if Python raises KeyboardInterrupt at the very start of `__exit__`, before any `try` can catch it.
    """
    if _session.recorder is not None and _session.recorder.can_stop():
        _close(None)


def _why_idle() -> str | None:
    if not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        return _reasons.NO_GRADIENTS
    return _reasons.IN_TRANSFORM if in_transform() else None
