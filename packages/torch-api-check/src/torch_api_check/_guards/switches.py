"""Finds the options and classes that a check of torch's version switches off, in any file of the project.

An *option* here is an attribute that a branch tests, as in ``if config.is_async``, or a word that a branch compares
with, as in ``if backend == "flex"``. Other code may switch it off on old releases::

    if self.is_async and OLD_TORCH:
        self.is_async = False

The two places are matched by the option's name alone. A class may also switch itself off, with a method such as
``is_available`` that the code which picks a backend calls. Neither proves anything, so they only leave a use unchecked.
"""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from .._names.other_packages import refused_elsewhere
from .._source.project import lines_with
from .._source.scopes import Function, Module, Scope, implied, last_name, start, statements_in
from .conditions import Answers, Conditions
from .doubts import Doubt, Lack, Question, where
from .reach import Reach, Route

_MAX_FILES = 12
"""If more other files than this may set an option, its name is too common to tell which of them mean the same one."""


_MAX_STATEMENTS = 15
"""A longer method is assumed to do more than answer whether its class can be used."""


class Switch(NamedTuple):
    """The state that an option must be in for a branch to run."""

    word: str
    is_attribute: bool
    is_on: bool


def _switches(test: ast.expr, holds: bool) -> Iterator[Switch]:
    for part, truth in implied(test, holds):
        match part:
            case ast.Attribute():
                yield Switch(part.attr, True, truth)
            case ast.Compare(ops=[ast.Is() | ast.IsNot() as sign], comparators=[ast.Constant(value=None)]):
                if isinstance(part.left, ast.Attribute):
                    yield Switch(part.left.attr, True, truth == isinstance(sign, ast.IsNot))
            case ast.Compare(ops=[sign], comparators=[choice]) if word := _choice(choice):
                if isinstance(sign, (ast.Eq, ast.Is) if truth else (ast.NotEq, ast.IsNot)):
                    yield Switch(word, False, True)


def _choice(node: ast.AST | None) -> str:
    """Return the word in a string such as "flex" or an enum member such as ``Backend.FLEX``, or else ""."""
    if isinstance(node, ast.Constant):
        return node.value if isinstance(node.value, str) and node.value.isidentifier() else ""
    return node.attr if isinstance(node, ast.Attribute) and node.attr.isupper() else ""


def _may_be_an_answer(node: ast.expr | None) -> bool:
    """Return whether the returned value `node` may be a plain yes or no."""
    if isinstance(node, ast.Constant):
        return isinstance(node.value, bool)
    return isinstance(node, (ast.BoolOp, ast.Compare, ast.UnaryOp, ast.Call, ast.Name))


