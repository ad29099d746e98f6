"""Finds the public code that the project itself calls only behind guards.

A user may call such code directly, so the guards on its callers prove nothing. But most of it is internal helpers whose
names lack an underscore, so a failing use of torch in it is listed as unchecked instead of being reported. Names that
the top-level package exports are meant for users, and are still reported.

A `WayIn` is a reference to a function, a class or a variable. A *point* is one version of torch, and a set of points is
an integer with one bit for each (see `_data.releases`).
"""

import ast
import itertools
from collections.abc import Iterator
from pathlib import Path

from .._names.exceptions import CATCH_ALL
from .._names.meanings import OwnClass, OwnModule, Variable
from .._names.other_packages import refused_elsewhere
from .._source.parents import parents_of
from .._source.scopes import DEFINITIONS, Function, Module, Scope, last_name, start
from .availability import Availability
from .callers import Callers, Target, WayIn, is_kept, refers_to
from .conditions import Conditions
from .doubts import Doubt, Lack, Question
from .reach import Reach
from .route import Passage, Route

_MAX_FILES = 20
"""If more files than this mention a name, the search cannot tell which mentions refer to a given definition."""
_CALLED_BY_TORCH = {"forward", "backward"}


class OwnCalls(Callers):
    """A search for callers that assumes that only the project itself calls its code, even its public code."""

    def __init__(self, conditions: Conditions, reach: Reach, *, by_member: bool) -> None:
        """If `by_member` is true, search for each method by its name. Otherwise, search for uses of its class."""
        super().__init__(conditions, reach, across_files=True)
        self._files: dict[tuple[str, bool], list[Path]] = {}
        self._by_member = by_member

    def _is_internal(self, scope: Scope) -> bool:
        name = getattr(scope.node, "name", "")
        if name == "_":  # A function named `_` is called through its decorator, never by name.
            return False
        if scope.parent is None or isinstance(scope.parent.node, Function):
            return scope.parent is not None
        if isinstance(scope.parent.node, ast.ClassDef):
            is_implicit = name.endswith("__") or name in _CALLED_BY_TORCH
            if not self._by_member or is_implicit or self._is_called_by_torch(scope):
                return False
        return scope.is_private or len(self._files_with(name, scope.parent)) <= _MAX_FILES

    def _files_with(self, name: str, outer: Scope) -> list[Path]:
        """Return the files that may refer to `name`, which the scope `outer` defines.

        A member of a class counts only where a dot or a quote precedes it.
        """
        key = (name, outer.parent is None)
        if key not in self._files:
            forms = [b"%c%b" % (sign, name.encode()) for sign in b".\"'"] if outer.parent else [b""]
            contents = {path: self._project.content(path) for path in self._project.mentioning(name)}
            paths = [path for path, content in contents.items() if any(form in content for form in forms)]
            # Put __init__.py files first. An export there often ends the search before the other files are parsed.
            self._files[key] = sorted(paths, key=lambda path: (path.stem != "__init__", len(contents[path])))
        return self._files[key]

    def _is_top(self, module: Module) -> bool:
        return module.path.stem == "__init__" and self._is_open(module.path)

    def _passing(self, way: WayIn, question: Question, doubts: list[Doubt] | None) -> int:
        # Programs often wrap all their work in `except Exception`, so such a handler does not count as a guard.
        catches_all = not CATCH_ALL.isdisjoint(way.route.caught)
        question = question._replace(exception="") if catches_all else question
        # Guards are rarely written for names that torch has removed. For those names, ignore the guards that could not
        # be evaluated.
        return super()._passing(way, question, doubts if question.lack is Lack.TOO_OLD else None)

    def _ways_in(self, target: Target) -> Iterator[WayIn]:
        if isinstance(target, Path):
            yield from super()._ways_in(target)
            return
        home = target.module if isinstance(target, Scope) else target.scope.module
        name = getattr(target.node, "name", "") if isinstance(target, Scope) else target.name
        outer = target.parent if isinstance(target, Scope) else target.scope
        assert outer is not None
        # Yield the package's export of the name first, since that ends the search before other files are parsed.
        if outer is home.scope and self._is_exported(name, home):
            yield WayIn(Route(home.scope, self._conditions.timeline.everything))
        for module in self._modules_with(name, outer):
            for node in module.nodes_near(name):
                is_inside = isinstance(target, Scope) and module is home and _spans(target.node, node)
                if (
                    not is_inside
                    and refers_to(node, name, exports=self._is_top(module))
                    and not self._is_a_namesake(node, module, outer)
                ):
                    yield from self._way_through(node, module, home)
        if isinstance(target, Scope):
            calls = (each for each in getattr(target.node, "decorator_list", ()) if isinstance(each, ast.Call))
            given = (value for call in calls for value in (*call.args, *(each.value for each in call.keywords)))
            for key in filter(None, (self._key(value, outer) for value in given)):
                yield from self._choices_of(key, home)

    def _is_exported(self, name: str, home: Module) -> bool:
        """Return whether the top-level package exports `name`, through ``import *`` or a string as in `__all__`."""
        package = self._project.top_package(home.path.parent)
        if not (top := package and self._project.load(package / "__init__.py")):
            return False
        is_listed = any(isinstance(node, ast.Constant) and node.value == name for node in top.nodes_near(name))
        return is_listed or bool(self._resolver.star_source(top, name))

    def _modules_with(self, name: str, outer: Scope) -> Iterator[Module]:
        home = outer.module
        yield home
        if not isinstance(outer.node, Function):
            others = [path for path in self._files_with(name, outer) if path != home.path]
            yield from filter(None, map(self._project.load, others[: 5 * _MAX_FILES]))

    def _way_through(self, node: ast.stmt | ast.expr, module: Module, home: Module) -> Iterator[WayIn]:
        """Yield the ways in which the reference `node` can lead to running the code that it names.

        An annotation, an ``isinstance`` test, an assignment to an attribute, or a string outside ``getattr`` runs
        nothing, and yields none.
        """
        statement = module.statement_at(start(node))
        assert statement is not None
        around = parents_of(node, statement, module)
        is_only_text = isinstance(node, ast.Constant) and last_name(getattr(around[0], "func", None)) != "getattr"
        if is_only_text or _only_names_a_type([node, *around]) or _is_only_changed([node, *around]):
            return
        route = self._route_to_a_reference(node, module)
        if route.only_for_typing:
            return
        way = WayIn(route, not self._is_dead_code(route) and self._can_guard(module.path, home.path))
        holder = _holder(node, around, route.scope, by_member=self._by_member)
        table = around[0] if around else None
        if isinstance(holder, Variable) and isinstance(table, ast.Dict) and node in table.values:
            key = self._key(table.keys[table.values.index(node)], route.scope)
            if key and (choices := list(self._choices_of(key, module))):
                yield from choices
                return
        yield way._replace(holder=holder, is_kept=is_kept(node, module))

    def _key(self, node: ast.AST | None, scope: Scope) -> str:
        """Return the registry key that `node` spells, as ``"flex"`` and ``Backend.FLEX`` do, or else ""."""
        match node:
            case ast.Constant(value=str(word)) if word.isidentifier():
                return word
            case ast.Attribute():
                owner = self._resolver.expression(node.value, scope)
                if isinstance(owner, OwnModule) or (isinstance(owner, OwnClass) and not owner.is_instance):
                    return node.attr
        return ""

    def _choices_of(self, key: str, home: Module) -> Iterator[WayIn]:
        """Yield a guarded `WayIn` for the registry entry `key`, if the project rejects that key on some torch versions.

        An example is ``if backend == "flex" and OLD_TORCH: raise``, for a function that is registered as "flex".
        """
        timeline = self._conditions.timeline
        if releases := refused_elsewhere(key, home.text.source):
            yield WayIn(Route(home.scope, timeline.everything & ~timeline.matching(releases)))
            return
        paths = self._project.mentioning(key)
        for module in filter(None, map(self._project.load, paths if len(paths) <= _MAX_FILES else [home.path])):
            for node in module.nodes_near(key):
                if isinstance(node, ast.If) and self._can_guard(module.path, home.path):
                    scope = module.scope_at(start(node))
                    is_tested = any(self._key(part, scope) == key for part in ast.walk(node.test))
                    if is_tested and (refusals := self._reach.refusals_of(node, key, scope)):
                        points = timeline.everything
                        for each in refusals:
                            points &= ~each.points if each.is_certain else points
                        doubts = tuple(each.doubt._replace(points=each.points) for each in refusals)
                        yield WayIn(Route(module.scope, points, doubts))
                        return


