"""Keeping a scope open for exactly one call of a module, even if that call is interrupted.

A forward pre-hook opens the scope and a forward hook closes it. torch runs that second hook after an `Exception`, but
not after a `KeyboardInterrupt`. In that case one of two fallbacks closes the scope:

- We put a guard object among the local variables of the frame in which torch calls the hooks. Python frees the guard
  together with that frame, and the guard's `__del__` closes the scope.
- A stored traceback, as in a notebook, keeps that frame alive. So each new module call first closes the scopes of
  earlier calls whose frames are no longer on the stack.
"""

import sys
import threading
from collections.abc import Callable
from typing import Any

from torch import nn

from ._engine.session import close_scope, open_scope
from ._ops import Op
from ._options import Options
from ._torch.dynamo import hidden_from_dynamo

#: A factory that is called at the start of each module call. The predicate that it returns is then called with each op,
#: in order, and returns whether that op's results should be recomputed.
RuleForCall = Callable[[], Callable[[Op], bool]]


class _Call:
    """One running call of a module's forward. The call's scope stays open for at most as long as this object lives."""

    def __init__(self, options: Options, module: nn.Module, frame: object) -> None:
        self.key = (id(options), id(module))
        self.frame = id(frame)


class _Calls(threading.local):
    def __init__(self) -> None:
        #: This thread's module calls whose scopes may be open, outermost first. A call is removed after its scope
        #: closes.
        self.running: list[_Call] = []


_calls = _Calls()


class _FrameGuard:
    """Closes the scope of a module call when the stack frame that holds this object is freed."""

    def __init__(self, call: _Call) -> None:
        self.call = call

    @hidden_from_dynamo
    def __del__(self) -> None:
        if getattr(self, "call", None) in _calls.running:  # `call` is missing if Ctrl-C interrupted `__init__`
            _close(self.call)


@hidden_from_dynamo
def begin_call(options: Options, module: nn.Module, rule: RuleForCall | None) -> None:
    """Open a scope for the current call of `module`. Call this from a forward pre-hook."""
    frame: Any = sys._getframe()
    while str(frame.f_globals.get("__package__")).partition(".")[0] == __package__:
        frame = frame.f_back
    close_abandoned(frame)
    call = _Call(options, module, frame)
    frame.f_locals[f"checkpoint_scope_{id(call)}"] = _FrameGuard(call)
    _calls.running.append(call)
    open_scope(call, options, None if rule is None else rule())


@hidden_from_dynamo
def end_call(options: Options, module: nn.Module) -> None:
    """Close the scope that `begin_call` last opened with these arguments, if there is one."""
    for call in reversed(_calls.running):
        if call.key == (id(options), id(module)):
            _close(call)
            break


def close_abandoned(frame: Any = None) -> None:
    """Close the scopes of interrupted module calls, that is, of calls whose frames are no longer on the stack.

    The stack is searched from `frame`, or by default from the caller of this function.
    """
    while _calls.running and not _is_running(_calls.running[-1], frame or sys._getframe(1)):
        _close(_calls.running[-1])


def _close(call: _Call) -> None:
    close_scope(call)
    _calls.running.remove(call)


def _is_running(call: _Call, frame: Any) -> bool:
    """Return whether the frame in which `call` began is `frame` or one of the callers of `frame`."""
    while frame is not None and id(frame) != call.frame:
        frame = frame.f_back
    return frame is not None
