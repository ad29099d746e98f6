"""A dispatch mode that can be exited before modes that were entered later, and does not disturb torch.compile."""

import functools
import threading
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .._interrupts import all_at_once
from .dynamo import callback_handler, hidden_from_dynamo, never_compiled

_C: Any = torch._C
_HIGHER_ORDER_OPS: dict[str, Any] = torch._ops._higher_order_ops
# True up to torch 2.8, where each higher-order op needs a rule registered for our mode.
_NEEDS_RULES = not hasattr(TorchDispatchMode, "supports_higher_order_operators")
# True up to torch 2.9, where the guards of compiled code check whether a dispatch mode is on.
_GUARDS_SEE_MODES = not hasattr(_C._dynamo.guards, "set_is_in_mode_without_ignore_compile_internals")
_TRACING_MODES = [getattr(_C._TorchDispatchModeKey, name) for name in ("PROXY", "FAKE", "FUNCTIONAL")]


def is_tracing() -> bool:
    """Return whether torch.func, torch.jit.trace, make_fx or a fake tensor mode is active in this thread."""
    if _C._functorch.peek_interpreter_stack() is not None or _C._is_tracing():
        return True
    return bool(_C._len_torch_dispatch_stack()) and any(_C._get_dispatch_mode(k) is not None for k in _TRACING_MODES)


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that neither imports nor disables dynamo. Use `start` and `stop` instead of `with`."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        pass  # the base class's `__init__` only sets up state for `__enter__`, which we never call

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # If this returned True, torch would import dynamo at the first op, which takes about a second
        # (upstream:dispatch-mode-imports-dynamo).
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def start(self) -> None:
        if _GUARDS_SEE_MODES:
            _Placeholder.register()
            _Placeholder.state.started.add(id(self))
        # Push the mode directly instead of calling `__enter__`. That method also sets process-wide flags, and a
        # compiled function that is called while they are set runs eagerly from then on (pytorch/pytorch#190286).
        self._join_stack()

    def stop(self) -> None:
        """Switch the mode off. Does nothing if it is not on."""
        _Placeholder.state.started.discard(id(self))
        self._leave_stack()

    def is_on(self) -> bool:
        """Return whether the mode is on torch's stack. It is not while it handles an op, since torch pops it then."""
        return self in _stack()

    def _join_stack(self) -> None:
        if _NEEDS_RULES:
            _allow_higher_order_ops(cast(Any, type(self)), len(_HIGHER_ORDER_OPS))
        _C._push_on_torch_dispatch_stack(self)

    def _leave_stack(self) -> None:
        """Take this mode off the stack. Modes that were entered after this one stay on."""
        stack = _stack()
        if self in stack:
            later = stack[stack.index(self) + 1 :]
            pops = [functools.partial(_C._pop_torch_dispatch_stack, None)] * (len(later) + 1)
            all_at_once(*pops, *[functools.partial(_C._push_on_torch_dispatch_stack, mode) for mode in later])


def _stack() -> list[Any]:
    return [_C._get_dispatch_stack_at(index) for index in range(_C._len_torch_dispatch_stack())]


@functools.cache
def _allow_higher_order_ops(mode: type, count: int) -> None:
    """Register a pass-through rule for `mode` with each higher-order op, such as `cond` and `flex_attention`.

    Without a rule, these ops raise under the mode (upstream:mode-refuses-higher-order-ops). `count` is the number of
    such ops. It is only a cache key, so that this function runs again when an import has defined new ones.
    """
    for op in list(_HIGHER_ORDER_OPS.values()):
        if mode not in vars(op).get("python_key_table", vars(op).get("python_key_mode_table")):
            op.py_impl(mode)(functools.partial(_call_without_mode, op))


@never_compiled
def _call_without_mode(op: Any, mode: object, /, *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        #: The ids of the modes that were started and not yet stopped.
        self.started: set[int] = set()
        #: One entry for each compilation in progress: the `_Placeholder` mode that we pushed for it, or None.
        self.placeholders: list[DispatchMode | None] = []


class _Placeholder(DispatchMode):
    """A dispatch mode that does nothing, and that is on while dynamo compiles a function called within a scope.

    Dynamo removes all modes while it compiles, so its guards would record that no mode is on. The guards would then
    fail at each call within a scope, and dynamo would recompile until it gave up on the function
    (upstream:guards-fail-under-a-mode). With this mode on, the guards expect a mode.
    """

    state = _ThreadState()

    @hidden_from_dynamo
    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))

    @classmethod
    def register(cls) -> None:
        """Register our callbacks for the start and end of each compilation, unless they are registered already.

        Every scope calls this, because `torch.compiler.reset()` removes the callbacks.
        """
        handler = callback_handler()
        if handler is not None and cls._compile_began not in handler.start_callbacks:
            handler.register_end_callback(cls._compile_ended)
            handler.register_start_callback(cls._compile_began)

    @classmethod
    def _compile_began(cls, *_: object) -> None:
        mode = cls() if cls.state.started else None
        cls.state.placeholders.append(mode)
        if mode is not None:
            mode._join_stack()

    @classmethod
    def _compile_ended(cls, *_: object) -> None:
        if cls.state.placeholders and (mode := cls.state.placeholders.pop()) is not None:
            mode._leave_stack()
