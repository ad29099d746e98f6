"""The kinds of things that a name in the checked code can refer to."""

import ast
from dataclasses import dataclass, field
from pathlib import Path

from .._data.api import Name
from .._source.scopes import Scope


# This class is not frozen, because a frozen instance takes three times as long to create, and each file needs many.
@dataclass(slots=True, unsafe_hash=True)
class TorchName:
    """A module, class, function or value of torch, or an object of a torch class."""

    name: Name
    origin: ast.stmt | None = field(default=None, repr=False, compare=False)
    """The import that brought the name into the file. A release that never runs this import cannot use the name."""
    is_loose: bool = field(default=False, repr=False, compare=False)
    """True for an object whose annotation names this class, but which is usually of a class with more methods."""


@dataclass(frozen=True)
class Foreign:
    """A name from the builtins, the standard library or another package, in full, such as "os.path.join"."""

    name: str


@dataclass(frozen=True)
class OwnModule:
    path: Path
    """The module's file, or the folder of a namespace package."""


@dataclass(frozen=True)
class OwnClass:
    """A class that the checked project defines, or an instance of that class."""

    scope: Scope
    is_instance: bool = False


@dataclass(frozen=True)
class Variable:
    """A function, a parameter or any other variable of the project. Finding its value is left to `_evaluation`."""

    scope: Scope
    name: str


Meaning = TorchName | Foreign | OwnModule | OwnClass | Variable | None
"""What a name refers to. None means that nothing is known about it."""
