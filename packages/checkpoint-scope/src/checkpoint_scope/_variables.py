"""Finding the objects that a function, such as a training step or a hook, refers to through its variables."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple


class Variable(NamedTuple):
    """A closure variable or a global variable: its value when it was found, and functions to read and assign it."""

    value: object
    read: Callable[[], object]
    write: Callable[[object], None]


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
        if type(value) is partial:
            pending += [*value.args, *value.keywords.values(), value.func]
        elif type(value) is MethodType:
            pending += [value.__self__, value.__func__]
        elif type(value) is FunctionType:
            namespace = value.__globals__ if namespace is None else namespace
            own = list(_closed_over(value.__closure__ or ()))
            if value.__globals__ is namespace:
                own += _globals_in(value.__code__, value.__globals__)
            variables += own
            pending += [*(value.__defaults__ or ()), *(variable.value for variable in own)]
    return list(found.values()), variables


def _closed_over(cells: tuple[CellType, ...]) -> Iterator[Variable]:
    for cell in cells:
        with contextlib.suppress(ValueError):  # raised if the closure variable has not been assigned yet
            read = partial(getattr, cell, "cell_contents")
            yield Variable(read(), read, partial(setattr, cell, "cell_contents"))


def _globals_in(code: CodeType, namespace: dict[str, Any]) -> Iterator[Variable]:
    for name in namespace.keys() & code.co_names:
        yield Variable(namespace[name], partial(namespace.get, name), partial(namespace.__setitem__, name))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _globals_in(inner, namespace)
