"""The records for the uses of torch and the possible version checks that are found in a file."""

import ast
import enum
from typing import NamedTuple

from .._data.api import INSTANCE, Name
from .._data.calls import Shape


class Kind(enum.Enum):
    """How a name is used. For reads and imports, the value is the exception that is raised if the name is missing."""

    READ = "AttributeError"
    FROM_IMPORT = "ImportError"
    IMPORT = "ModuleNotFoundError"
    ASSIGNED = "assigned"
    NEVER_EVALUATED = "never evaluated"


class Use(NamedTuple):
    """One mention of a torch name."""

    name: Name
    known: int
    """How many leading parts of `name` were already checked by an earlier use, such as the import of ``torch.nn``."""
    node: ast.expr | ast.stmt | ast.alias
    kind: Kind = Kind.READ
    call: ast.Call | None = None
    origin: ast.stmt | None = None
    """The import that the name comes from."""
    is_loose: bool = False
    """True for a member of an object that may be of another class than its annotation says. See `TorchName`."""

    @property
    def is_evaluated(self) -> bool:
        """True if the code reads the name at run time."""
        return self.kind is not Kind.NEVER_EVALUATED and self.kind is not Kind.ASSIGNED

    @property
    def callee(self) -> Name:
        """The name that is called. This is `name`, except that ``super().__init__`` gives the base class itself."""
        return self.name[:-2] if self.name[-2:] == (INSTANCE, "__init__") else self.name


class Check(NamedTuple):
    """An expression that may be a check of torch's version."""

    node: ast.expr
    decides: ast.AST | None
    """The statement or conditional expression whose condition is, or contains, `node`."""


def shape_of(call: ast.Call) -> Shape:
    keywords = tuple([keyword.arg for keyword in call.keywords if keyword.arg]) if call.keywords else ()
    positional = len(call.args) - list(map(type, call.args)).count(ast.Starred)
    return Shape(positional, keywords, positional < len(call.args) or len(keywords) < len(call.keywords))
