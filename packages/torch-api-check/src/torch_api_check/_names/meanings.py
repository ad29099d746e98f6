"""What a name can stand for."""

import ast
from dataclasses import dataclass, field
from pathlib import Path

from .._data.api import Name
from .._source.scopes import Scope


# Not frozen: a frozen instance takes three times as long to make, and checking a file makes many.
@dataclass(slots=True, unsafe_hash=True)
class TorchName:
    """A module, class, function or value of torch, or an object of a torch class."""

    name: Name
    origin: ast.stmt | None = field(default=None, repr=False, compare=False)
    """The import that brought it into the file. A release that does not get to the import cannot use the name."""


@dataclass(frozen=True)
class Foreign:
    """A name from the builtins, the standard library or another package, as that package spells it."""

    name: str


@dataclass(frozen=True)
class OwnModule:
    path: Path
    """Its file, or the folder of a namespace package."""


@dataclass(frozen=True)
class OwnClass:
    """A class of the project, or any object of it."""

    scope: Scope
    is_instance: bool = False


@dataclass(frozen=True)
class Variable:
    """A function, a parameter or any other variable of the project. Only evaluation can tell its value."""

    scope: Scope
    name: str


Meaning = TorchName | Foreign | OwnModule | OwnClass | Variable | None
"""None where nothing is known."""
