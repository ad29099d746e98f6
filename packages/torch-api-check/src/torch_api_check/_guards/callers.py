"""Applies the guards that surround the calls of a private function, or the imports of a module.

The search starts at a use of torch. It follows references and imports backwards until it finds code that a user can
run. A torch version is excluded only if every path has a guard that stops it. A cycle of calls is not a guard.

A *point* is one version of torch, and a set of points is an integer with one bit for each (see `_data.releases`). A
`Doubt` is a guard that depends on torch but could not be evaluated.
"""

import ast
import builtins
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .._names.exceptions import CATCH_ALL, catches, singles_out
from .._names.importers import importers, is_inside
from .._names.meanings import Foreign, OwnModule, TorchName, Variable
from .._names.outline import Definition
from .._source.parents import parents_of
from .._source.project import has_word, is_a_test_file, package_around
from .._source.scopes import DEFINITIONS, Function, Module, Scope, is_main_test, last_name, start
from .conditions import Conditions
from .doubts import Doubt, Lack, Question
from .reach import Reach
from .route import Passage, Route

# Limits on the search: the length of a chain of unguarded callers, the same for importers, and the number of references
# to one function or module. Code that exceeds a limit counts as reachable on every release.
_MAX_CALLERS = 8
_MAX_IMPORTERS = 3
_MAX_WAYS_IN = 100


class Verdict(NamedTuple):
    reached: int = 0
    """The bit set of torch versions that reach the use, with no guard to stop them."""
    unchecked: int = 0
    """The torch versions that reach the use unless a guard that could not be evaluated stops them."""
    reason: str = ""


Target = Scope | Variable | Path
"""Something that other code refers to: a function, a class, a variable that holds those, or a module's path."""


class Entrance(NamedTuple):
    """Code whose callers or importers may guard it, such as a private function."""

    target: Target
    exception: str
    """The exception that `target` raises if the use of torch fails.

    It is empty if there is none, as when `target` is a module that only defines the failing function.
    """


class WayIn(NamedTuple):
    route: Route
    can_guard: bool = True
    """False if the reference is in a test or script outside the package. Guards there do not protect the users."""
    failing: int = 0
    """The torch versions on which the import fails inside a ``try``, so that nothing in the module is ever called."""
    holder: Target | None = None
    """The subclass or variable that only stores the reference, if there is one. The search continues with its users."""
    is_kept: bool = False
    """True if the function is returned or stored, so that it runs after any ``try`` in the callers has ended."""


