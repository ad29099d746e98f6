"""Which custom Functions a plan may recompute. Users' pickles name `PlanOptions` in this module.

A scope stores what a custom Function makes unless the user vouches for it with `through`, because its forward may run a
kernel that writes by pointer, unseen. Users of `fit` choose no options, so we read the Function's code instead. It is
*plain* if every name in it, and in the Python functions that it calls, is a constant or one of torch's tensor
operations. That holds for all of its branches, so it also holds for batches that planning never saw.
"""

import builtins
import dis
import functools
import math
import sys
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch.autograd.function import FunctionCtx

from .._ops import Op
from .._options import Options
from .._torch.autograd import function_with_forward

_NAMESPACES = (math, torch, torch.nn.functional, torch.special, torch.linalg, torch.fft)
_CONSTANTS = (int, float, complex, str, slice, type(None), torch.dtype, torch.device)
_BUILTINS = "abs all any bool enumerate float int isinstance len list max min range reversed round sum tuple zip"
#: Tensor attributes that plain code must not use. Each exposes a tensor's memory, or changes it without an op.
_ESCAPES = "data data_ptr const_data_ptr numpy storage untyped_storage to_dlpack apply_ map_ map2_"


class PlanOptions(Options):
    """The options of a plan's scopes. They act as if `through` named all plain Functions and `STAND_INS`."""

    def __init__(self, location: str, name: str) -> None:
        super().__init__(location, None, name, False, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return PlanOptions, (self.site.location, self.site.name)

    def trusts(self, op: Op) -> bool:
        return bool(op.name)  # a custom op has a name only if it is listed in `STAND_INS`

    def trusts_running_function(self) -> bool:
        """Whether each custom Function on the stack is plain, and has no local variable that could be a kernel."""
        frame: FrameType | None = sys._getframe(1)
        found = False
        while frame is not None:
            is_plain = _forward_is_plain(frame.f_code, frame.f_code.co_filename)
            if is_plain is not None:
                if not is_plain or not all(
                    _is_data(value, torch.Tensor, FunctionCtx) for value in frame.f_locals.values()
                ):
                    return False
                found = True
            frame = frame.f_back
        return found


@functools.lru_cache(maxsize=4096)
def _forward_is_plain(code: CodeType, filename: str) -> bool | None:
    """Whether `code` is the forward of a plain Function. None if it is not the forward of any Function.

    `filename` is part of the cache's key, since equal code in two files compares equal.
    """
    function = function_with_forward(code)
    if function is None:
        return None
    forward = function.forward
    while hasattr(forward, "__wrapped__") and "torch/amp/" in forward.__code__.co_filename.replace("\\", "/"):
        forward = forward.__wrapped__  # `custom_fwd` only casts the arguments
    has_setup = function.setup_context is not torch.autograd.Function.setup_context
    return _is_plain(forward, set()) and (not has_setup or _is_plain(function.setup_context, set()))


def _is_data(value: object, *others: type) -> bool:
    if isinstance(value, (tuple, list)):
        return all(isinstance(item, (*_CONSTANTS, *others)) for item in value)
    return isinstance(value, (*_CONSTANTS, *others))


def _is_plain(value: object, seen: set[FunctionType]) -> bool:
    """Whether code may refer to `value` and still be plain, that is, unable to write a tensor unseen by a scope."""
    if _is_data(value) or id(value) in _known()[0]:
        return True
    if isinstance(value, type):
        return value is torch.Tensor or issubclass(value, Exception)
    if type(value) is not FunctionType or value.__closure__:
        return False
    if value in seen:
        return True
    seen.add(value)
    defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    return all(map(_is_data, defaults)) and _uses_plain_names(value.__code__, value.__globals__, seen)


def _uses_plain_names(code: CodeType, scope: dict[str, Any], seen: set[FunctionType]) -> bool:
    for instruction in dis.get_instructions(code):
        kind, name = instruction.opname, instruction.argval
        if kind.startswith("IMPORT") or (kind in ("LOAD_ATTR", "LOAD_METHOD") and name not in _known()[1]):
            return False
        if kind == "STORE_ATTR" and name == "data":
            return False
        if kind == "LOAD_GLOBAL" and not _is_plain(scope.get(name, getattr(builtins, name, ...)), seen):
            return False
    return all(_uses_plain_names(inner, scope, seen) for inner in code.co_consts if isinstance(inner, CodeType))


@functools.cache
def _known() -> tuple[set[int], set[str]]:
    """The ids of the functions and modules that plain code may refer to, and the attributes that it may read."""
    objects = {id(each) for each in (*_NAMESPACES, torch.nn, *(getattr(builtins, name) for name in _BUILTINS.split()))}
    attributes = {
        *dir(torch.Tensor),
        *dir(FunctionCtx),
        "needs_input_grad",
        "nn",
        "functional",
        "Tensor",
        "finfo",
        "eps",
    }
    for namespace in _NAMESPACES:
        for name, value in vars(namespace).items():
            if name.startswith("_") or name in _ESCAPES.split():
                continue
            is_python_op = type(value) is FunctionType and value.__module__.endswith("functional")
            if isinstance(value, BuiltinFunctionType) or is_python_op or _is_data(value):
                objects.add(id(value))
                attributes.add(name)
            elif isinstance(value, ModuleType) and value in _NAMESPACES:
                attributes.add(name)
    return objects, {name for name in attributes if not name.startswith("_")}.difference(_ESCAPES.split())
