"""Defines `Route`, the record of the guards between the top of a file and a place in it. `reach` fills it in.

A *point* is one version of torch, and a set of points is an integer with one bit for each (see `_data.releases`). A
`Doubt` is a guard that depends on torch but could not be evaluated.
"""

import ast
from typing import NamedTuple

from .._names.exceptions import Caught
from .._source.scopes import Scope
from .conditions import Answers
from .doubts import Doubt, Lack, doubt_at
from .exits import NEVER, Exits
from .options import Refusal

MAX_TESTS = 60
"""A route keeps only this many of its latest conditions, so that a long function takes linear time."""


class Route(NamedTuple):
    """The guards between the top of a file and a place in it."""

    scope: Scope
    points: int
    """The bit set of torch versions that may reach the place, because no guard is proved to stop them."""
    doubts: tuple[Doubt, ...] = ()
    refusals: tuple[Refusal, ...] = ()
    branches: tuple[tuple[ast.expr, bool, Scope], ...] = ()
    """The conditions of the branches around the place, each with the truth value that it has in that branch."""
    passed: tuple[tuple[ast.expr, Scope], ...] = ()
    """The conditions of the early exits before the place."""
    caught: Caught = frozenset()
    """The exceptions that are caught around the place, within its function."""
    supplied: frozenset[str] = frozenset()
    """The names that a ``mock.patch(..., create=True)`` around the place creates."""
    tolerated: tuple[tuple[Caught, int], ...] = ()
    """The exceptions that each ``xfail(raises=...)`` marker expects, with the versions on which it may apply."""
    only_for_typing: bool = False
    """True if the place is under ``if TYPE_CHECKING``."""

    def tests(self) -> list[tuple[ast.expr, bool, Scope]]:
        """Return the conditions of branches and early exits on the way, each with its needed value and its scope."""
        return [*self.branches, *((test, False, scope) for test, scope in self.passed)]

    def after(self, exits: Exits) -> "Route":
        if exits == NEVER:
            return self
        return self._replace(
            points=self.points & ~exits.proved,
            doubts=self.doubts + exits.doubts,
            refusals=self.refusals + exits.refusals,
            passed=(self.passed + exits.tests)[-MAX_TESTS:],
        )

    def where(self, answers: Answers, node: ast.expr | ast.stmt, covers: Lack) -> "Route":
        """Extend the route into code that runs only if the condition `node` is true. `answers` holds its results."""
        doubts = (doubt_at(node, self.scope, answers.unsure, covers),) if answers.unsure else ()
        return self._replace(points=self.points & ~answers.false, doubts=self.doubts + doubts)


class Passage(NamedTuple):
    """The result of applying the guards of a `Route` to one particular use of torch."""

    points: int
    """The torch versions that may reach the use, and on which its exception is not caught."""
    doubts: list[Doubt]
    """The guards that could not be evaluated, but may be protecting this use."""
