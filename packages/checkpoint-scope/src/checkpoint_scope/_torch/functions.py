"""Giving a custom Function's backward the very tensors that its forward saved.

Without saved-tensor hooks, `ctx.saved_tensors` holds the objects that were passed to `save_for_backward`. Under hooks,
torch wraps whatever the unpack hook returns in a new tensor (upstream:hooks-replace-saved-objects). That loses the
class and the Python attributes, such as a weight's `main_grad`. A hook cannot prevent it, so we wrap the property.
"""

import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from .dynamo import hidden_from_dynamo
from .tensors import version_of

_C: Any = torch._C
#: The code of the frame that calls a pack hook if a custom Function saves the tensor.
APPLY = vars(torch.autograd.Function)["apply"].__func__.__code__
_read_saved = _C._FunctionBase.saved_tensors.__get__


@hidden_from_dynamo
def _frames_to_caller() -> int:
    return 1 if sys._getframe(1).f_globals is globals() else 2


#: How far up the stack the caller of a hook is. On old versions, `hidden_from_dynamo` adds a frame.
CALLER = _frames_to_caller()
frame_at = sys._getframe

#: Takes the tensor that torch made, and returns the one that plain autograd would give.
Repair = Callable[[Tensor], Tensor]


class _Reading(threading.local):
    #: While `ctx.saved_tensors` is being read: an entry for each tensor that our hooks have unpacked for it.
    repairs: list[Repair | None] | None = None


reading = _Reading()


def may_have_made(call: FrameType, tensor: Tensor, node: object) -> bool:
    """False only if `tensor`, whose node is `node`, is not a result of this call of `Function.apply`."""
    variables = call.f_locals
    is_untouched_argument = not version_of(tensor) and any(argument is tensor for argument in variables["args"])
    return type(node) is variables["cls"]._backward_cls and not is_untouched_argument


@hidden_from_dynamo
def _saved_tensors(ctx: Any) -> tuple[Tensor | None, ...]:
    outer, repairs = reading.repairs, list[Repair | None]()
    try:
        reading.repairs = repairs
        saved: tuple[Tensor | None, ...] = _read_saved(ctx)
    finally:
        reading.repairs = outer
    if len(repairs) != sum(tensor is not None for tensor in saved):  # they were saved without our hooks
        return saved
    repairs.reverse()
    return tuple(tensor if tensor is None or (repair := repairs.pop()) is None else repair(tensor) for tensor in saved)


@functools.cache
def repair_saved_tensors() -> None:
    """From now on, `ctx.saved_tensors` applies what our unpack hook adds to `reading.repairs`."""
    context: Any = torch.autograd.function.BackwardCFunction
    context.saved_tensors = property(_saved_tensors)
