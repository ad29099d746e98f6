"""Finds the classes that say on which torch versions they can be used, with a method such as ``is_available``.

The code that picks a backend calls such a method, and uses the class only if the answer is true. The method is
recognised by what it does: it is short, returns a yes or no, and returns no on some versions because of torch. Since
nothing proves that the method is asked, the uses of torch that it may protect are listed as unchecked.
"""

import ast
import sys
from collections.abc import Iterator

from .._names.meanings import Foreign
from .._names.other_packages import unused_on
from .._source.scopes import Function, Module, Scope, decorator_names, implied, last_name, statements_in
from .conditions import Answers, Conditions
from .doubts import Doubt, Lack, Question, where
from .reach import Reach

_MAX_FILES = 12
"""The most files that are searched for calls of such a method."""
_MAX_STATEMENTS = 15
"""A longer method is assumed to do more than answer whether its class can be used."""


def _may_be_an_answer(node: ast.expr | None) -> bool:
    """Return whether the returned value `node` may be a plain yes or no."""
    if isinstance(node, ast.Constant):
        return isinstance(node.value, bool)
    return isinstance(node, (ast.BoolOp, ast.Compare, ast.UnaryOp, ast.Call, ast.Name))


class Availability:
    def __init__(self, conditions: Conditions, reach: Reach) -> None:
        self._conditions, self._reach, self._timeline = conditions, reach, conditions.timeline
        self._resolver, self._project = conditions.world.resolver, conditions.world.resolver.project

    def doubts(self, method: Scope, question: Question) -> list[Doubt]:
        """Return a `Doubt` for each method like ``is_available`` whose answer may keep `method` from being called."""
        cls = method.parent
        if not (cls and isinstance(cls.node, ast.ClassDef)):
            return []
        if (Availability, cls) not in cls.module.cache:
            owners = reversed(self._resolver.own_ancestry(cls))
            functions = {getattr(each.node, "name", ""): each for owner in owners for each in owner.functions()}
            cls.module.cache[Availability, cls] = checks = list[tuple[Doubt, set[str] | None]]()
            for base in self._resolver.ancestry(cls):
                if isinstance(base, Foreign) and (releases := unused_on(base.name)):
                    reason = f"the class derives from `{base.name}`, which is never used on torch{releases}"
                    checks.append((Doubt(self._timeline.matching(releases), Lack.TOO_OLD, reason), None))
            for name, function in functions.items():
                if points := self._declined(function):
                    assert isinstance(function.node, Function)
                    place = where(function.node, function)
                    reason = f"`{name}` ({place}) returns false there, so the class may never be used"
                    guarded = None if self._speaks_for_its_class(function) else self._used_after(name, cls.module)
                    checks.append((Doubt(points, Lack.REMOVED, reason), guarded))
        name = getattr(method.node, "name", "")
        doubts = (doubt for doubt, guarded in cls.module.cache[Availability, cls] if guarded is None or name in guarded)
        return [doubt for doubt in doubts if doubt.excused(question)]

    def _speaks_for_its_class(self, method: Scope) -> bool:
        """Return whether `method` is a static or class method that may override a base class's.

        The answer of such a method is taken to apply to all the other methods of its class.
        """
        if not method.parent or {"staticmethod", "classmethod"}.isdisjoint(decorator_names(method.node)):
            return False
        packages = (
            each.name.split(".") for each in self._resolver.ancestry(method.parent) if isinstance(each, Foreign)
        )
        is_foreign = any(len(parts) > 1 and parts[0] not in sys.stdlib_module_names for parts in packages)
        name = getattr(method.node, "name", "")
        return is_foreign or any(name in base.binders for base in self._resolver.own_ancestry(method.parent)[1:])

    def _used_after(self, check: str, home: Module) -> set[str]:
        """Return the members that the project uses on an object once the object's method `check` has returned true.

        For ``if backend.applies(path): backend.read(path)``, the result has "read".
        """
        paths = [path for path in self._project.mentioning(check) if self._project.may_affect(path, home.path)]
        members = set()
        for module in filter(None, map(self._project.load, paths[:_MAX_FILES])):
            key = (Availability, check)
            if key not in module.cache:
                module.cache[key] = set(self._used_after_in(check, module))
            members |= module.cache[key]
        return members

    def _used_after_in(self, check: str, module: Module) -> Iterator[str]:
        calls = {
            node: node.func.value
            for node in module.nodes_near(check)
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == check
        }
        for owner in set(map(last_name, calls.values())):
            for node in module.nodes_near(owner):
                if isinstance(node, ast.Attribute) and last_name(node.value) == owner:
                    tests = self._reach.route(module, node).tests()
                    parts = (part for test, holds, _ in tests for part, truth in implied(test, holds) if truth)
                    if any(isinstance(part, ast.Call) and last_name(calls.get(part)) == owner for part in parts):
                        yield node.attr

    def _declined(self, method: Scope) -> int:
        """Return the torch versions on which `method` returns false because of torch, if it only answers yes or no."""
        node = method.node
        assert isinstance(node, Function)
        statements = list(statements_in(node.body))
        values = [each.value for each in statements if isinstance(each, ast.Return)]
        if method.is_private or len(statements) > _MAX_STATEMENTS or not all(map(_may_be_an_answer, values)):
            return 0
        # A returned call or variable may be of any type. It counts as a yes or no only if the method is annotated with
        # `bool`, or has no other statement.
        is_unclear = last_name(node.returns) != "bool" and all(
            isinstance(each, (ast.Call, ast.Name)) for each in values
        )
        if not values or (is_unclear and len(statements) > 1 + bool(ast.get_docstring(node))):
            return 0
        # A class that asks this method itself uses it to pick between its own branches.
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

    def _running(self, node: ast.expr, scope: Scope) -> int:
        """Return the torch versions that the branches around `node`, within its own function, let through."""
        points = self._timeline.everything
        for test, holds, owner in self._reach.route(scope.module, node).branches:
            answers = self._conditions.of(test, owner).given(holds) if owner is scope else Answers()
            points &= ~answers.false
        return points
