"""The guards that a place inherits: from the callers of a private function, and from the importers of a module."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from .._source.imports import importers
from .._source.project import Project, top_package
from .._source.scopes import DEFINITIONS, Function, Module, Scope, last_name
from .conditions import Conditions
from .reach import Reach, Route

# Past this many files that may refer to something, it is taken to be in general use.
_MAX_FILES = 100
_MAX_DEPTH = 30


def _is_private(scope: Scope) -> bool:
    """Whether only the project's own code can call a function or use a class."""
    name = getattr(scope.node, "name", "")
    if scope.parent is None or (name.startswith("__") and name.endswith("__")):
        return False
    in_private_module = scope.parent.parent is None and bool(re.match("_[^_]", scope.module.path.name))
    return name.startswith("_") or in_private_module or isinstance(scope.parent.node, Function)


def _in_function(scope: Scope | None) -> bool:
    return scope is not None and (isinstance(scope.node, Function) or _in_function(scope.parent))


class Callers:
    def __init__(self, project: Project, conditions: Conditions, reach: Reach, *, across_files: bool) -> None:
        """Without `across_files`, only callers in the same file count, which spares reading the project."""
        self._project, self._conditions, self._reach = project, conditions, reach
        self._across_files = across_files
        self._known: dict[object, int] = {}
        self._open: set[object] = set()

    def reaching(self, route: Route, wanted: int, exception: str) -> int:
        """Of the `wanted` points, those that get to the end of `route` and do not have `exception` caught there."""
        wanted &= 0 if route.catches(exception) else route.points
        scope: Scope | None = route.scope
        while wanted and scope is not None:
            # Outside a function, a private class's body runs when it is defined, whoever uses it.
            if _is_private(scope) and _in_function(route.scope):
                wanted = self._through_references(scope, wanted, exception if scope is route.scope else "")
            scope = scope.parent
        if not self._across_files:
            return wanted
        at_import = "" if _in_function(route.scope) else exception
        path = route.scope.module.path
        return wanted and self._through_imports(path, wanted & ~self._not_collected(path), at_import)

    def _not_collected(self, path: Path) -> int:
        """The points at which a conftest.py may put a test file on its ``collect_ignore``."""
        points = 0
        for folder in path.parents if "test" in path.name else ():
            conftest = folder / "conftest.py"
            module = self._project.load(conftest) if folder.is_relative_to(self._project.root) else None
            for node in module.nodes_near(path.stem) if module and "collect_ignore" in module.text.source else ():
                if module and isinstance(node, ast.Constant) and str(node.value).rpartition("/")[2] == path.name:
                    points |= self._reach.route(module, node).points
        return points

    def _union(self, key: object, entries: Iterator[tuple[Route, int]], wanted: int, exception: str) -> int:
        """The points that get in by any of the entries. If there is none, a user is the caller, and all get in."""
        key = (key, wanted, exception)
        if key in self._open or len(self._open) > _MAX_DEPTH:
            return 0 if key in self._open else wanted
        if key not in self._known:
            self._open.add(key)
            try:
                reached, any_entry = 0, False
                for route, allowed in entries:
                    any_entry = True
                    reached |= self.reaching(route, wanted & allowed, exception)
                    if reached == wanted:
                        break
            finally:
                self._open.remove(key)
            self._known[key] = reached if any_entry else wanted
        return self._known[key]

    def _through_references(self, scope: Scope, wanted: int, exception: str) -> int:
        node, home = scope.node, scope.module
        assert isinstance(node, DEFINITIONS)
        assert scope.parent is not None
        is_method = isinstance(scope.parent.node, ast.ClassDef)

        def modules() -> Iterator[Module]:
            yield home
            if self._across_files and scope.parent and not isinstance(scope.parent.node, Function):
                owner = getattr(
                    scope.parent.node, "name", home.path.parent.name if home.path.stem == "__init__" else home.path.stem
                )
                paths = [path for path in self._project.mentioning(node.name) if path != home.path]
                if len(paths) > 10 or not is_method:
                    paths = sorted(set(paths) & set(self._project.mentioning(owner)))
                yield from filter(None, map(self._project.load, paths[:_MAX_FILES]))

        def entries() -> Iterator[tuple[Route, int]]:
            for module in modules():
                for reference in module.nodes_near(node.name):
                    if module is home and node.lineno <= reference.lineno <= (node.end_lineno or 0):
                        continue
                    if _refers_to(reference, node.name, exports=module.path.stem == "__init__"):
                        yield self._reach.route(module, reference), -1

        return self._union((home.path, node.lineno), entries(), wanted, exception)

    def _through_imports(self, path: Path, wanted: int, exception: str) -> int:
        target = path.parent if path.stem == "__init__" else path
        is_entry = target == top_package(path) and target != path
        if is_entry or path.suffix != ".py" or path.stem == "__main__":
            return wanted

        def entries() -> Iterator[tuple[Route, int]]:
            for module, node in importers(self._project, target):
                route, allowed = self._reach.route(module, node), -1
                if route.catches("ModuleNotFoundError") or route.catches("ImportError"):
                    allowed = ~self._conditions.import_fails(path, module.scope).true
                if not route.only_for_typing:
                    yield route, allowed
                # An import for type checkers says nothing about who uses the module, unless it shows a lazy export.
                elif module.path.stem == "__init__" and node.names[0].name == "*":
                    yield Route(wanted, module.scope), allowed

        wanted = self._union(path, entries(), wanted, exception)
        package = target.parent / "__init__.py"
        return wanted and self._through_imports(package, wanted, "") if package.is_file() else wanted


def _refers_to(node: ast.AST, name: str, *, exports: bool) -> bool:
    """Whether a node uses the name. An import counts if it renames it, or `exports` it from a package."""
    if isinstance(node, ast.ImportFrom):
        return any(alias.name == name and (exports or alias.asname) for alias in node.names)
    if isinstance(node, ast.Constant):
        return node.value == name
    return name == last_name(node) and isinstance(getattr(node, "ctx", None), ast.Load)
