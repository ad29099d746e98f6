"""Decides whether ``--fix`` may safely delete a version check that has one result on all supported releases."""

import ast
import re

from .._evaluation import expressions
from .._evaluation.evaluation import (
    ACTS,
    CHANGEABLE,
    READ_INSTALL,
    READ_LOADED,
    READ_NIGHTLY,
    OutOfSteps,
    Result,
    World,
    at_every_point,
)
from .._evaluation.values import UNKNOWN, Frame, Raised, truth
from .._names.meanings import Foreign, TorchName
from .._source.scopes import Scope, start

_PATCHES_THE_VERSION = re.compile(rb"""\btorch(?:\.__version__(?: *=[^=]|["'], *["'])|, *["']__version__["'], *["'])""")
_RISKS = {
    ACTS: "the check calls code that may do more than give an answer",
    CHANGEABLE: "other code may change or replace what the check reads",
    READ_NIGHTLY: "the check may give another answer on a nightly build",
    READ_INSTALL: "the check gives another answer where torch is not installed",
}


class Proofs:
    """Evaluates checks strictly (see `_evaluation.strict`) on the oldest supported torch release and all later ones."""

    def __init__(self, world: World, supported: int) -> None:
        self.resolver = world.resolver
        self._world, self._points = world._replace(strict=True), world.api.timeline.from_oldest(supported)

    def _results(self, node: ast.expr, scope: Scope) -> list[Result]:
        cache, key = scope.module.cache, (Proofs, node)
        if key not in cache:
            try:
                cache[key] = at_every_point(
                    self._world, lambda ev: expressions.evaluate(ev, node, Frame(scope, start(node)))
                )
            except (OutOfSteps, RecursionError):
                cache[key] = [Result(self._points, UNKNOWN, ACTS)]
        return [result for result in cache[key] if result.points & self._points]

    def confirms(self, node: ast.expr, scope: Scope, holds: bool) -> bool:
        results = self._results(node, scope)
        if any(result.traits & READ_LOADED for result in results):  # The answer depends on what has been imported.
            return False
        return all(not isinstance(each.value, Raised) and truth(each.value) is holds for each in results)

    def risk(self, node: ast.expr, scope: Scope) -> str:
        """Return why replacing the check `node` with its constant result could change behaviour, or "" if it cannot."""
        traits = 0
        for result in self._results(node, scope):
            traits |= result.traits
        owners = (part.value for part in ast.walk(node) if isinstance(part, ast.Attribute))
        uses_torch = any(isinstance(self.resolver.expression(owner, scope), TorchName) for owner in owners)
        if uses_torch or _has_imported_torch(node, scope):
            traits &= ~READ_INSTALL
        # A module-level constant is computed once, on import. A check inside a function runs later, so its result
        # changes if a test patches `torch.__version__`.
        reads_it_now = isinstance(node, ast.Call) or self._world.dependence.of(node, scope, 0).version
        if scope.parent and reads_it_now and self.resolver.project.has_match(_PATCHES_THE_VERSION, "__version__"):
            traits |= CHANGEABLE
        return next((risk for trait, risk in _RISKS.items() if traits & trait), "")

    def is_boolean(self, node: ast.expr, scope: Scope) -> bool:
        """Return whether `node` evaluates to a real bool. A comparison may not: comparing tensors gives a tensor."""
        match node:
            case ast.UnaryOp(op=ast.Not()) | ast.Compare(ops=[ast.Is() | ast.IsNot() | ast.In() | ast.NotIn()]):
                return True
            case ast.BoolOp():
                return all(self.is_boolean(operand, scope) for operand in node.values)
            case ast.Call():
                callee = self.resolver.expression(node.func, scope)
                if callee in [Foreign(name) for name in ("isinstance", "hasattr", "callable", "bool")] or (
                    isinstance(callee, TorchName) and callee.name[-1] == "is_available"
                ):
                    return True
        return all(isinstance(result.value, bool) for result in self._results(node, scope))

    def may_act(self, node: ast.expr, scope: Scope) -> bool:
        """Return whether evaluating `node` may have a side effect. Reading a name or an attribute has none."""
        if any(isinstance(part, (ast.Subscript, ast.comprehension, ast.BinOp)) for part in ast.walk(node)):
            return not all(isinstance(r.value, bool) and not r.traits & ACTS for r in self._results(node, scope))
        return any(result.traits & ACTS or isinstance(result.value, Raised) for result in self._results(node, scope))


def _has_imported_torch(node: ast.expr, scope: Scope | None) -> bool:
    while scope:
        for statement in scope.node.body:
            if isinstance(statement, (ast.Import, ast.ImportFrom)) and start(statement) < start(node):
                is_from = isinstance(statement, ast.ImportFrom)
                names = [getattr(statement, "module", "") or ""] if is_from else [each.name for each in statement.names]
                if not getattr(statement, "level", 0) and any(name.partition(".")[0] == "torch" for name in names):
                    return True
        scope = scope.parent
    return False
