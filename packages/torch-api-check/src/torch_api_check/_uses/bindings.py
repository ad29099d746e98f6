"""What the variables of a scope stand for, as a walk goes through it from top to bottom.

The *walk* is the one pass over a file's syntax tree that lists its uses of torch.
"""

import ast
import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from .._data.api import Name
from .._names.meanings import OwnModule, TorchName
from .._source.scopes import own_bindings


@dataclass(eq=False)
class Class:
    """A class that is not torch's, but may inherit from one that is."""

    node: ast.ClassDef | ast.expr
    """Its definition, or an expression that names it."""
    base: Name | None = None
    """The torch class that it inherits from, where the file itself shows that."""
    attributes: dict[str, "Value"] = field(default_factory=dict)
    """What its methods assign to ``self``."""


class Instance(NamedTuple):
    cls: Class
    made_from: "Other | None" = None
    """`Other.VERSION` if no argument of the function went into it, as for a parsed version."""


class Other(enum.Enum):
    VERSION = enum.auto()
    """The variable may depend on torch's version: it is a function, or comes from one or from an import."""
    ARGUMENT = enum.auto()
    """The variable comes from an argument of the function, so no check that reads it has a fixed answer."""
    IMPORTED = enum.auto()
    """The variable is a function, class or value from a module that is not torch's."""
    PLACEHOLDER = enum.auto()
    """None, as in ``except ImportError: torch = None``. Code that goes on to use the variable means the other value."""


# Looking up a member of an enum is slow before Python 3.12, and the walk would do it at most nodes.
VERSION, ARGUMENT, IMPORTED, PLACEHOLDER = Other

Value = TorchName | OwnModule | Class | Instance | Other | None
"""None is a value of which nothing is known."""


def agreed(values: Iterable[Value]) -> Value:
    """What a variable stands for if it has any one of these values."""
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
        """Each change, with the value before it, so that one branch can be undone before the next is walked."""

    def bind(self, name: str, value: Value) -> None:
        before = self.values.get(name, PLACEHOLDER)
        if before is not value:
            self.history.append((name, before))
            self.values[name] = value

    def undo(self, length: int) -> dict[str, Value]:
        """Undo the bindings made since the history had this length, and return them."""
        changed: dict[str, Value] = {}
        while len(self.history) > length:
            name, before = self.history.pop()
            changed.setdefault(name, self.values[name])
            self.values[name] = before
        return changed

    def merge(self, branches: list[dict[str, Value]]) -> None:
        """Bind what the branches of a statement agree on."""
        for name in {name for branch in branches for name in branch}:
            before = self.values[name]
            values = [branch.get(name, before) for branch in branches]
            if TorchName in map(type, values) and any(is_imported_as(branch.get(name), name) for branch in branches):
                # Beside an import of torch's name, a mock or a lazy loader only stands in for it.
                values = [value for value in values if isinstance(value, (TorchName, OwnModule)) or value is IMPORTED]
            self.bind(name, agreed(values))


def is_imported_as(value: Value, name: str) -> bool:
    return isinstance(value, TorchName) and value.origin is not None and name in own_bindings(value.origin)