class Callers:
    def __init__(self, conditions: Conditions, reach: Reach, *, across_files: bool) -> None:
        """If `across_files` is false, only callers in the same file count, so the rest of the project is not read."""
        self._conditions, self._reach, self._resolver = conditions, reach, conditions.world.resolver
        self._project = self._resolver.project
        self._across_files = across_files

    def verdict(self, route: Route, wanted: int, question: Question) -> Verdict:
        """Return which of the `wanted` torch versions reach the end of `route`, given the guards of its callers too."""
        passage = self._passage(route, question)
        wanted &= passage.points & ~self._not_collected(route.scope.module.path)
        if not wanted:
            return Verdict()
        entrance = self._start_of(route, question.exception)
        cache, key = route.scope.module.cache, (self, entrance, wanted, question)
        if key not in cache:
            doubts: list[Doubt] = []
            certain = self._search(entrance, wanted, question, doubts)
            cache[key] = certain, self._search(entrance, wanted, question, None) if doubts else certain, doubts
        reached, possible, inherited = cache[key]
        if reached and self._across_files:
            inherited = [*inherited, refusal := self._reach.refusal_by_packages(route.scope.module.path)]
            reached &= ~refusal.points
        for doubt in passage.doubts:
            reached &= ~doubt.points
        unchecked = possible & ~reached
        reasons = (doubt.reason for doubt in (*reversed(passage.doubts), *inherited) if doubt.points & unchecked)
        return Verdict(reached, unchecked, next(reasons, ""))

    def _passage(self, route: Route, question: Question) -> Passage:
        return self._reach.passage(route, question)

    def _search(self, first: Entrance, wanted: int, question: Question, doubts: list[Doubt] | None) -> int:
        """Return the `wanted` torch versions that can reach `first` from code that a user can run.

        If `doubts` is a list, guards that could not be evaluated are assumed to stop a version, and are added to it.
        """
        reached = 0
        seen: dict[Entrance, int] = {}
        guarded: dict[Entrance, int] = {}
        edges: list[tuple[Entrance, Entrance]] = []

        def visit(entrance: Entrance, points: int, callers: int, modules: int) -> None:
            nonlocal reached
            if not (points := points & ~reached & ~seen.get(entrance, 0)):
                return
            seen[entrance] = seen.get(entrance, 0) | points
            if callers > _MAX_CALLERS or self._is_freely_imported(entrance.target, modules):
                reached |= points
                return
            is_module, has_way_in = isinstance(entrance.target, Path), False
            for count, way in enumerate(self._ways_in(entrance.target)):
                passing = points & self._passing(way, question._replace(exception=entrance.exception), doubts)
                if way.can_guard:
                    has_way_in, guarded[entrance] = True, guarded.get(entrance, 0) | points & ~passing
                raised = "" if way.is_kept else entrance.exception
                outer = Entrance(way.holder, "") if way.holder else self._start_of(way.route, raised)
                edges.append((outer, entrance))
                visit(outer, passing, callers + (not is_module), modules + is_module)
                reached |= points if count > _MAX_WAYS_IN else 0
                if not points & ~reached:
                    return
            if not has_way_in:
                edges.append((outer := self._around(entrance.target), entrance))
                visit(outer, points, callers, modules)

        visit(first, wanted, 0, 0)
        # Functions that only call each other never lead to code that a user runs. Unless a guard protects such a cycle,
        # assume that it is called in some way that the search cannot see.
        is_spreading = reached != wanted
        while is_spreading:
            is_spreading = False
            for outer, inner in edges:
                if more := guarded.get(outer, 0) & ~guarded.get(inner, 0):
                    guarded[inner], is_spreading = guarded.get(inner, 0) | more, True
        for entrance, points in seen.items():
            reached |= points & ~guarded.get(entrance, 0)
        return reached

    def _passing(self, way: WayIn, question: Question, doubts: list[Doubt] | None) -> int:
        route = way.route
        if singles_out(route.caught, question.exception):
            return 0
        passage = self._reach.passage(route, question._replace(exception=""))
        points, found = passage.points & ~way.failing, passage.doubts
        if question.exception and catches(route.caught, question.exception) and question.lack is Lack.TOO_OLD:
            reason = f"code in {route.scope.module.path.name} that leads here catches every exception"
            found = [*found, Doubt(points, Lack.TOO_OLD, reason)]
        if doubts is not None:
            doubts += found
            for doubt in found:
                points &= ~doubt.points
        return points

    def _start_of(self, route: Route, exception: str) -> Entrance:
        """Return the function, class or module whose callers or importers lead to `route`.

        Code under ``if __name__ == "__main__"`` counts as a script, because importing the module does not run it.
        """
        if any(holds and is_main_test(test) for test, holds, _ in route.branches):
            return Entrance(route.scope.module.path.with_name("__main__.py"), "")
        return self._entrance(route.scope, exception, route.scope)

    def _entrance(self, scope: Scope | None, exception: str, place: Scope) -> Entrance:
        """Return the innermost private function or class at or around `scope`, or else the module of `place`."""
        runs_at_import = not _in_function(place)
        while scope and (runs_at_import or not self._is_internal(scope)):
            scope = scope.parent
        if scope:
            return Entrance(scope, exception if scope is place else "")
        return Entrance(place.module.path, exception if runs_at_import else "")

    def _is_internal(self, scope: Scope) -> bool:
        """Return whether the function or class `scope` can be reached only through references in the project."""
        return scope.is_private and not self._is_called_by_torch(scope) and not self._may_be_registered(scope)

    def _may_be_registered(self, scope: Scope) -> bool:
        """Return whether a decorator of `scope` may register it to be called later.

        Decorators from torch and Python are assumed only to wrap a function, unless their name contains "register".
        """
        for decorator in getattr(scope.node, "decorator_list", ()):
            written = getattr(decorator, "func", decorator)
            meaning = self._resolver.expression(written, scope.parent or scope)
            package = meaning.name.partition(".")[0] if isinstance(meaning, Foreign) else ""
            only_wraps = isinstance(meaning, TorchName) or package in sys.stdlib_module_names | vars(builtins).keys()
            if not only_wraps or "register" in last_name(written):
                return True
        return False

    def _is_called_by_torch(self, scope: Scope) -> bool:
        """Return whether `scope` overrides a method of a torch class, such as ``_apply``, so that torch may call it."""
        if not (scope.parent and isinstance(scope.parent.node, ast.ClassDef)):
            return False
        bases = (each.name for each in self._resolver.ancestry(scope.parent) if isinstance(each, TorchName))
        api = self._conditions.world.api
        return any(api.lookup((*base, getattr(scope.node, "name", ""))).present for base in bases)

    def _around(self, target: Target) -> Entrance:
        """Return the definition or package that contains `target`.

        The search continues there if nothing in the project refers to `target` itself.
        """
        if isinstance(target, Variable):
            return self._entrance(target.scope, "", target.scope)
        if isinstance(target, Scope):
            return self._entrance(target.parent, "", target)._replace(exception="")
        return Entrance(package_around(target), "")

    def _is_freely_imported(self, target: Target, modules: int) -> bool:
        """Return whether a chain of unconditional imports leads to the module `target` from code that a user can run.

        That is true of most modules, and holds for every use of torch in them, so this test avoids most full searches.
        `modules` counts the imports followed so far.
        """
        known, passed = self._project.free_importers, set()
        while modules <= _MAX_IMPORTERS and not self._is_open(target):
            if not isinstance(target, Path):
                return False
            passed.add(target)
            if target not in known:
                known[target] = self._free_importer(target)
            importer, imports = known[target]
            if importer is None or importer in passed:
                return False
            target, modules = importer, modules + imports
        return True

    def _free_importer(self, path: Path) -> tuple[Path | None, int]:
        """Return the module that imports `path` unconditionally, or None, and the number of imports between the two.

        If no module imports `path`, the result is its package, with no import between them.
        """
        # Try only the nearest import. The full search also starts with that one, and often needs no other, so trying
        # more here would parse extra files.
        if (way := next(self._imports(path), None)) is None:
            return package_around(path), 0
        scope = way.route.scope
        is_plain = not scope.parent and way.route == Route(scope, self._conditions.timeline.everything)
        return scope.module.path if is_plain else None, 1

    def _is_open(self, target: Target) -> bool:
        """Return whether a user can run or import `target` directly, bypassing any guards on the project's imports."""
        if not isinstance(target, Path):
            return False
        is_run_by_name = target.stem == "__main__" or is_a_test_file(target)
        if not self._across_files or target.suffix != ".py" or is_run_by_name or not target.is_file():
            return True
        return target.stem == "__init__" and self._project.top_package(target.parent) == target.parent

    def _ways_in(self, target: Target) -> Iterator[WayIn]:
        assert not isinstance(target, Variable)
        return self._references(target) if isinstance(target, Scope) else self._imports(target)

    def _can_guard(self, user: Path, used: Path) -> bool:
        package = self._project.top_package(used.parent)
        return package is None or is_inside(user, package)

    def _references(self, scope: Scope) -> Iterator[WayIn]:
        node, home = scope.node, scope.module
        assert isinstance(node, DEFINITIONS)
        assert scope.parent is not None
        for module in self._modules_that_may_refer_to(scope):
            for reference in module.nodes_near(node.name):
                if module is home and node.lineno <= reference.lineno <= (node.end_lineno or 0):
                    continue
                is_named = refers_to(reference, node.name, exports=module.path.stem == "__init__")
                if is_named and not self._is_a_namesake(reference, module, scope.parent):
                    route = self._route_to_a_reference(reference, module)
                    if not route.only_for_typing:
                        can_guard = not self._is_dead_code(route) and self._can_guard(module.path, home.path)
                        yield WayIn(route, can_guard, is_kept=is_kept(reference, module))

    def _is_a_namesake(self, node: ast.stmt | ast.expr, module: Module, outer: Scope) -> bool:
        """Return whether `node` only shares its name with a definition in the scope `outer`, and means something else.

        Examples are a local variable of another function, a function that `module` imports from another file, and
        ``self.name`` where the definition is not a method.
        """
        if isinstance(node, ast.ImportFrom):
            source = self._resolver.module(module.path, node.module or "", node.level)
            names = (alias.name for alias in node.names if alias.name in outer.binders)
            origins = [self._resolver.origin(source, name) for name in names] if isinstance(source, OwnModule) else []
            return bool(origins) and all(self._is_elsewhere(each, outer) for each in origins)
        scope = module.scope_at(start(node))
        if isinstance(node, ast.Attribute):
            return not isinstance(outer.node, ast.ClassDef) and getattr(node.value, "id", "") == scope.receiver
        if not isinstance(node, ast.Name) or (holder := scope.holder(node.id)) in (None, outer):
            return False
        assert holder is not None
        if any(isinstance(each, ast.ImportFrom) for each in holder.definitions(node.id)):
            return not holder.parent and self._is_elsewhere(self._resolver.imported_definition(node, module), outer)
        return not any(isinstance(each, ast.Global) for each in holder.node.body)

    def _is_elsewhere(self, found: TorchName | Definition | None, outer: Scope) -> bool:
        """Return whether `found`, the result of following an import, is defined in another file than `outer`.

        That file must bind the name only once, since a later import there could replace the definition.
        """
        if not isinstance(found, Definition) or found.module.path == outer.module.path:
            return False
        module = self._project.load(found.module.path)
        return module is not None and len(module.scope.definitions(found.name)) == 1

    def _is_dead_code(self, route: Route) -> bool:
        """Return whether `route` leads to code that cannot run whatever torch's version is, as after a ``return``.

        A call in such code says nothing about the releases that its function is for. A call in a branch for releases
        that are older than the database does, although no known release reaches it either.
        """
        if route.points:
            return False
        conditions = self._conditions
        return not any(
            conditions.of(test, scope).given(holds).false
            and conditions.world.dependence.nearby(test, scope).depends_on_torch
            for test, holds, scope in route.tests()
        )

    def _route_to_a_reference(self, node: ast.stmt | ast.expr, module: Module) -> Route:
        """Return the route to `node`, which names a function.

        If `node` hands the function to other code instead of calling it, the function may run after a ``try`` around
        `node` has ended. Such a ``try`` is treated like ``except Exception``, which may be a guard but proves nothing.
        """
        route = self._reach.route(module, node)
        return route._replace(caught=CATCH_ALL) if route.caught and _is_handed_on(node, module) else route

    def _modules_that_may_refer_to(self, scope: Scope) -> Iterator[Module]:
        home, name = scope.module, getattr(scope.node, "name", "")
        yield home
        if not self._across_files or not scope.parent or isinstance(scope.parent.node, Function):
            return
        paths = [path for path in self._project.mentioning(name) if path != home.path]
        if paths and (len(paths) > 10 or not scope.parent.parent):
            # The name is either common or defined at module level. A file that refers to this definition is then
            # expected to mention its class or module too, so skip the other files.
            owner = getattr(
                scope.parent.node, "name", home.path.parent.name if home.path.stem == "__init__" else home.path.stem
            )
            paths = sorted(path for path in paths if has_word(self._project.content(path), owner.encode()))
        yield from filter(None, map(self._project.load, paths))

    def _imports(self, path: Path) -> Iterator[WayIn]:
        for module, node in importers(self._resolver, path.parent if path.stem == "__init__" else path):
            route = self._reach.route(module, node)
            if not route.only_for_typing:
                is_tried = catches(route.caught, "ModuleNotFoundError")
                failing = self._conditions.import_fails(node, module.scope, path) if is_tried else 0
                yield WayIn(route, self._can_guard(module.path, path), failing)
            # An import under `if TYPE_CHECKING` never runs, so it is ignored. In an __init__.py, however, it suggests
            # that the package exports the module lazily.
            elif module.path.stem == "__init__":
                yield WayIn(Route(module.scope, self._conditions.timeline.everything))

    def _not_collected(self, path: Path) -> int:
        """Return the torch versions on which a conftest.py lists the test file `path` in ``collect_ignore``."""
        points = 0
        for folder in path.parents if "test" in path.name else ():
            conftest = folder / "conftest.py"
            is_relevant = folder.is_relative_to(self._project.root) and b"collect_ignore" in self._project.content(
                conftest
            )
            module = self._project.load(conftest) if is_relevant else None
            for node in module.nodes_near(path.stem) if module else ():
                if module and isinstance(node, ast.Constant) and str(node.value).rpartition("/")[2] == path.name:
                    ignored = self._reach.route(module, node).points
                    # If the file seems ignored on every release, the reason is not torch's version, and the file still
                    # runs in some environments.
                    points |= ignored if self._conditions.timeline.recorded & ~ignored else 0
        return points


