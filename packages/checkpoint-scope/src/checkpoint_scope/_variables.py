"""Finding the objects that a function, such as a training step or a hook, refers to through its variables."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "accelerate", "frontend_hooks", __package__}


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


def reach_of(*functions: object, across_files: bool = False) -> tuple[list[object], list[Variable]]:
    """Find the objects that `functions` refer to, directly or through the functions that they name.

    Global variables are followed only in the file of the first function found. With `across_files`, they are followed
    in every file outside the libraries, and so are the members of modules and classes, as in `utils.record(x)`.

    Returns:
        All those objects, and the variables through which some of them were found.
    """
    found: dict[int, object] = {}
    variables: list[Variable] = []
    pending, namespace = list(functions), None
    while pending:
        value: Any = pending.pop()
        if id(value) in found:
            continue
        found[id(value)] = value
        if type(value) is partial:
            pending += [*value.args, *value.keywords.values(), value.func]
        elif type(value) is MethodType:
            pending += [value.__self__, value.__func__]
        elif type(value) in (staticmethod, classmethod):
            pending.append(value.__func__)
        elif type(value) is property:
            pending += [value.fget, value.fset]
        elif type(value) is FunctionType:
            own, names = list(_closed_over(value.__closure__ or ())), set(_names_in(value.__code__))
            # A library's function may be a decorator's wrapper, such as that of `torch.no_grad()`.
            if not is_library(value.__globals__.get("__name__")):
                namespace = value.__globals__ if namespace is None else namespace
                if across_files or value.__globals__ is namespace:
                    own += _entries(value.__globals__, names)
                if across_files:
                    pending += _members_named(own, names)
            variables += own
            pending += [*(value.__defaults__ or ()), *(variable.value for variable in own)]
    return list(found.values()), variables


def _closed_over(cells: tuple[CellType, ...]) -> Iterator[Variable]:
    for cell in cells:
        with contextlib.suppress(ValueError):  # raised if the closure variable has not been assigned yet
            read = partial(getattr, cell, "cell_contents")
            yield Variable(read(), read, partial(setattr, cell, "cell_contents"))


def _names_in(code: CodeType) -> Iterator[str]:
    """Yield the names of the global variables and attributes that `code` or a function within it uses."""
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _entries(namespace: dict[str, Any], names: set[str]) -> Iterator[Variable]:
    for name in namespace.keys() & names:
        yield Variable(namespace[name], partial(namespace.get, name), partial(namespace.__setitem__, name))


def _members_named(variables: list[Variable], names: set[str]) -> list[object]:
    """Look up `names` in the modules and classes among `variables`.

    The members of a module are variables too, and are appended to `variables`. Those of classes are returned.
    """
    members: list[object] = []
    modules: set[object] = set()
    owner: Any
    for owner, _, _ in variables:  # the list grows during the loop, which reaches `package.module.name`
        if type(owner) is ModuleType and owner not in modules and not is_library(owner.__name__):
            modules.add(owner)
            variables += _entries(vars(owner), names)
        elif issubclass(type(owner), type):
            bases = (vars(base) for base in owner.__mro__ if not is_library(base.__module__))
            members += [attributes[name] for attributes in bases for name in attributes.keys() & names]
    return members
