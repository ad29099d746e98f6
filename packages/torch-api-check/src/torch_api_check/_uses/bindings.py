"""Tracks what each variable of a scope refers to, while the scope's statements are visited from top to bottom."""

import ast
import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from .._data.api import INSTANCE, Name
from .._names.meanings import OwnModule, TorchName


@dataclass(eq=False)
class Class:
    """A class that is not defined by torch, but may inherit from a torch class."""

    node: ast.ClassDef | ast.expr
    """The class's definition, or an expression that names the class."""
    base: Name | None = None
    """The torch class that this class inherits from, if the file itself shows that."""
    attributes: dict[str, "Value"] = field(default_factory=dict)
    """The attributes that the class's methods assign to ``self``, with their values."""


class Instance(NamedTuple):
    cls: Class
    made_from: "Other | None" = None
    """`Other.VERSION` if the object was built without any of the function's arguments, as a parsed version is."""


class Other(enum.Enum):
    VERSION = enum.auto()
    """The variable may depend on torch's version: it is a function, or is computed from a function or an import."""
    ARGUMENT = enum.auto()
    """The variable comes from an argument of the function, so no check that reads it has a fixed answer."""
    IMPORTED = enum.auto()
    """The variable is a function, class or value that is imported from a module outside torch."""
    PLACEHOLDER = enum.auto()
    """The variable is None, as in ``except ImportError: torch = None``. Later uses refer to its other value."""


# Looking up an enum member is slow before Python 3.12, and these members are needed at most nodes of a syntax tree.
VERSION, ARGUMENT, IMPORTED, PLACEHOLDER = Other

Value = TorchName | OwnModule | Class | Instance | Other | None
"""What a variable or expression refers to. None means that nothing is known about it."""


def agreed(values: Iterable[Value]) -> Value:
    """Return what is known about a variable that may hold any one of `values`."""
    found: list[Value] = [value for value in values if value is not PLACEHOLDER]
    first = found[0] if found else PLACEHOLDER
    if found.count(first) < len(found):
        return ARGUMENT if ARGUMENT in found else VERSION if VERSION in found else None
    if isinstance(first, TorchName) and len({getattr(value, "origin", None) for value in found}) > 1:
        return TorchName(first.name)
    return first


class Bindings:
    def __init__(self, inherited: dict[str, Value]) -> None:
        self.values = inherited.copy()
        self.history: list[tuple[str, Value]] = []
        """Each assigned name with its previous value, so that one branch can be undone before the next is visited."""

    def bind(self, name: str, value: Value) -> None:
        before = self.values.get(name, PLACEHOLDER)
        if before is not value:
            self.history.append((name, before))
            self.values[name] = value

    def restore(self, values: dict[str, Value]) -> None:
        for name, value in values.items():
            self.bind(name, value)

    def torch_names(self) -> dict[str, Value]:
        """Return the variables that hold a module, class or function of torch."""
        values = self.values.items()
        return {name: value for name, value in values if isinstance(value, TorchName) and value.name[-1] != INSTANCE}

    def undo(self, length: int) -> dict[str, Value]:
        """Undo the assignments made since `history` had `length` entries, and return their names and values."""
        changed: dict[str, Value] = {}
        while len(self.history) > length:
            name, before = self.history.pop()
            changed.setdefault(name, self.values[name])
            self.values[name] = before
        return changed