class BackendCalls(OwnCalls):
    """A search for callers that also counts a class as a guard on the versions where it says that it is unusable."""

    def __init__(self, conditions: Conditions, reach: Reach) -> None:
        super().__init__(conditions, reach, by_member=True)
        self._availability = Availability(conditions, reach)

    def _passage(self, route: Route, question: Question) -> Passage:
        points, doubts = super()._passage(route, question)
        return Passage(points, [*doubts, *self._availability.doubts(route.scope, question)])

    def _passing(self, way: WayIn, question: Question, doubts: list[Doubt] | None) -> int:
        points = super()._passing(way, question, doubts)
        if doubts is not None:
            for doubt in self._availability.doubts(way.route.scope, question):
                points &= ~doubt.points
                doubts.append(doubt)
        return points


class ConditionalCalls(OwnCalls):
    """A search for callers in which any condition with an unknown result is a guard, like ``backend == "flex"``.

    It is used when the project tests whether torch has the missing name. The result of that test often gets to the call
    only indirectly, as data such as `backend`.
    """

    def __init__(self, conditions: Conditions, reach: Reach, *, only_feature_tests: bool) -> None:
        """With `only_feature_tests`, a condition counts only if it is computed from a test for the missing name."""
        super().__init__(conditions, reach, by_member=True)
        self._only_feature_tests = only_feature_tests

    def _passing(self, way: WayIn, question: Question, doubts: list[Doubt] | None) -> int:
        points, route = super()._passing(way, question, doubts), way.route
        dependence = self._conditions.world.dependence
        for test, _, scope in route.tests():
            if scope.parent and (not self._only_feature_tests or dependence.tests_for(test, scope, question.word)):
                answers = self._conditions.of(test, scope)
                points &= answers.true | answers.false
        return points


