"""Finds which torch versions get from the top of a file to a place in it.

A *point* is one version of torch, and a set of points is an integer with one bit for each (see `_data.releases`). A
`Doubt` is a guard that depends on torch but could not be evaluated.
"""

import ast
import bisect
import re
from pathlib import Path
from typing import cast

from .._data.api import COMPANIONS, PACKAGES
from .._evaluation.evaluation import READ_VERSION
from .._names.exceptions import Caught, catches, caught_by, caught_in, only_looks_up, singles_out
from .._names.meanings import Foreign
from .._names.other_packages import EXITING, RUNS_IF
from .._source.parents import steps_in
from .._source.project import package_around
from .._source.scopes import (
    DEFINITIONS,
    Definition,
    Module,
    Scope,
    blocks,
    implied,
    index_of,
    last_name,
    may_switch,
    start,
    statements_in,
)
from .conditions import Answers, Conditions
from .declared import stated_minimum
from .doubts import Doubt, Lack, Question, asks_for, covered_by, doubt_at, doubts_of
from .exits import NEVER, ExitFinder, Exits
from .gated import GatedTests
from .markers import GATES, Markers
from .options import Refusal, option_of
from .route import MAX_TESTS, Passage, Route

_ABOUT_A_VERSION = re.compile(r"\d\.\d|version|upgrade|newer|nightly", re.IGNORECASE)


