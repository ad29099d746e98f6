"""Finding out, while `fit` plans, whether it is safe to recompute a submodule by calling it a second time.

`_rerun_state.py` undoes what the second call does to the submodule's attributes, small buffers and arguments. Any other
change, such as one to a global counter or to a batch norm that the submodule only borrows, would happen twice in each
training step. So `fit` compares the state before and after each second call of a trial step.
"""

from collections.abc import Callable, Iterable
from functools import partial
from io import IOBase
from operator import is_not
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from .._errors import RecomputeError
from .._snapshot import Snapshot, is_plain_holder
from .._variables import Variable, is_library, reach_of
from .guard import Facts
from .lessons import FlopCounter
from .state import State

_CODE = (FunctionType, MethodType, partial, staticmethod, classmethod, property)


class NamedState:
    """The variables, objects and classes that the code of `modules` refers to by name.

    That code is the methods of `modules` and their submodules, the functions that they hold as attributes, and the
    functions that any of those names, including the `forward` of custom autograd Functions.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        parts = [part for module in modules for part in module.modules()]
        bases = {kind for part in parts for kind in type(part).__mro__}
        self._classes = {kind for kind in bases if not is_library(kind.__module__)}
        members = (each for owner in (*self._classes, *parts) for each in vars(owner).values())
        pending: list[object] = [each for each in members if type(each) in _CODE]
        objects: list[Any] = []
        self._variables: list[Variable] = []
        while pending:
            found, variables = reach_of(*pending, across_files=True)
            self._variables += variables
            objects += found
            kinds: set[Any] = {each for each in found if issubclass(type(each), type)} - self._classes
            self._classes |= {base for kind in kinds for base in kind.__mro__ if not is_library(base.__module__)}
            pending = [kind.forward for kind in kinds & self._classes if issubclass(kind, torch.autograd.Function)]
        named = [*objects, *self._values()]
        closed = [*Snapshot(parts).closed, *Snapshot((), named).closed]
        # A `Snapshot` cannot restore an object that holds a lock or a file, but it can tell whether that has changed.
        self._snapshot = Snapshot(filter(is_plain_holder, closed), named)
        #: True if the code can reach an iterator, whose position we can neither restore nor compare.
        self._has_iterator = any(hasattr(type(each), "__next__") and not isinstance(each, IOBase) for each in closed)

    def watch(self) -> Callable[[], bool]:
        """Return a function that says whether any of this state has changed since this call."""
        values, snapshot = self._values(), self._snapshot.again()

        def has_changed() -> bool:
            now = self._values()
            return self._has_iterator or len(now) != len(values) or any(map(is_not, now, values)) or snapshot.differs()

        return has_changed

    def _values(self) -> list[object]:
        attributes = (value for kind in self._classes for value in vars(kind).values())
        return [*attributes, *(variable.read() for variable in self._variables)]


class SideEffectCheck(FlopCounter):
    """Follows one call of the submodule `block`, and raises `RecomputeError` if its second call has a side effect."""

    is_strict = True

    def __init__(self, facts: Facts, flops: dict[str, int], block: str, states: Iterable[State | NamedState]) -> None:
        super().__init__(facts, flops, block)
        self._states = states
        self._watches: list[Callable[[], bool]] = []

    def rerun_began(self) -> None:
        self._facts.repeats_a_write = False
        self._watches = [state.watch() for state in self._states]

    def rerun_ended(self) -> None:
        watches, self._watches = self._watches, []
        if self._facts.repeats_a_write or any(has_changed() for has_changed in watches):
            raise RecomputeError(f"calling {self._block} a second time has a side effect")
