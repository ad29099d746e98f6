"""Finds the torch names that the project tests for, replaces, or adds to torch itself.

``if not hasattr(nn, "Buffer"): nn.Buffer = our_own`` does both.
"""

import ast
import re
from collections.abc import Callable
from pathlib import Path

from .._data.api import INSTANCE, Name
from .._source.project import has_word, lines_with
from .._source.scopes import Module, Scope, last_name, start
from .importers import is_inside
from .meanings import Foreign, Meaning, TorchName
from .resolver import Import, Resolver

_COMPUTED_SETATTR = re.compile(rb"""\bsetattr\(\s*(?!self\b|cls\b)[\w.]+,\s*(?!["']\w+["']\s*,)""")


class Patches:
    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver
        self._found: dict[tuple[str, Name], list[Path]] = {}

    def _files(self, name: Name, on_a_line: bytes, confirms: Callable[[Module, Name], bool]) -> list[Path]:
        """Return the project's files for which `confirms` is true.

        Only a file with a line that has both the last part of `name` and a match of `on_a_line` is parsed.
        """
        key = (confirms.__name__, name)
        if key not in self._found:
            project, search = self._resolver.project, re.compile(on_a_line).search
            paths = project.mentioning(name[-1])
            likely = (path for path in paths if any(map(search, lines_with(project.content(path), name[-1]))))
            self._found[key] = [each.path for each in map(project.load, likely) if each and confirms(each, name)]
        return self._found[key]

    def _holds(self, name: Name, module: Module, confirms: Callable[[Module, Name], bool]) -> bool:
        key = (confirms.__name__, name)
        if key not in module.cache:
            module.cache[key] = confirms(module, name)
        return bool(module.cache[key])

    def _shares_a_package(self, user: Module, paths: list[Path]) -> bool:
        """Return whether any of `paths` is in the package of `user`. Any file counts if `user` is in no package."""
        package = self._resolver.project.top_package(user.path.parent)
        return any(package is None or is_inside(path, package) for path in paths)

    def adds(self, name: Name, user: Module, *, anywhere: bool) -> bool:
        """Return whether the module `user` adds `name` to torch. With `anywhere`, every file of the project counts."""
        name = tuple(part for part in name if part != INSTANCE)
        may_assign = rb"\.%b\s*=(?!=)|setattr|\.modules|^\s*[\"']" % name[-1].encode()
        return self._holds(name, user, self._module_adds) or (
            anywhere and bool(self._files(name, may_assign, self._module_adds))
        )

    def replaces(self, name: Name, user: Module) -> bool:
        """Return whether the package of the module `user` assigns to `name`, as in ``torch.save = our_save``."""
        name = tuple(part for part in name if part != INSTANCE)
        may_assign = rb"\.%b\s*=(?!=)|setattr" % name[-1].encode()
        return self._holds(name, user, self._module_assigns) or self._shares_a_package(
            user, self._files(name, may_assign, self._module_assigns)
        )

    def tests_for(self, name: Name, place: Scope) -> bool:
        """Return whether code related to `place` tests for `name`, with ``hasattr``, ``find_spec`` or a ``try``.

        That is the file of `place`, a module that this file names, or a file that names the function or class.
        """
        user, project = place.module, self._resolver.project
        if self._holds(name, user, self._module_tests):
            return True
        while place.parent and place.parent.parent:
            place = place.parent
        may_test = rb"""[."']%b["']|^\s+(from|import) +torch""" % name[-1].encode()
        definition, source = getattr(place.node, "name", user.path.stem).encode(), project.content(user.path)
        related = [
            path
            for path in self._files(name, may_test, self._module_tests)
            if has_word(project.content(path), definition) or has_word(source, path.stem.encode())
        ]
        return self._shares_a_package(user, related)

    def _module_tests(self, module: Module, name: Name) -> bool:
        for node in module.nodes_near(name[-1]):
            match node:
                case (
                    ast.Call(func=ast.Name(id="hasattr"), args=[owner, ast.Constant(value=member)])
                    | ast.Call(func=ast.Name(id="getattr"), args=[owner, ast.Constant(value=member), _])
                ):
                    meaning = self._resolver.expression(owner, module.scope_at(start(node)))
                    if member == name[-1] and meaning == TorchName(name[:-1]):
                        return True
                case ast.Call(args=[ast.Constant(value=text)]) if last_name(node.func) == "find_spec":
                    if text == ".".join(name):
                        return True
                case ast.Try(body=body, handlers=[_, *_]) if any(_imports(each, name) for each in body):
                    return True
        return False

    def sets_computed_names(self) -> bool:
        """Return whether the project calls ``setattr`` with a name that it computes, such as ``"_" + name``."""
        project = self._resolver.project
        return any(_COMPUTED_SETATTR.search(project.content(path)) for path in project.mentioning("setattr"))

    def defines_operator(self, operator: str) -> bool:
        """Return whether the project has a `torch.library` schema for `operator`, like ``"op(Tensor x) -> Tensor"``."""
        schema = re.compile(rb"""["']%b(\.\w+)?\(Tensor""" % operator.encode())
        return self._resolver.project.has_match(schema, operator)

    def _means(self, node: ast.expr, module: Module, wanted: Meaning) -> bool:
        return self._resolver.expression(node, module.scope_at(start(node))) == wanted

    def _module_adds(self, module: Module, name: Name) -> bool:
        # Code that first saves the original, to wrap or restore it, does not add the name: it needs torch to have the
        # name already.
        saved = (node.value for node in module.nodes_near(name[-1]) if isinstance(node, ast.Assign))
        return self._module_assigns(module, name) and not any(
            isinstance(value, ast.Attribute) and self._means(value, module, TorchName(name)) for value in saved
        )

    def _module_assigns(self, module: Module, name: Name) -> bool:
        assigns = False
        for node in module.nodes_near(name[-1]):
            match node:
                case ast.Attribute(ctx=ast.Store()) if node.attr == name[-1]:
                    assigns |= self._means(node, module, TorchName(name))
                case (
                    ast.Subscript(value=table, slice=ast.Constant(value=key), ctx=ast.Store())
                    | ast.Call(func=ast.Attribute(value=table, attr="setdefault"), args=[ast.Constant(value=key), _])
                ):
                    assigns |= key == ".".join(name) and self._means(table, module, Foreign("sys.modules"))
                case ast.Call(func=ast.Name(id="setattr"), args=[owner, ast.Constant(value=member), _]):
                    assigns |= member == name[-1] and self._means(owner, module, TorchName(name[:-1]))
        return assigns


def _imports(node: ast.stmt, name: Name) -> bool:
    """Return whether the statement `node` imports `name`, or something inside `name`."""
    if not isinstance(node, Import):
        return False
    module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
    return any(tuple(f"{module}{alias.name}".split("."))[: len(name)] == name for alias in node.names)
