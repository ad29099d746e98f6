"""Tracks conditions that do not depend on torch, for code that rejects an option on old releases.

After ``if use_flex and OLD_TORCH: raise``, an old release cannot reach the body of a later ``if use_flex``. It can
still reach that statement's ``else``.

A *point* is one version of torch, and a set of points is an integer with one bit for each (see `_data.releases`).
"""

import ast
import copy
from typing import NamedTuple

from .._source.scopes import Scope, statements_in, variable_name
from .doubts import Doubt, Lack

_OPPOSITES: dict[type, type[ast.cmpop]] = {ast.NotEq: ast.Eq, ast.IsNot: ast.Is, ast.NotIn: ast.In}


class Option(NamedTuple):
    """A condition that does not depend on torch, such as ``use_flex``, together with its truth value."""

    text: str
    """The condition's source, normalised so that it is the same in every method of a class."""
    holds: bool
    variables: frozenset[str]


class Refusal(NamedTuple):
    """An early exit that some torch versions take only with some options: ``if use_flex and OLD_TORCH: raise``."""

    options: frozenset[Option]
    points: int
    doubt: Doubt
    """Marks a later use as unchecked if it is unclear whether that use runs only with the same options."""
    is_certain: bool

    def proves(self, assumed: frozenset[Option]) -> bool:
        return self.is_certain and bool(self.options) and self.options <= assumed

    def may_apply(self, assumed: frozenset[Option]) -> bool:
        """Return whether the options in `assumed` share a variable with this exit's options, and contradict none."""
        if any(option._replace(holds=not option.holds) in assumed for option in self.options):
            return False
        return any(ours.variables & theirs.variables for ours in self.options for theirs in assumed)


def refusal(options: frozenset[Option], doubt: Doubt, *, is_certain: bool) -> Refusal:
    return Refusal(options, doubt.points, doubt._replace(covers=Lack.TOO_OLD), is_certain)


def option_of(condition: ast.expr, holds: bool, scope: Scope) -> Option:
    key = (Option, condition)
    if key not in scope.module.cache:
        node, names = copy.deepcopy(condition), _attribute_names(scope)
        flipped = isinstance(node, ast.Compare) and len(node.ops) == 1 and type(node.ops[0]) in _OPPOSITES
        if flipped and isinstance(node, ast.Compare):
            node.ops = [_OPPOSITES[type(node.ops[0])]()]
        # Collect the nodes that do not count as variables of the condition: `a.b` in `a.b.c`, and `f` in `f(x)`.
        inner = {
            getattr(each, "func", None) or getattr(each, "value", None)
            for each in ast.walk(node)
            if isinstance(each, (ast.Call, ast.Attribute))
        }
        for each in ast.walk(node):
            if isinstance(each, ast.Name):
                each.id = names.get(each.id, each.id)
        variables = (
            each for each in ast.walk(node) if isinstance(each, (ast.Name, ast.Attribute)) and each not in inner
        )
        scope.module.cache[key] = Option(ast.unparse(node), not flipped, frozenset(map(ast.unparse, variables)))
    option: Option = scope.module.cache[key]
    return option._replace(holds=option.holds == holds)


def _attribute_names(scope: Scope) -> dict[str, str]:
    """Map each variable of the method `scope` to the attribute that stores it, as after ``self.flex = use_flex``."""
    names = {scope.receiver: "self"} if scope.receiver else {}
    for node in statements_in(scope.node.body) if scope.receiver else ():
        match node:
            case (
                ast.Assign(targets=[target], value=ast.Name(id=name))
                | ast.AnnAssign(target=target, value=ast.Name(id=name))
            ):
                owner, _, attribute = (variable_name(target) or "").partition(".")
                if attribute and owner == scope.receiver:
                    names[name] = f"self.{attribute}"
    return names
