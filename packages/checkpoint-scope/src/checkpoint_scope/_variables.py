"""Finding the objects that a function, such as a training step or a hook, refers to through its variables."""

import contextlib
import dis
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

#: `_pytest` is here because pytest rewrites each `assert` in a test file into calls of that package.
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "accelerate", "_pytest", "frontend_hooks", __package__}


class Variable(NamedTuple):
    """A closure variable or a global variable: its value when it was found, and functions to read and assign it."""

    value: object
    read: Callable[[], object]
    write: Callable[[object], None]


def is_library(module_name: object) -> bool:
    """Return whether the Python module of this name is part of torch, the standard library or the like.

    Their variables and objects are caches and bookkeeping, often for state in C++. We neither watch nor restore them.
    """
    return str(module_name).partition(".")[0] in _LIBRARIES


def reach_of(function: object) -> tuple[list[object], list[Variable]]:
    """Find the objects that `function` refers to, directly or through the functions that it names.

    Global variables are followed only in the file that defines `function`.

    Returns:
        All those objects, and the variables through which some of them were found.
    """
    found: dict[int, object] = {}
    variables: list[Variable] = []
    pending, namespace = [function], None
    while pending:
        value: Any = pending.pop()
        if id(value) in found:
            continue
        found[id(value)] = value
        pending += parts_of_callable(value)
        if type(value) is FunctionType:
            # A library's function may be a decorator's wrapper, such as that of `torch.no_grad()`.
            if namespace is None and not is_library(value.__globals__.get("__name__")):
                namespace = value.__globals__
            own = variables_of(value, with_globals=value.__globals__ is namespace)
            variables += own
            pending += [variable.value for variable in own]
    return list(found.values()), variables


def parts_of_callable(found: Any) -> list[object]:
    """Return the functions and arguments that a method, a `partial` or the like binds, or else an empty list."""
    kind = type(found)
    if kind is partial:
        return [*found.args, *found.keywords.values(), found.func]
    if kind is MethodType:
        return [found.__self__, found.__func__]
    if kind is BuiltinMethodType:  # such as `losses.append`
        return [found.__self__]
    if kind in (staticmethod, classmethod):
        return [found.__func__]
    if kind is property:
        return [found.fget, found.fset]
    return list(found.__defaults__ or ()) if kind is FunctionType else []


def variables_of(function: FunctionType, *, with_globals: bool) -> list[Variable]:
    """Return the closure variables of `function` and, if asked, the global variables that its code uses."""
    names = names_in(function.__code__).variables if with_globals else ()
    return [*_closed_over(function.__closure__ or ()), *entries(function.__globals__, names)]


def entries(namespace: dict[str, Any], names: Iterable[str] | None = None) -> Iterator[Variable]:
    """Yield a `Variable` for each of `names` that is in `namespace`, or by default for each of its entries."""
    for name in list(namespace) if names is None else namespace.keys() & names:
        yield Variable(namespace[name], partial(namespace.get, name), partial(namespace.__setitem__, name))


class Names(NamedTuple):
    """The names that a function uses, including those in the functions within it."""

    variables: set[str]
    #: The names of attributes, and those that the function imports.
    others: set[str]


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    names = Names(set(), set())
    for instruction in dis.get_instructions(code):
        if instruction.opcode in dis.hasname:
            (names.variables if "GLOBAL" in instruction.opname else names.others).add(instruction.argval)
    for inner in (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)):
        names.variables.update(inner.variables)
        names.others.update(inner.others)
    return names


def _closed_over(cells: tuple[CellType, ...]) -> Iterator[Variable]:
    for cell in cells:
        with contextlib.suppress(ValueError):  # raised if the closure variable has not been assigned yet
            read = partial(getattr, cell, "cell_contents")
            yield Variable(read(), read, partial(setattr, cell, "cell_contents"))