def _spans(outer: ast.AST, node: ast.stmt | ast.expr) -> bool:
    return isinstance(outer, DEFINITIONS) and start(outer)[0] <= node.lineno <= (outer.end_lineno or 0)


def _only_names_a_type(chain: list[ast.AST]) -> bool:
    """Return whether the node ``chain[0]`` is in an annotation, or is the type in an ``isinstance`` call.

    The rest of `chain` lists that node's ancestors, innermost first.
    """
    for inner, outer in itertools.pairwise(chain):
        if inner in (getattr(outer, "annotation", None), getattr(outer, "returns", None)):
            return True
        if isinstance(outer, ast.Call):
            return last_name(outer.func) in ("isinstance", "issubclass") and inner in outer.args[1:]
    return False


def _is_only_changed(chain: list[ast.AST]) -> bool:
    """Return whether the node ``chain[0]`` is the ``f`` in ``f.x = ...``. The rest of `chain` lists its ancestors."""
    owners = itertools.takewhile(lambda node: isinstance(node, (ast.Attribute, ast.Subscript)), chain[1:])
    return any(isinstance(getattr(node, "ctx", None), ast.Store) for node in owners)


def _holder(node: ast.AST, around: list[ast.AST], scope: Scope, *, by_member: bool) -> Target | None:
    """Return the subclass, class or variable that stores the reference `node`, or None if it may be called at once."""
    if isinstance(scope.node, Function) or not around:
        return None
    statement = around[-1]
    if any(isinstance(each, ast.Call) for each in around) or node in getattr(statement, "decorator_list", ()):
        return None
    if isinstance(statement, DEFINITIONS):  # The reference is a base class or a default argument.
        return scope.child(statement) if not scope.parent else scope
    if scope.parent and not by_member:
        return scope
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return Variable(scope, name)
    return scope if scope.parent else None
