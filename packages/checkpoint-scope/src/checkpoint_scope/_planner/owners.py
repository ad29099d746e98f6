"""Finding the objects whose state a step may change."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from functools import partial
from itertools import compress
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

_TRAINING_CLASSES = (nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)


def training_objects(named: list[object]) -> list[Any]:
    """All modules, optimizers, schedulers and gradient scalers of the process. Some may be listed twice.

    A hook could not tell which of them a step uses: it may call `critic.forward` or `metric.update`, and no hook fires.

    Args:
        named: Objects to look at in any case, since the collector does not list those from before a `gc.freeze()`.
    """
    objects = gc.get_objects()
    for each in named:
        objects += each.modules() if issubclass(type(each), nn.Module) else [each]  # type: ignore[attr-defined]
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, _TRAINING_CLASSES)}
    return list(compress(objects, map(kinds.__contains__, map(type, objects))))


def variables_of(step: Callable[[], object]) -> list[object]:
    """What the step refers to by name, and what the functions of its own file that it names refer to."""
    found: dict[int, object] = {}
    pending: list[object] = [step]
    namespaces: list[dict[str, Any]] = []
    while pending:
        value: Any = pending.pop()
        if id(value) in found:
            continue
        found[id(value)] = value
        if type(value) is partial:
            pending += [*value.args, *value.keywords.values(), value.func]
        elif type(value) is MethodType:
            pending += [value.__self__, value.__func__]
        elif type(value) is FunctionType:
            namespaces = namespaces or [value.__globals__]
            pending += [*(value.__defaults__ or ()), *_closed_over(value)]
            if value.__globals__ is namespaces[0]:
                pending += [value.__globals__[name] for name in _names_in(value.__code__) if name in value.__globals__]
    return list(found.values())


def _closed_over(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the variable has no value yet
            yield cell.cell_contents


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