class Switches:
    def __init__(self, conditions: Conditions, reach: Reach) -> None:
        self._conditions, self._reach, self._timeline = conditions, reach, conditions.timeline
        self._project = conditions.world.resolver.project
        self._elsewhere: dict[Switch, list[Doubt]] = {}

    def doubts(self, route: Route, question: Question) -> list[Doubt]:
        """Return a `Doubt` for each check that may switch off the class at the end of `route`, or an option on it."""
        options = self._of_options(route) if question.lack is Lack.TOO_OLD else ()
        return [doubt for doubt in (*self._of_class(route.scope), *options) if doubt.excused(question)]

    def _of_class(self, method: Scope) -> list[Doubt]:
        """Return a `Doubt` for each method like ``is_available`` through which the class of `method` declines to run.

        That is a public method that returns false on some torch versions, and that only other code calls.
        """
        cls = method.parent
        if not (cls and isinstance(cls.node, ast.ClassDef)):
            return []
        if (Switches, cls) not in cls.module.cache:
            found: dict[str, Doubt] = {}
            for owner in reversed(self._conditions.world.resolver.own_ancestry(cls)):
                for function in owner.functions():
                    assert isinstance(function.node, Function)
                    name, check = function.node.name, where(function.node, function)
                    reason = f"`{name}` ({check}) returns false there, so the class may never be used"
                    found[name] = Doubt(self._declined(function), Lack.REMOVED, reason)
            cls.module.cache[Switches, cls] = [doubt for doubt in found.values() if doubt.points]
        doubts: list[Doubt] = cls.module.cache[Switches, cls]
        return doubts

    def _declined(self, method: Scope) -> int:
        """Return the torch versions on which `method` returns false because of torch, if it only answers yes or no."""
        node = method.node
        assert isinstance(node, Function)
        statements = list(statements_in(node.body))
        values = [each.value for each in statements if isinstance(each, ast.Return)]
        if method.is_private or len(statements) > _MAX_STATEMENTS or not all(map(_may_be_an_answer, values)):
            return 0
        # A call or a variable may be anything. It is taken for an answer if the method does nothing else.
        is_unclear = last_name(node.returns) != "bool" and all(
            isinstance(each, (ast.Call, ast.Name)) for each in values
        )
        if not values or (is_unclear and len(statements) > 1 + bool(ast.get_docstring(node))):
            return 0
        uses = (each for each in method.module.nodes_near(node.name) if last_name(each) == node.name)
        if any(getattr(getattr(each, "value", None), "id", "") in ("self", "cls") for each in uses):
            return 0
        if not self._conditions.world.dependence.nearby(node, method).depends_on_torch:
            return 0
        points = 0
        for value in filter(None, values):
            declined = self._running(value, method) & self._conditions.of(value, method).false
            points |= declined if self._timeline.recorded & ~declined else 0
        return points

    def _of_options(self, route: Route) -> Iterator[Doubt]:
        passed = ((test, False) for test, _ in route.passed)
        for test, holds in (*((test, holds) for test, holds, _ in route.branches), *passed):
            for switch in _switches(test, holds):
                yield from self._in_module(switch, route.scope.module)
                yield from self._in_project(switch)

    def _in_project(self, switch: Switch) -> list[Doubt]:
        if switch not in self._elsewhere:
            project, word = self._project, switch.word.encode()
            may_set = re.compile(
                rb"\.%b\s*(:[^=]*)?=(?!=)|\.%b\b.*\b(and|or)\b|\b(and|or)\b.*\.%b\b" % (word, word, word)
                if switch.is_attribute
                else rb"""(=|\bin|\bis|return)\s[\s(\[{]*(["']|\w+\.)%b\b""" % word
            )
            paths = [
                path
                for path in project.mentioning(switch.word)
                if any(map(may_set.search, lines_with(project.content(path), switch.word)))
            ]
            modules = filter(None, map(project.load, paths if len(paths) <= _MAX_FILES else []))
            self._elsewhere[switch] = [doubt for module in modules for doubt in self._in_module(switch, module)]
        return self._elsewhere[switch]

    def _in_module(self, switch: Switch, module: Module) -> list[Doubt]:
        if switch not in module.cache:
            module.cache[switch] = []
            if releases := refused_elsewhere(switch.word, module.text.source):
                reason = f"it depends on the option `{switch.word}`, which transformers refuses on torch{releases}"
                module.cache[switch].append(Doubt(self._timeline.matching(releases), Lack.TOO_OLD, reason))
            for node in module.nodes_near(switch.word):
                if isinstance(node, (ast.If, ast.Assign, ast.AnnAssign, ast.Return)):
                    scope = module.scope_at(start(node))
                    points = self._switched_off(switch, node, scope)
                    # A check that switches the option off on the newest release is not there for old releases.
                    if points & self._timeline.recorded and not points & self._timeline.newest:
                        check = f"a check of torch at {where(node, scope)}"
                        reason = f"it depends on the option `{switch.word}`, which {check} may switch off"
                        module.cache[switch].append(Doubt(points, Lack.TOO_OLD, reason))
        found: list[Doubt] = module.cache[switch]
        return found

    def _switched_off(self, switch: Switch, node: ast.stmt, scope: Scope) -> int:
        """Return the torch versions on which the statement `node` may keep `switch` from being in the needed state."""
        if isinstance(node, ast.If):
            return self._rejected(switch, node, scope)
        value: ast.expr | None = getattr(node, "value", None)
        if value is None:
            return 0
        everything = self._timeline.everything
        if not switch.is_attribute:  # The word is chosen only on some versions: `backend = "flex" if NEW else "eager"`.
            choices = (value.body, value.orelse) if isinstance(value, ast.IfExp) else (value,)
            chosen = next((each for each in choices if _choice(each) == switch.word), None)
            return everything & ~self._running(chosen, scope) if chosen else 0
        targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
        if not any(isinstance(each, ast.Attribute) and each.attr == switch.word for each in targets):
            return 0
        running = self._running(node, scope)
        if isinstance(value, ast.Constant):
            return everything & ~running if bool(value.value) == switch.is_on else running
        return self._conditions.of(value, scope).given(switch.is_on).false & running

    def _rejected(self, switch: Switch, node: ast.If, scope: Scope) -> int:
        """Return the old torch versions on which `node` raises for `switch`, or replaces the option's value."""
        if switch not in _switches(node.test, True):
            return 0
        compared = {last_name(part.left) for part in ast.walk(node.test) if isinstance(part, ast.Compare)} - {""}
        points = 0
        for inner in statements_in(node.body):
            if isinstance(inner, ast.Assert):
                rejected = self._conditions.of(inner.test, scope).false
            elif isinstance(inner, ast.Raise) or not compared.isdisjoint(map(last_name, getattr(inner, "targets", ()))):
                rejected = self._running(inner, scope)
            else:
                continue
            points |= 0 if rejected & self._timeline.newest else rejected
        return points

    def _running(self, node: ast.stmt | ast.expr, scope: Scope) -> int:
        """Return the torch versions that the branches around `node`, within its own function, let through."""
        points = self._timeline.everything
        for test, holds, owner in self._reach.route(scope.module, node).branches:
            answers = self._conditions.of(test, owner).given(holds) if owner is scope else Answers()
            points &= ~answers.false
        return points
