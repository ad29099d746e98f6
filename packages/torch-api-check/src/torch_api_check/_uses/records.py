"""What the walk over a file finds.

The *walk* is the one pass over a file's syntax tree that lists its uses of torch.
"""

import ast
import enum
from typing import NamedTuple

from .._data.api import INSTANCE, Name
from .._data.calls import Shape


class Kind(enum.Enum):
    """How a name is used. Each value is the exception that such a use raises if the name is missing."""

    READ = "AttributeError"
    FROM_IMPORT = "ImportError"
    IMPORT = "ModuleNotFoundError"
    ASSIGNED = "assigned"
    NEVER_EVALUATED = "never evaluated"


class Use(NamedTuple):
    """One mention of a torch name."""

    name: Name
    known: int
    """How many parts of `name` an earlier use has covered, such as the import of ``nn`` for ``nn.Linear``."""
    node: ast.expr | ast.stmt | ast.alias
    kind: Kind = Kind.READ
    call: ast.Call | None = None
    origin: ast.stmt | None = None
    """The import that the name comes from."""

    @property
    def is_evaluated(self) -> bool:
        """Whether the code reads the name when it runs."""
        return self.kind is not Kind.NEVER_EVALUATED and self.kind is not Kind.ASSIGNED

    @property
    def callee(self) -> Name:
        """`name`, but with ``super().__init__`` taken as the base class itself."""
        return self.name[:-2] if self.name[-2:] == (INSTANCE, "__init__") else self.name


class Check(NamedTuple):
    """An expression that may ask about torch's version."""

    node: ast.expr
    decides: ast.AST | None
    """The statement or conditional expression whose test it is, or is a part of."""


def shape_of(call: ast.Call) -> Shape:
    keywords = tuple([keyword.arg for keyword in call.keywords if keyword.arg]) if call.keywords else ()
    positional = len(call.args) - list(map(type, call.args)).count(ast.Starred)
    return Shape(positional, keywords, positional < len(call.args) or len(keywords) < len(call.keywords))
