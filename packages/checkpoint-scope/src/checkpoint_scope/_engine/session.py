"""Opening and closing scopes. Both leave torch as they found it if they are interrupted: see _interrupts.py."""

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
    #: The recorder of this thread's open scopes. It is set exactly while the tracker has an open region.
    recorder: Recorder | None = None


_session = _Session()


@hidden_from_dynamo
def open_scope(owner: object, options: Options, recompute: Callable[[Op], bool] | None = None) -> None:
    """Start or join this thread's recording, unless a scope can do nothing here.

    Args:
        owner: The scope ends at `close_scope(owner)`, or else when `owner` is freed.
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
    """Close the scope that `owner` opened last. Does nothing if it has none open."""
    scope = None
    try:
        scope = _innermost_of(owner)
        recorder = _session.recorder
        # An exception that ends the scope may mean that memory has run out, so replay nothing then.
        if recorder is not None and recorder.scopes == (scope,) and sys.exc_info()[0] is None:
            this_thread().paused(recorder.region.release_pins)
        _close(scope)
    except BaseException:
        _close(scope or _innermost_of(owner))
        raise


@hidden_from_dynamo
def store_now(tensor: Tensor, reason: str = _reasons.KEPT) -> None:
    """Give up the tensor's recipe, if it has one, so that it is stored. Later recipes then start from the tensor."""
    storage = _tensors.storage_of(tensor)
    if storage is not None and (buffer := buffers.find(id(storage))) is not None:
        buffer.store(storage, reason)


def _open(scope: OpenScope) -> None:
    tracker, options = this_thread(), scope.options
    idle = _why_idle()
    recorder = _session.recorder
    if recorder is not None:
        if idle is None:
            tracker.hooks.install(functools.partial(Hooks, tracker))  # someone may have pushed theirs since
        recorder.set_scopes((*recorder.scopes, scope))
        return
    if idle is None:
        # The region comes first: while the thread has none, a freed tensor would take the hooks off again.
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
    """Close `scope`, and any whose owner is gone. Safe to repeat, and to call after a part of `_open`."""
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
    """Close the scopes whose owner has been freed without closing them.

    That happens if Python raises KeyboardInterrupt on entering `__exit__`, before any `try`.
    """
    if _session.recorder is not None and _session.recorder.can_stop():
        _close(None)


def _why_idle() -> str | None:
    if not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        return _reasons.NO_GRADIENTS
    return _reasons.IN_TRANSFORM if in_transform() else None
