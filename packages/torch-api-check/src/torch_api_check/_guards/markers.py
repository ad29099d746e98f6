"""Finds the markers, fixtures and set-up methods of pytest and unittest, which may keep a test from running."""

import ast
from collections.abc import Iterator

from .._evaluation.evaluation import World
from .._names.exceptions import Caught, caught_by
from .._names.meanings import Foreign, Variable
from .._source.scopes import Function, Scope, decorator_names, last_name, may_switch

# If one of these methods raises, the other methods of its class never run.
_SET_UP = {"__init__", "__new__", "__post_init__", "setUp", "setUpClass", "setup_method", "setup_class"}
GATES = {"pytest.mark.upstream", "pytest.mark.torch_skip", "pytest.mark.torch_xfail"}
"""The markers of torch-test-utils. They declare that a test fails because of torch, so they may protect any use."""


class Markers:
    def __init__(self, world: World) -> None:
        self._resolver, self._dependence = world.resolver, world.dependence

    def marks_a_test(self, decorator: ast.expr, scope: Scope) -> bool:
        return self._dependence.of(decorator, scope).marks_a_test

    def expected_errors(self, marker: ast.expr, scope: Scope) -> Caught:
        """Return the exceptions in ``xfail(raises=...)``, also if `marker` is a variable that holds that marker.

        Any other exception fails the test. The result is empty for a marker without that argument.
        """
        if isinstance(meaning := self._resolver.expression(marker, scope), Variable):
            match meaning.scope.definitions(meaning.name):
                case [ast.Assign(value=value)]:
                    marker, scope = value, meaning.scope
        if isinstance(marker, ast.Call) and last_name(marker.func) == "xfail":
            for keyword in marker.keywords:
                if keyword.arg == "raises" and not isinstance(keyword.value, ast.Constant):
                    return caught_by(keyword.value, scope, self._resolver)
        return frozenset()

    def of(self, function: Function, outer: Scope, *, with_module: bool) -> Iterator[tuple[ast.expr, Scope]]:
        """Yield the decorators of `function`, and the test markers of its classes and module, each with its scope."""
        yield from ((decorator, outer) for decorator in function.decorator_list)
        scope: Scope | None = outer
        while scope and not isinstance(scope.node, Function) and (scope.parent or with_module):
            marks = scope.binders.get("pytestmark", ())
            yield from ((each.value, scope) for each in marks if isinstance(each, ast.Assign))
            for decorator in getattr(scope.node, "decorator_list", ()):
                if scope.parent and self.marks_a_test(decorator, scope.parent):
                    yield decorator, scope.parent
            scope = scope.parent

    def set_up_methods(self, function: Scope) -> list[Scope]:
        """Return the constructors and set-up methods that run before the method `function`."""
        cls, node = function.parent, function.node
        if (
            not (cls and function.receiver)
            or getattr(node, "name", "") in _SET_UP
            or "classmethod" in decorator_names(node)
        ):
            return []
        found: list[Scope] = []
        for name in sorted(_SET_UP):
            for scope in self._resolver.own_ancestry(cls):
                methods = [each for each in scope.binders.get(name, ()) if isinstance(each, Function)]
                found += map(scope.child, methods)
                # A base class's method of the same name runs only if the override calls it.
                if methods and name not in map(last_name, scope.module.nodes_near(name, methods[-1])):
                    break
        return found

    def fixtures(self, test: Scope) -> list[Scope]:
        """Return the pytest fixtures that run before `test` and are defined in the same module."""
        if not getattr(test.node, "name", "").startswith("test"):
            return []
        marks = [mark for mark in getattr(test.node, "decorator_list", ()) if isinstance(mark, ast.Call)]
        used = [name for mark in marks if last_name(mark.func) == "usefixtures" for name in mark.args]
        wanted = {*test.parameters, *(name.value for name in used if isinstance(name, ast.Constant))}
        top, found = test.module.scope, []
        for function in top.functions():
            for mark in getattr(function.node, "decorator_list", ()):
                if self._resolver.expression(getattr(mark, "func", mark), top) == Foreign("pytest.fixture"):
                    is_automatic = may_switch(mark, "autouse", default=False)
                    found += [function] if is_automatic or getattr(function.node, "name", "") in wanted else []
        return found
