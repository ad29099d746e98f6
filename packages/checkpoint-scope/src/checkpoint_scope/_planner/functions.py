"""Deciding which custom `torch.autograd.Function`s are safe to recompute.

The forward of a custom Function may launch a kernel that writes to a tensor through its data pointer. A checkpoint
scope cannot see such a write. So a scope normally stores the Function's results, unless the user lists it in the option
`through`. `fit` has no such option, so this module inspects the Function's bytecode instead. It calls a Function
*plain* if its code, and that of the Python functions that it calls, refers only to constants and torch's tensor
operations. The bytecode covers every branch, so the answer also holds for batches that `fit` never ran.

Users' pickles refer to `PlanOptions` by this module's path, so the class must stay importable from here.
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
#: A Function that uses one of these tensor attributes is not recomputed. Each attribute exposes a tensor's raw memory,
#: or changes the tensor without going through torch's dispatcher.
_ESCAPES = "data data_ptr const_data_ptr numpy storage untyped_storage to_dlpack apply_ map_ map2_"


class PlanOptions(Options):
    """The options of the checkpoint scopes that a plan installs.

    They allow recomputing the custom Functions that use only torch's own ops, and the custom ops in `STAND_INS`, as if
    the user had listed all of those in `through`.
    """

    def __init__(self, location: str, name: str) -> None:
        super().__init__(location, None, name, False, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return PlanOptions, (self.site.location, self.site.name)

    def trusts(self, op: Op) -> bool:
        return bool(op.name)  # `op.name` is empty for a custom op, unless the op is listed in `STAND_INS`

    def trusts_running_function(self) -> bool:
        """Return whether the custom autograd Functions that are running now are safe to recompute.

        Each must use only torch's own ops, and its local variables must all be tensors, constants or `ctx`. Any other
        object, such as a callable passed as an argument, could launch a custom kernel.
        """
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
    """Return whether `code`, the `forward` of a custom autograd Function, uses only constants and torch's own ops.

    Return None if `code` is not the `forward` of any Function. `filename` only serves as part of the cache key, because
    identical code objects from two files compare equal.
    """
    function = function_with_forward(code)
    if function is None:
        return None
    forward = function.forward
    while hasattr(forward, "__wrapped__") and "torch/amp/" in forward.__code__.co_filename.replace("\\", "/"):
        forward = forward.__wrapped__  # skip the decorator `torch.amp.custom_fwd`, which only casts the arguments
    has_setup = function.setup_context is not torch.autograd.Function.setup_context
    return _is_plain(forward, set()) and (not has_setup or _is_plain(function.setup_context, set()))


def _is_data(value: object, *others: type) -> bool:
    if isinstance(value, (tuple, list)):
        return all(isinstance(item, (*_CONSTANTS, *others)) for item in value)
    return isinstance(value, (*_CONSTANTS, *others))


def _is_plain(value: object, seen: set[FunctionType]) -> bool:
    """Return whether a Function can use the global `value` without writing to a tensor behind the dispatcher's back.

    That is true of constants, torch's own ops, and Python functions that in turn use only those.
    """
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
    """Return the ids of the functions and modules that a recomputed Function may use, and the allowed attributes."""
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