class Reach:
    def __init__(self, conditions: Conditions) -> None:
        self._conditions, self._resolver = conditions, conditions.world.resolver
        self._timeline = conditions.timeline
        self._exits = ExitFinder(conditions)
        self._markers = Markers(conditions.world)
        self._gated = GatedTests(self._resolver.project.root, conditions.timeline)
        self._refused: dict[Path, int] = {}

    def route(self, module: Module, target: ast.stmt | ast.expr) -> Route:
        route, position, body = Route(module.scope, self._timeline.everything), start(target), module.scope.node.body
        while (index := index_of(body, position)) is not None:
            statement = body[index]
            block = next((block for block in blocks(statement) if index_of(block, position) is not None), None)
            key = (Route, statement, block and block[0])
            if key not in module.cache:
                route = self._past_imports(route.after(self._exits.before(body, index, route.scope)), body, index)
                module.cache[key] = self._into_block(route, statement, block) if block else route
            route = module.cache[key]
            if block is None:
                route = self._into_expression(route, statement, target)
                break
            body = block
        return route._replace(points=route.points & ~self._gated.at(route.scope))

    def passage(self, route: Route, question: Question) -> Passage:
        is_caught = bool(question.exception) and catches(route.caught, question.exception)
        if is_caught and question.lack is Lack.NEVER_THERE and not singles_out(route.caught, question.exception):
            reason = "no release has it, but the code around it catches every exception"
            return Passage(route.points, [Doubt(route.points, Lack.NEVER_THERE, reason)])
        if is_caught or question.word in route.supplied:
            return Passage(0, [])
        points, doubts = route.points, [doubt for doubt in route.doubts if doubt.excused(question)]
        for expected, versions in route.tolerated:
            points &= ~versions if not question.exception or catches(expected, question.exception) else points
        if route.refusals:
            parts = ((part, scope) for test, holds, scope in route.branches for part in implied(test, holds))
            assumed = frozenset(option_of(*part, scope) for part, scope in parts)
            for refusal in route.refusals:
                if refusal.proves(assumed):
                    points &= ~refusal.points
                elif refusal.doubt.excused(question) and refusal.may_apply(assumed):
                    doubts.append(refusal.doubt._replace(points=refusal.points))
        for test, _, scope in route.tests() if question.word else ():
            if asks_for(test, question.word):
                answers = self._conditions.of(test, scope)
                doubts.append(doubt_at(test, scope, points & ~(answers.true | answers.false), Lack.NEVER_THERE))
        return Passage(points, doubts)

    def refusals_of(self, node: ast.If, word: str, scope: Scope) -> list[Refusal]:
        """Return the exits that the ``if`` statement `node` takes on some versions, if an option with `word` is set.

        An example is ``if backend == "flex" and OLD_TORCH: raise``, for the word "flex".
        """
        refusals = self._exits.of_block([node], scope).refusals
        return [each for each in refusals if any(option.holds and word in option.text for option in each.options)]

    def refused_in_assignments(self, module: Module, position: tuple[int, int]) -> int:
        """Return the torch versions on which an earlier line of the function, like ``graph = self.capture()``, raises.

        `route` ignores calls whose result is assigned, since there are many and they seldom check the version.
        """
        scope = module.scope_at(position)
        index = (index_of(scope.node.body, position) or 0) if scope.parent else 0
        totals: list[int] = module.cache.setdefault(("refused in assignments", scope), [0])
        for node in scope.node.body[len(totals) - 1 : index]:
            refused = 0
            if isinstance(node, (ast.Assign, ast.AnnAssign)) and isinstance(node.value, ast.Call):
                answers = self._conditions.refuses(node.value, scope)
                refused = answers.true if answers.traits & READ_VERSION else 0
            totals.append(totals[-1] | refused)
        return totals[index]

    def refusal_by_packages(self, path: Path) -> Doubt:
        """Return a `Doubt` for the torch versions on which a package around the module `path` raises or exits.

        Python runs a package's __init__.py before it imports any of its modules. That is no proof, because the module
        may be run as a script, or the __init__.py may import it before checking the version.
        """
        project, marker = self._resolver.project, package_around(path)
        if marker not in self._refused:
            refused = 0
            if project.top_package(marker.parent):
                refused = self.refusal_by_packages(marker).points
                if marker.is_file() and (package := project.load(marker)):
                    refused |= self._raising(package.scope).proved
            self._refused[marker] = refused
        reason = "the __init__.py of a package around it refuses that release, but the file may run before that check"
        return Doubt(self._refused[marker], Lack.NEVER_THERE, reason)

    def _past_imports(self, route: Route, body: list[ast.stmt], index: int) -> Route:
        """Inside a ``try``, remove from `route` the torch versions on which an import before ``body[index]`` fails."""
        if catches(route.caught, "ModuleNotFoundError"):
            for node in body[:index]:
                if isinstance(node, (ast.Import, ast.ImportFrom)):
                    route = route._replace(points=route.points & ~self._conditions.import_fails(node, route.scope))
        return route

    def _into_branch(self, route: Route, test: ast.expr, holds: bool) -> Route:
        scope = route.scope
        return route._replace(
            points=route.points & ~self._conditions.of(test, scope).given(holds).false,
            doubts=(*route.doubts, *doubts_of(test, holds, scope, self._conditions, Lack.NEVER_THERE)),
            branches=(*route.branches, (test, holds, scope))[-MAX_TESTS:],
        )

    def _into_block(self, route: Route, node: ast.stmt, block: list[ast.stmt]) -> Route:
        if isinstance(node, ast.If) or (isinstance(node, ast.While) and block is node.body):
            parts = implied(node.test, block is node.body)
            if any(holds and self._conditions.is_type_checking(part, route.scope) for part, holds in parts):
                route = route._replace(only_for_typing=True)
            return self._into_branch(route, node.test, block is node.body)
        if isinstance(node, DEFINITIONS):
            return self._into_definition(route, node)
        if isinstance(node, (ast.For, ast.AsyncFor)) and block is node.body:
            return route.where(self._conditions.of(node.iter, route.scope), node.iter, Lack.TOO_OLD)
        if isinstance(node, (ast.With, ast.AsyncWith)):
            for item in node.items:
                route = self._into_context(route, item.context_expr)
        elif isinstance(node, ast.Match):
            return self._into_case(route, node, block)
        elif hasattr(node, "handlers"):  # `try`, with or without `except*`
            return self._into_try(route, cast(ast.Try, node), block)
        return route

    def _into_context(self, route: Route, manager: ast.expr) -> Route:
        if not isinstance(manager, ast.Call):
            return route
        if may_switch(manager, "create", default=False):
            texts = (each.value for each in manager.args if isinstance(each, ast.Constant))
            route = route._replace(supplied=route.supplied.union(str(text).rpartition(".")[2] for text in texts))
        route = route._replace(caught=route.caught | caught_in(manager, route.scope, self._resolver))
        return route.after(self._exits.of_call(manager, route.scope))

    def _into_case(self, route: Route, node: ast.Match, block: list[ast.stmt]) -> Route:
        for case in node.cases:
            fits = self._conditions.case_matches(node.subject, case.pattern, route.scope)
            if case.body is block:
                route = route.where(fits, node.subject, Lack.NEVER_THERE)
                return self._into_branch(route, case.guard, True) if case.guard else route
            guard = self._conditions.of(case.guard, route.scope) if case.guard else Answers(self._timeline.everything)
            not_taken = Answers(false=fits.true & guard.true, unsure=fits.unsure | guard.unsure)
            route = route.where(not_taken, node.subject, Lack.NEVER_THERE)
        return route

    def _into_try(self, route: Route, node: ast.Try, block: list[ast.stmt]) -> Route:
        for handler in node.handlers:
            if block is node.body:
                route = route._replace(caught=route.caught | self._handled(node, handler, route.scope))
            elif block is handler.body and _is_a_second_try(node.body, block):
                # The handler also runs if torchvision or torchaudio is not installed. Ignore that case, since the
                # handler's own import then fails on every release.
                failing = self._conditions.import_fails(node.body[0], route.scope)
                route = route._replace(points=route.points & failing)
            elif block is handler.body:
                fails = self._conditions.fails_with(node.body, handler, route.scope)
                route = route.where(fails, node, covered_by(node, fails, route.scope, self._conditions))
            elif block is node.orelse:
                route = route.where(
                    self._conditions.fails_with(node.body, handler, route.scope).opposite, node, Lack.TOO_OLD
                )
        return route

    def _handled(self, node: ast.Try, handler: ast.ExceptHandler, scope: Scope) -> Caught:
        """Return the exceptions that `handler` guards against, by recovering or by rejecting a torch release."""
        caught, last = caught_by(handler.type, scope, self._resolver), handler.body[-1]
        if isinstance(last, ast.Raise) and (last.exc is None or last_name(last.exc) == handler.name):
            return frozenset()
        called = last.value.func if isinstance(last, ast.Expr) and isinstance(last.value, ast.Call) else None
        exits = called is not None and self._resolver.expression(called, scope) in set(map(Foreign, EXITING))
        if not (exits or isinstance(last, ast.Raise)):
            return caught
        # A handler that raises or exits is a guard only if its message is about a version, or if the `try` body only
        # looks up names. Other such handlers just reword the error, or report that torch is not installed.
        texts = (part.value for part in ast.walk(handler) if isinstance(part, ast.Constant))
        if any(isinstance(text, str) and _ABOUT_A_VERSION.search(text) for text in texts):
            return caught
        imported = {alias.name for each in node.body if isinstance(each, ast.Import) for alias in each.names}
        return caught if all(map(only_looks_up, node.body)) and imported.isdisjoint(PACKAGES) else frozenset()

    def _unless_skipped(self, route: Route, marker: ast.expr) -> Route:
        callee = self._resolver.expression(getattr(marker, "func", marker), route.scope)
        name = callee.name if isinstance(callee, Foreign) else ""
        runs = self._conditions.skips(marker, route.scope).opposite
        if expected := self._markers.expected_errors(marker, route.scope):
            return route._replace(tolerated=(*route.tolerated, (expected, runs.false | runs.unsure)))
        if runs.unsure and name in RUNS_IF and (arguments := getattr(marker, "args", None)):
            doubts = doubts_of(arguments[0], RUNS_IF[name], route.scope, self._conditions, Lack.REMOVED)
            route = route._replace(doubts=(*route.doubts, *doubts))
        return route.where(runs, marker, Lack.NEVER_THERE if name in GATES else Lack.TOO_OLD)

    def _into_definition(self, route: Route, node: Definition) -> Route:
        outer, top = route.scope, route.scope.module.scope
        if isinstance(node, ast.ClassDef):  # A class's body runs on import, even if a test marker skips the class.
            for decorator in node.decorator_list:
                route = (
                    route if self._markers.marks_a_test(decorator, outer) else self._unless_skipped(route, decorator)
                )
            return route._replace(scope=outer.child(node))
        # A function is normally called after its whole module has run, so all top-level exits guard it. If the module
        # itself calls the function, only the exits before that call do.
        calls = (call for call, caller in top.module.calls_of(node.name) if caller is top) if outer is top else ()
        early = [index_of(top.node.body, start(call)) or 0 for call in calls if isinstance(call.func, ast.Name)]
        for marker, scope in self._markers.of(node, outer, with_module=not early):
            route = self._unless_skipped(route._replace(scope=scope), marker)
        function = outer.child(node)
        route = route._replace(scope=function, caught=frozenset(), doubts=route.doubts + self._stated_minimum(function))
        ending = self._exits.before(top.node.body, min(early, default=len(top.node.body)), top)
        if self._timeline.recorded & ~ending.proved and not top.module.text.origins:
            route = route.after(ending)
        for earlier in (*self._markers.fixtures(function), *self._markers.set_up_methods(function)):
            route = route.after(self._raising(earlier))
        return route

    def _raising(self, function: Scope) -> Exits:
        """Return the exits through which `function` raises.

        A function that raises on every release is assumed to be abstract and overridden, so it gets no exits.
        """
        cache, key = function.module.cache, ("raising", function)
        if key not in cache:
            body = [s for s in function.node.body if not any(isinstance(n, ast.Return) for n in statements_in([s]))]
            exits = self._exits.of_block(body, function)
            cache[key] = exits if self._timeline.recorded & ~exits.proved else NEVER
        found: Exits = cache[key]
        return found

    def _stated_minimum(self, function: Scope) -> tuple[Doubt, ...]:
        outer = function.parent
        assert outer is not None
        if isinstance(outer.node, ast.ClassDef):
            classes = [outer]
        elif not outer.parent and function.is_private and getattr(function.node, "decorator_list", None):
            # The function's decorator may register it for the module's classes to call.
            classes = [outer.child(node) for node in outer.node.body if isinstance(node, ast.ClassDef)]
        else:
            return ()
        stated = [
            stated_minimum(self._resolver.own_ancestry(cls), self._timeline)
            for cls in classes
            if cls is outer or not cls.is_private
        ]
        return (min(filter(None, stated)),) if stated and all(stated) else ()

    def _into_expression(self, route: Route, statement: ast.stmt, target: ast.AST) -> Route:
        if target is statement:
            return route
        cache, steps = route.scope.module.cache, steps_in(statement, route.scope.module)
        path, node = [], target
        while node in steps and (Route, node) not in cache:
            path.append(node)
            node = steps[node][0]
        route = cache.get((Route, node), route)
        for node in reversed(path):
            route = cache[Route, node] = self._step(route, node, *steps[node])
        return route

    def _is_a_function(self, node: ast.AST, scope: Scope) -> bool:
        if isinstance(node, ast.Name):
            return bool(self._resolver.functions(self._resolver.name(node.id, scope)))
        return isinstance(node, ast.Lambda)

    def _caught_when_consumed(self, statement: ast.stmt, route: Route) -> Caught:
        """Return the exceptions that are caught wherever the generator that `statement` makes is consumed.

        A generator's code runs when it is consumed, which may be after the ``try`` that created it has ended.
        """
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                module, key = route.scope.module, ("reads", route.scope, name)
                if key not in module.cache:
                    reads = (node for node in module.nodes_near(name) if getattr(node, "id", None) == name)
                    own = (node for node in reads if module.scope_at(start(node)) is route.scope)
                    module.cache[key] = sorted(own, key=start)
                after = (statement.end_lineno or 0, statement.end_col_offset or 0)
                index = bisect.bisect_left(module.cache[key], after, key=start)
                first = module.cache[key][index] if index < len(module.cache[key]) else None
                return self.route(module, first).caught if first else frozenset()
            case ast.For():
                return route.caught
        return frozenset()

    def _step(self, route: Route, child: ast.AST, earlier: ast.AST, parent: ast.AST) -> Route:
        """Extend `route`, which leads to the node `earlier`, to the node `child`.

        `earlier` is the parent of `child`. In an ``and`` or ``or``, it is the previous operand if there is one.
        """
        if isinstance(parent, ast.BoolOp) and earlier is not parent:
            return self._into_branch(route, cast(ast.expr, earlier), isinstance(parent.op, ast.And))
        if isinstance(parent, ast.IfExp) and child is not parent.test:
            return self._into_branch(route, parent.test, child is parent.body)
        if isinstance(parent, ast.Lambda):
            return route._replace(caught=frozenset())
        if isinstance(child, ast.GeneratorExp) and isinstance(parent, ast.stmt) and route.caught:
            return route._replace(caught=route.caught & self._caught_when_consumed(parent, route))
        if isinstance(parent, ast.Call) and parent.keywords and self._is_a_function(child, route.scope):
            # In `pytest.param(function, marks=...)`, only the marked test case calls the function.
            for keyword in parent.keywords:
                route = self._unless_skipped(route, keyword.value) if keyword.arg == "marks" else route
        elif isinstance(parent, ast.comprehension) and child in parent.ifs:
            for test in parent.ifs[: parent.ifs.index(child)]:
                route = self._into_branch(route, test, True)
        elif not isinstance(child, ast.comprehension):
            for test in (test for loop in getattr(parent, "generators", ()) for test in loop.ifs):
                route = self._into_branch(route, test, True)
        return route


def _is_a_second_try(body: list[ast.stmt], handler: list[ast.stmt]) -> bool:
    """Return whether a ``try`` only imports from torchvision or torchaudio, and `handler` tries that library again."""
    modules = [getattr(node, "module", None) or "" for node in (*body, *handler) if isinstance(node, ast.ImportFrom)]
    first, *others = [module.partition(".")[0] for module in modules] or [""]
    return len(body) == 1 and isinstance(body[0], ast.ImportFrom) and first in COMPANIONS and first in others
