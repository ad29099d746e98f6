"""Giving a custom Function's backward the same Python objects that its forward saved.

Without saved-tensor hooks, `ctx.saved_tensors` holds the objects that were passed to `save_for_backward`. Under hooks,
torch wraps whatever the unpack hook returns in a new tensor (upstream:hooks-replace-saved-objects). That loses the
class and the Python attributes, such as a weight's `main_grad`. A hook cannot prevent it, so we wrap both
`save_for_backward` and `saved_tensors`.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import nodes
from .dynamo import hidden_from_dynamo
from .tensors import revive

_C: Any = torch._C
_KEY = "_checkpoint_scope_saved"


class _Reading(threading.local):
    #: True while this thread is reading `ctx.saved_tensors`. A tensor that is unpacked then goes to a custom Function.
    is_on = False


reading = _Reading()


class _Saved:
    """Remembers a tensor object that was passed to `save_for_backward`. Only a weight is held by strong reference."""

    __slots__ = ("attributes", "reference", "weight")

    def __init__(self, tensor: Tensor) -> None:
        is_weight = tensor.is_leaf and (tensor.requires_grad or isinstance(tensor, torch.nn.Parameter))
        self.weight = tensor if is_weight else None
        self.reference = None if is_weight else weakref.ref(tensor)
        # Keep the tensor's `__dict__`, so that its attributes survive if the tensor is freed. Skip this for the
        # Function's own results, which at this point need no gradient and have no attributes. They may later get
        # attributes that refer to the autograd graph, and holding those would make a reference cycle.
        self.attributes = vars(tensor) if tensor.requires_grad or vars(tensor) else None

    def original(self) -> Tensor | None:
        return self.weight if self.reference is None else revive(self.reference)

    def in_place_of(self, unpacked: Tensor, ctx: Any) -> Tensor:
        # For the Function's own result, plain autograd also returns a new object, so there is nothing to restore.
        if self.weight is None and nodes.node_of(unpacked) is ctx:
            return unpacked
        if (original := self.original()) is not None:
            return original
        if self.attributes is not None:
            unpacked.__dict__ = self.attributes
        return unpacked


def has_saved(ctx: Any, tensor: Tensor) -> bool:
    """Return whether a custom Function passed `tensor` to `ctx.save_for_backward` while our hooks were on."""
    return any(saved is not None and saved.original() is tensor for saved in getattr(ctx, _KEY, None) or ())


@functools.cache
def keep_saved_objects(before_saving: Callable[[], bool]) -> None:
    """Patch `ctx.save_for_backward` and `ctx.saved_tensors`, once, so that backward gets the original objects.

    Each `save_for_backward` first calls `before_saving`, which must return whether our saved-tensor hooks are on.
    """
    context: Any = torch.autograd.function.BackwardCFunction
    save, read = context.save_for_backward, _C._FunctionBase.saved_tensors.__get__

    @hidden_from_dynamo
    @functools.wraps(save)
    def save_for_backward(ctx: Any, *tensors: Any) -> None:
        if before_saving():
            setattr(ctx, _KEY, [_Saved(tensor) if isinstance(tensor, Tensor) else None for tensor in tensors])
        save(ctx, *tensors)

    @hidden_from_dynamo
    def saved_tensors(ctx: Any) -> Any:
        was_on = reading.is_on
        try:
            reading.is_on = True
            unpacked = read(ctx)
        finally:
            reading.is_on = was_on
        if (objects := getattr(ctx, _KEY, None)) is None:
            return unpacked
        pairs = zip(objects, unpacked, strict=True)
        return tuple(tensor if saved is None else saved.in_place_of(tensor, ctx) for saved, tensor in pairs)

    context.save_for_backward, context.saved_tensors = save_for_backward, property(saved_tensors)
