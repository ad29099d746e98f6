"""Finding the state outside a submodule that the submodule's code could change, such as a global list of losses."""

import itertools
import sys
from collections.abc import Callable
from io import IOBase
from operator import is_not
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from .._errors import RecomputeError
from .._snapshot import Snapshot, is_record
from .._torch.modules import global_forward_hooks
from .._variables import Variable, is_library, names_in, parts_of_callable, variables_of

#: The methods that code can call without naming them.
_IMPLICIT = ("forward", "__call__", "__enter__", "__exit__", "__getattr__", "__getitem__", "__setitem__", "__iadd__")
#: The search gives up once it has seen this many objects outside the modules. A layer of transformers reaches under a
#: tenth of that. Code that reaches more can often reach every object in the process, which would take minutes to watch.
_MOST_OBJECTS = 100_000


class NamedState:
    """The variables, objects and classes that some calls of modules can reach by name.

    The search follows each function's variables. It cannot tell whose attribute `x.add` is, so it follows the member
    `add` of every class and Python module that it has met. It does not enter torch or the standard library.
    """

    def __init__(self) -> None:
        self._variables: list[Variable] = []
        self._classes: set[type] = set()
        self._python_modules: set[ModuleType] = set()
        self._names = set(_IMPLICIT)
        #: Each object that the search has met, by its id.
        self._met: dict[int, Any] = {}
        #: The ids of the objects in `_met`, and of everything that they hold.
        self._seen: set[int] = set()
        #: A snapshot of the objects in `_met`, or None if the search has met more since it was taken.
        self._snapshot: Snapshot | None = None

    def add_call(self, module: nn.Module, arguments: object) -> None:
        """Extend the search to whatever a call of `module` with `arguments` can reach.

        Raises:
            RecomputeError: If the module holds an iterator, whose position we can neither compare nor restore, or if
                the call can reach too many objects to watch.
        """
        pending = self._inside(Snapshot(module.modules()))
        for kind in map(type, pending):
            if hasattr(kind, "__next__") and not issubclass(kind, (IOBase, itertools.count)):
                raise RecomputeError(f"a layer holds an iterator of the class {kind.__name__}")
        pending += self._inside(Snapshot((), [arguments, *global_forward_hooks()]))
        # Each round can add classes and names, which lead to further objects. Stop when a round finds nothing new.
        while new := {id(each): each for each in [*pending, *self._named_members()] if id(each) not in self._met}:
            self._met.update(new)
            self._snapshot, held = None, Snapshot((), new.values())
            self._seen |= held.met
            if len(self._seen) > _MOST_OBJECTS:
                raise RecomputeError("the layers' code can reach too many objects to check that it changes none")
            pending = [*self._inside(held), *(found for each in new.values() for found in self._used(each))]

    def watch(self) -> Callable[[], bool]:
        """Return a function that says whether any of this state has changed since this call."""
        met = list(self._met.values())
        # As roots, the snapshot also looks inside those objects that hold a lock or a file.
        self._snapshot = self._snapshot or Snapshot(filter(is_record, met), met)
        # `itertools.count` is the one kind of iterator whose position can be read, through its `repr`.
        counters = [each for each in met if type(each) is itertools.count]
        values, counts, snapshot = self._values(), repr(counters), self._snapshot.again()

        def has_changed() -> bool:
            now = self._values()
            is_replaced = len(now) != len(values) or any(map(is_not, now, values))
            return is_replaced or repr(counters) != counts or snapshot.differs()

        return has_changed

    def _values(self) -> list[object]:
        attributes = (value for kind in self._classes for value in vars(kind).values())
        return [*attributes, *self._named_members(), *(variable.read() for variable in self._variables)]

    def _inside(self, snapshot: Snapshot) -> list[object]:
        """Note the classes of the objects in `snapshot`, and return the objects that it did not look inside."""
        for kind in snapshot.classes:
            self._note_class(kind)
        return snapshot.not_entered

    def _note_class(self, kind: type) -> None:
        self._classes.update(base for base in kind.__mro__ if not is_library(base.__module__))

    def _named_members(self) -> list[object]:
        owners = (vars(owner) for owner in (*self._classes, *self._python_modules))
        return [members[name] for members in owners for name in members.keys() & self._names]

    def _used(self, found: Any) -> list[object]:
        """Note what `found` contributes to the search, and return the objects that it uses if it is a function."""
        used, kind = parts_of_callable(found), type(found)
        if issubclass(kind, type):
            self._note_class(found)
        elif issubclass(kind, ModuleType):
            if not is_library(vars(found).get("__name__")):
                self._python_modules.add(found)
        elif kind is FunctionType:
            is_own = not is_library(found.__globals__.get("__name__"))
            variables = variables_of(found, with_globals=is_own)
            self._variables += variables
            used += [variable.value for variable in variables]
            if is_own:
                names = names_in(found.__code__).others
                self._names |= names
                # The function may import a module, by its full name or from its own package.
                imported = [*names, *(f"{found.__globals__.get('__package__')}.{name}" for name in names)]
                used += filter(None, map(sys.modules.get, imported))
        else:
            self._note_class(kind)
        return used
