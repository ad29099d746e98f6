"""Decides which uses of torch may be protected by a guard that could not be evaluated.

A `Doubt` records such a guard, for example ``if new_enough(torch.__version__)`` with a function from another package. A
use that the guard may protect is listed as unchecked instead of being reported.
"""

import ast
import enum
import sys
from collections.abc import Iterator
from typing import NamedTuple

from .._evaluation.evaluation import READ_VERSION, UNSURE_EXIT, USED_CHANGED, USED_FOREIGN
from .._names import other_packages
from .._names.exceptions import CATCH_ALL, caught_by, is_probe
from .._names.meanings import Foreign, Variable
from .._source.scopes import Function, Scope, statements_in
from .conditions import Answers, Conditions

_MAX_QUOTED = 60
_STEPS_TO_THE_VERSION = 3
"""How many variables or functions may lie between a condition and torch's version, for it to count as a direct test.

Three allows for a boolean constant that calls a helper, which reads a parsed version.
"""


class Lack(enum.IntEnum):
    """The reason why a torch release lacks a name.

    The values are ordered. A guard that may protect against one reason may also protect against those with lower
    values.
    """

    TOO_OLD = 1
    """A later release added the name. Any guard may be there to protect such a use."""
    REMOVED = 2
    """An earlier release removed the name. Only a branch that older releases may take can protect such a use."""
    NEVER_THERE = 3
    """No known release has the name. Only a branch around the use can protect it, such as one for nightly builds."""


class Question(NamedTuple):
    """Describes how a use of torch fails. This determines which guards can protect the use."""

    lack: Lack
    exception: str = ""
    """The exception that the use raises on the failing releases. Empty if there is none, as for a deprecated name."""
    word: str = ""
    """The missing name or keyword. A guard that mentions this word may be protecting the use, whatever `lack` is."""


class Doubt(NamedTuple):
    points: int
    covers: Lack
    reason: str
    words: frozenset[str] = frozenset()

    def excused(self, question: Question) -> int:
        return self.points if question.lack <= self.covers or question.word in self.words else 0


def doubt_at(
    node: ast.expr | ast.stmt, scope: Scope, points: int, covers: Lack, words: frozenset[str] = frozenset()
) -> Doubt:
    text = scope.module.source_of(node) if isinstance(node, ast.expr) else "try"
    quoted = text if len(text) <= _MAX_QUOTED else f"{text[:_MAX_QUOTED]}..."
    return Doubt(points, covers, f"`{quoted}` ({where(node, scope)}) may guard it, but could not be worked out", words)


def where(node: ast.expr | ast.stmt, scope: Scope) -> str:
    origin = scope.module.text.origin(node.lineno)
    return f"cell {origin.cell}, line {origin.line}" if origin.cell else f"{scope.module.path.name}:{origin.line}"


def parts_of(test: ast.expr, holds: bool) -> Iterator[tuple[ast.expr, bool]]:
    """Split `test` at ``and``, ``or`` and ``not``, and yield each operand with a truth value.

    The truth value is the one that helps `test` evaluate to `holds`. For ``a and not b`` with `holds` true, this yields
    ``(a, True)`` and ``(b, False)``.
    """
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from parts_of(test.operand, not holds)
    elif isinstance(test, ast.BoolOp):
        for operand in test.values:
            yield from parts_of(operand, holds)
    else:
        yield test, holds


def doubts_of(test: ast.expr, holds: bool, scope: Scope, conditions: Conditions, covers: Lack) -> list[Doubt]:
    """Return a `Doubt` for each part of `test` that may depend on torch but could not be evaluated.

    The results apply to the branch that runs when `test` evaluates to `holds`. `covers` is the highest `Lack` that they
    may protect against.
    """
    whole, timeline = conditions.of(test, scope), conditions.timeline
    open_points = timeline.everything & ~(whole.true | whole.false)
    found = []
    for part, wanted in parts_of(test, holds) if open_points and (whole.unsure or whole.traits & READ_VERSION) else ():
        answers = conditions.of(part, scope).given(wanted)
        if unsure := answers.unsure & open_points:
            inputs = conditions.world.dependence.nearby(part, scope)
            if inputs.depends_on_torch:
                is_close = _is_close_to_torch(part, answers, scope, conditions)
                may_be_for_older = is_close and _direction(part, scope, conditions) != (1 if wanted else -1)
                found.append(
                    doubt_at(part, scope, unsure, covers if may_be_for_older else Lack.TOO_OLD, frozenset(inputs.words))
                )
            elif not _is_about_data(part):
                found.append(doubt_at(part, scope, unsure, Lack.TOO_OLD))
        # A helper that is true on new releases but has no known result on old ones was only partly evaluated. It may
        # well be false on the old ones.
        elif answers.true & timeline.newest and (rest := open_points & ~answers.true):
            found.append(doubt_at(part, scope, rest, Lack.TOO_OLD))
    for part, wanted in parts_of(test, holds) if open_points and covers is Lack.NEVER_THERE else ():
        if wanted and _is_inherited_from_outside(part, scope, conditions):
            found.append(doubt_at(part, scope, open_points, Lack.TOO_OLD))
        match part:
            case ast.Compare(ops=[ast.Eq() | ast.NotEq() as sign], comparators=[ast.Constant(value=str(word))]):
                releases = other_packages.refused_elsewhere(word, scope.module.text.source)
                if releases and isinstance(sign, ast.Eq) == wanted:
                    reason = f"it depends on the option `{word}`, which transformers refuses on torch{releases}"
                    found.append(Doubt(timeline.matching(releases), Lack.TOO_OLD, reason))
    if whole.unsure and not any(conditions.of(part, scope).unsure for part, _ in parts_of(test, holds)):
        found.append(doubt_at(test, scope, whole.unsure, Lack.TOO_OLD))
    return found