def _in_function(scope: Scope | None) -> bool:
    return scope is not None and (isinstance(scope.node, Function) or _in_function(scope.parent))


def refers_to(node: ast.AST, name: str, *, exports: bool) -> bool:
    """Return whether `node` refers to `name`. An import counts only if it has an ``as``, or if `exports` is true."""
    if isinstance(node, ast.ImportFrom):
        return any(alias.name == name and (exports or alias.asname) for alias in node.names)
    if isinstance(node, ast.Constant):
        return node.value == name
    return name == last_name(node) and isinstance(getattr(node, "ctx", None), ast.Load)


def _is_handed_on(node: ast.stmt | ast.expr, module: Module) -> bool:
    """Return whether the reference `node` is used as a value, instead of being called where it stands."""
    if not (isinstance(node, ast.expr) and (statement := module.statement_at(start(node)))):
        return False
    chain = [node, *parents_of(node, statement, module)]
    inner, outer = next(pair for pair in itertools.pairwise(chain) if not isinstance(pair[1], ast.Attribute))
    return inner is not getattr(outer, "func", None)


def is_kept(node: ast.stmt | ast.expr, module: Module) -> bool:
    """Return whether the reference `node` is returned or stored in an attribute or an item, even inside a wrapper."""
    match module.statement_at(start(node)):
        case ast.Return(value=value) | ast.Assign(targets=[ast.Attribute() | ast.Subscript()], value=value):
            return value is node or (isinstance(node, ast.Name) and _is_handed_on(node, module))
    return False
