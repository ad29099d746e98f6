"""A dispatch mode that can leave the stack out of order, and that does not disturb torch.compile."""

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
_NEEDS_RULES = not hasattr(TorchDispatchMode, "supports_higher_order_operators")  # up to 2.8
_GUARDS_SEE_MODES = not hasattr(_C._dynamo.guards, "set_is_in_mode_without_ignore_compile_internals")  # up to 2.9
_TRACING_MODES = [getattr(_C._TorchDispatchModeKey, name) for name in ("PROXY", "FAKE", "FUNCTIONAL")]


def is_tracing() -> bool:
    """Whether torch.func, torch.jit.trace, make_fx or fake tensors are at work in this thread."""
    if _C._functorch.peek_interpreter_stack() is not None or _C._is_tracing():
        return True
    return bool(_C._len_torch_dispatch_stack()) and any(_C._get_dispatch_mode(k) is not None for k in _TRACING_MODES)


class DispatchMode(TorchDispatchMode):
    """Switched on and off with `start` and `stop`, not with `with`. It neither imports dynamo nor switches it off."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        pass  # the base class only prepares for __enter__

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True makes the first op take a second longer (upstream:dispatch-mode-imports-dynamo)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def start(self) -> None:
        if _GUARDS_SEE_MODES:
            _Placeholder.register()
            _Placeholder.state.started.add(id(self))
        # __enter__ also sets flags for all threads, under which a compiled function stays eager for good
        # (pytorch/pytorch#190286).
        self._join_stack()

    def stop(self) -> None:
        """Switch the mode off. Does nothing if it is not on."""
        _Placeholder.state.started.discard(id(self))
        self._leave_stack()

    def is_on(self) -> bool:
        """Whether the mode is on the stack. While the mode handles an op it is not, because torch takes it off."""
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
    """Give `cond`, `flex_attention` and their like a rule for our mode (upstream:mode-refuses-higher-order-ops).

    `count` is the number of such ops. It makes the cache miss when an import has defined new ones.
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
        #: For each running compilation, its placeholder if it needed one.
        self.placeholders: list[DispatchMode | None] = []


class _Placeholder(DispatchMode):
    """A mode that does nothing, and is on while dynamo compiles within a scope.

    Dynamo takes all modes off to compile, and its guards then record that no mode is on. They would fail at each call
    in a scope, and dynamo would compile again until it gave up on the function (upstream:guards-fail-under-a-mode).
    """

    state = _ThreadState()

    @hidden_from_dynamo
    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))

    @classmethod
    def register(cls) -> None:
        """Have dynamo call us around each compilation. Repeated for each scope: `torch.compiler.reset()` undoes it."""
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
