"""Validating a scope's arguments, and deciding whether `keep=` or `through=` applies to a given op."""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import CodeType
from typing import Any

import torch

from . import _ops
from ._errors import Site
from ._history import History
from ._torch import dispatch

#: The type of `keep=`: "expensive", an ATen op, a predicate, or an iterable of those.
Keep = str | Callable[..., Any] | Iterable[str | Callable[..., Any]] | None
#: The type of `through=`: a custom autograd Function, a custom op, or an iterable of those.
Through = Callable[..., Any] | Iterable[Callable[..., Any]] | None

#: Ops that users may name in `keep=`, but that torch splits up before a scope sees them. Each maps to the ops that a
#: scope sees instead.
_STANDS_FOR = {
    **dict.fromkeys(["linear", "matmul", "einsum", "bilinear"], _ops.MATMULS),
    **dict.fromkeys([f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)], _ops.CONVOLUTIONS),
    "scaled_dot_product_attention": _ops.ATTENTIONS,
    "layer_norm": frozenset(["native_layer_norm"]),
    "softmax": frozenset(["_softmax"]),
    "log_softmax": frozenset(["_log_softmax"]),
}


def caller_location(*skipped: str) -> str:
    """Return "file:line" of the innermost caller that is outside this package and the packages in `skipped`."""
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in (__package__, *skipped):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class Options:
    """The validated arguments of one scope. An argument that could have no effect raises TypeError or ValueError."""

    def __init__(self, location: str, keep: Keep, name: str | None, verify: bool, through: Through) -> None:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string or None, not {name!r}")
        self.site = Site(name, location)
        self.verify = bool(verify)
        self.history = History()
        self._keep, self._through = as_tuple(keep), as_tuple(through)
        self._kept_names: set[str] = set()
        self._kept_ops: set[Any] = set()
        self._predicates: list[Callable[..., Any]] = []
        self._trusted_ops: set[Any] = set()
        self._trusted_code: set[CodeType] = set()
        for item in self._keep:
            self._add_kept(item)
        for item in self._through:
            self._add_trusted(item)
        self.keeps_some = bool(self._keep)
        self.keeps_expensive = any(isinstance(item, str) for item in self._keep)

    def __reduce__(self) -> tuple[Any, ...]:
        keep, through = [_portable(item) for item in self._keep], [_portable(item) for item in self._through]
        return Options, (self.site.location, keep, self.site.name, self.verify, through)

    def named(self, name: str) -> "Options":
        return Options(self.site.location, self._keep, name, self.verify, self._through)

    def keeps(self, op: _ops.Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        if op.name in self._kept_names or (self._kept_ops and op.func in self._kept_ops):
            return True
        return bool(self._predicates) and any(predicate(op.func, *args, **kwargs) for predicate in self._predicates)

    def trusts(self, op: _ops.Op) -> bool:
        return op.func in self._trusted_ops

    def trusts_running_function(self) -> bool:
        frame: Any = sys._getframe(1) if self._trusted_code else None
        while frame is not None and frame.f_code not in self._trusted_code:
            frame = frame.f_back
        return frame is not None

    def _add_kept(self, item: Any) -> None:
        if isinstance(item, str):
            if item != "expensive":
                raise ValueError(
                    f'keep={item!r} is unknown. Use "expensive", ops like torch.ops.aten.mm or a predicate'
                )
            self._kept_names |= _ops.MATMULS | _ops.CONVOLUTIONS | _ops.ATTENTIONS
        elif overloads := _overloads(item):
            name = _ops.describe(overloads[0]).name
            if name in _STANDS_FOR:
                self._kept_names |= _STANDS_FOR[name]
            elif all(dispatch.is_decomposed(overload) for overload in overloads):
                raise ValueError(
                    f"keep={item} would have no effect: torch splits that op into others before a scope sees it. "
                    "Name those instead; keep=print lists the ops that a scope sees"
                )
            self._kept_ops.update(overloads)
        elif callable(item) and not isinstance(item, type) and not _is_from_torch(item):
            self._predicates.append(_with_all_arguments(item))
        else:
            raise TypeError(f'keep takes "expensive", ops like torch.ops.aten.mm or a predicate, not {item!r}')

    def _add_trusted(self, item: Any) -> None:
        if isinstance(item, type) and issubclass(item, torch.autograd.Function):
            self._trusted_code.add(inspect.unwrap(item.forward).__code__)
        elif overloads := _overloads(item):
            self._trusted_ops.update(overloads)
        else:
            raise TypeError(
                f"through takes subclasses of torch.autograd.Function and ops like torch.ops.mylib.myop, not {item!r}"
            )


def as_tuple(items: Any) -> tuple[Any, ...]:
    if items is None:
        return ()
    single = isinstance(items, str) or callable(items) or not isinstance(items, Iterable)
    return (items,) if single else tuple(items)


def _overloads(item: Any) -> list[Any]:
    if isinstance(item, dispatch.OpOverloadPacket):
        return [getattr(item, name) for name in item.overloads()]
    return [item] if isinstance(item, dispatch.OpOverload) else []


def _is_from_torch(function: Any) -> bool:
    """Return whether `function` is an nn.Module or a torch function such as `torch.mm`, and so is no predicate."""
    return isinstance(function, torch.nn.Module) or str(getattr(function, "__module__", "")).split(".")[0] == "torch"


def accepts(function: Callable[..., Any], count: int, **keywords: object) -> bool:
    """Return whether `function` can be called with `count` positional arguments and these keywords."""
    try:
        inspect.signature(function).bind(*[None] * count, **keywords)
    except TypeError:
        return False
    except ValueError:  # a builtin that has no signature
        return count == 1
    return True


def _with_all_arguments(predicate: Callable[..., Any]) -> Callable[..., Any]:
    if accepts(predicate, 1) and accepts(predicate, 32, any_keyword=None):
        return predicate
    if not accepts(predicate, 1):
        raise TypeError(f"a keep predicate takes (op) or (op, *args, **kwargs), unlike {predicate!r}")
    return lambda op, /, *args, **kwargs: predicate(op)


class _NamedOp:
    """Stands in for an op when `Options` is pickled or copied, since ops cannot be pickled. It unpickles as the op."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return _find_op, (self.name,)


def _portable(item: Any) -> Any:
    return _NamedOp(str(item)) if _overloads(item) else item


def _find_op(name: str) -> Any:
    found: Any = torch.ops
    for part in name.split("."):
        found = getattr(found, part)
    return found