def covered_by(node: ast.Try, fails: Answers, scope: Scope, conditions: Conditions) -> Lack:
    """Return the highest `Lack` against which `node` may protect its fallback. `fails` says when its body raises.

    The fallback can be for older releases only if the body checks the version or tries torch's own names. A name
    in a function that the body calls counts too, if some releases lack it and a handler is specific, as
    ``except AttributeError`` is.
    """
    world = conditions.world
    caught = (caught_by(handler.type, scope, world.resolver) - CATCH_ALL for handler in node.handlers)
    tries_a_change = fails.traits & USED_CHANGED and any(map(is_probe, caught))
    tries_torch = not fails.traits & USED_FOREIGN and world.dependence.tries_torch(node, scope)
    return Lack.NEVER_THERE if tries_torch or tries_a_change or fails.traits & UNSURE_EXIT else Lack.TOO_OLD


def _is_inherited_from_outside(part: ast.expr, scope: Scope, conditions: Conditions) -> bool:
    """Return whether `part` is an attribute like ``self.fused`` that only a base class in another package can set."""
    match part:
        case ast.Attribute(value=ast.Name(id=owner), attr=flag) if owner == scope.receiver and scope.parent:
            resolver = conditions.world.resolver
            bases = (each.name for each in resolver.ancestry(scope.parent) if isinstance(each, Foreign))
            is_outside = any("." in name and name.partition(".")[0] not in sys.stdlib_module_names for name in bases)
            # `training` is excluded because every nn.Module has it, whatever torch's version.
            return is_outside and flag != "training" and resolver.expression(part, scope) is None
    return False


def _is_close_to_torch(part: ast.expr, answers: Answers, scope: Scope, conditions: Conditions) -> bool:
    """Return whether the condition `part`, whose results are `answers`, tests torch's release directly.

    It does not if it tests data that a version check once influenced, or a name that another package adds to torch.
    """
    dependence = conditions.world.dependence
    tests_a_feature = not answers.traits & USED_FOREIGN and dependence.of(part, scope, 1).features
    return tests_a_feature or dependence.of(part, scope, _STEPS_TO_THE_VERSION).version


def _is_about_data(part: ast.expr) -> bool:
    """Return whether `part` compares with a number or a variable, like ``n < 1``, and so is not a feature test."""
    if not isinstance(part, ast.Compare) or isinstance(part.ops[0], (ast.Is, ast.IsNot, ast.In, ast.NotIn)):
        return False
    return not isinstance(getattr(part.comparators[0], "value", None), (str, bool))


def _direction(part: ast.expr, scope: Scope, conditions: Conditions, steps: int = _STEPS_TO_THE_VERSION) -> int:
    """Guess on which releases the condition `part` is true: 1 for newer ones, -1 for older ones, 0 if unclear."""
    resolver, dependence = conditions.world.resolver, conditions.world.dependence
    inputs, meaning = dependence.nearby(part, scope), resolver.expression(getattr(part, "func", part), scope)
    if isinstance(part, ast.Compare) and len(part.ops) == 1:
        sign = {ast.Gt: 1, ast.GtE: 1, ast.Lt: -1, ast.LtE: -1}.get(type(part.ops[0]), 0)
        if sign:
            return sign * (
                dependence.nearby(part.left, scope).version - dependence.nearby(part.comparators[0], scope).version
            )
    if inputs.features and not inputs.version:
        return -1 if isinstance(part, ast.Compare) and isinstance(part.ops[0], (ast.NotIn, ast.Is)) else 1
    # A flag or a helper has the direction of the checks that give its value.
    if isinstance(meaning, Variable) and steps:
        directions = {
            _direction(inner, home, conditions, steps - 1) * (1 if truth else -1)
            for value, home in _values_of(meaning)
            for inner, truth in parts_of(value, True)
        }
        return directions.pop() if len(directions) == 1 else 0
    return other_packages.direction(inputs.words) if isinstance(meaning, Foreign) else 0


def _values_of(variable: Variable) -> Iterator[tuple[ast.expr, Scope]]:
    """Yield each expression that is assigned to `variable` or that it returns, with the expression's scope."""
    for node in variable.scope.definitions(variable.name):
        if isinstance(node, Function):
            returns = (each for each in statements_in(node.body) if isinstance(each, ast.Return))
            yield from ((each.value, variable.scope.child(node)) for each in returns if each.value)
        elif isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
            yield node.value, variable.scope


def asks_for(test: ast.expr, word: str) -> bool:
    """Return whether `test` may be asking if `word` exists, as ``supports("word")`` and ``"word" in names`` do."""
    asked: list[ast.expr] = []
    for node in ast.walk(test):
        if isinstance(node, ast.Call):
            asked += node.args
        elif isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.In, ast.NotIn)):
            asked.append(node.left)
    return any(isinstance(node, ast.Constant) and node.value == word for node in asked)
