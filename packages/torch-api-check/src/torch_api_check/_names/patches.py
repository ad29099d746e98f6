"""Finds the torch names that the project tests for, or adds to torch itself.

``if not hasattr(nn, "Buffer"): nn.Buffer = our_own`` does both.
"""

import ast
import re
from pathlib import Path

from .._data.api import INSTANCE, Name
from .._source.project import lines_with
from .._source.scopes import Module, last_name, start
from .meanings import Foreign, TorchName
from .resolver import Import, Resolver


class Patches:
    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver
        self._known: dict[Name, list[Path]] = {}

    def adds(self, name: Name, user: Module, *, anywhere: bool) -> bool:
        """Return whether the module `user` adds `name` to torch. With `anywhere`, every file of the project counts."""
        name = tuple(part for part in name if part != INSTANCE)
        if ("adds", name) not in user.cache:
            user.cache["adds", name] = self._module_adds(user, name)
        if anywhere and name not in self._known:
            project = self._resolver.project
            may_assign = re.compile(rb"\.%b\s*=(?!=)|setattr|\.modules|^\s*[\"']" % name[-1].encode())
            paths = project.mentioning(name[-1])
            likely = (
                path for path in paths if any(map(may_assign.search, lines_with(project.content(path), name[-1])))
            )
            modules = filter(None, map(project.load, likely))
            self._known[name] = [module.path for module in modules if self._module_adds(module, name)]
        return bool(user.cache["adds", name] or (anywhere and self._known[name]))

    def tests_for(self, name: Name, module: Module) -> bool:
        """Return whether `module` tests for `name` with ``hasattr``, ``find_spec`` or an import in a ``try``."""
        if ("tests", name) not in module.cache:
            module.cache["tests", name] = self._module_tests(module, name)
        return bool(module.cache["tests", name])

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

    def defines_operator(self, operator: str) -> bool:
        """Return whether the project has a `torch.library` schema for `operator`, like ``"op(Tensor x) -> Tensor"``."""
        schema = re.compile(rb"""["']%b(\.\w+)?\(Tensor""" % operator.encode())
        return self._resolver.project.has_match(schema, operator)

    def _module_adds(self, module: Module, name: Name) -> bool:
        def means(node: ast.expr, wanted: object) -> bool:
            return self._resolver.expression(node, module.scope_at(start(node))) == wanted

        assigns = False
        for node in module.nodes_near(name[-1]):
            match node:
                # Code that first saves the original, to wrap or restore it, does not add the name: it needs torch to
                # have the name already.
                case ast.Assign(value=ast.Attribute() as value) if means(value, TorchName(name)):
                    return False
                case ast.Attribute(ctx=ast.Store()) if node.attr == name[-1]:
                    assigns |= means(node, TorchName(name))
                case (
                    ast.Subscript(value=table, slice=ast.Constant(value=key), ctx=ast.Store())
                    | ast.Call(func=ast.Attribute(value=table, attr="setdefault"), args=[ast.Constant(value=key), _])
                ):
                    assigns |= key == ".".join(name) and means(table, Foreign("sys.modules"))
                case ast.Call(args=[owner, ast.Constant(value=member), _]) if member == name[-1]:
                    assigns |= means(node.func, Foreign("setattr")) and means(owner, TorchName(name[:-1]))
        return assigns


def _imports(node: ast.stmt, name: Name) -> bool:
    """Return whether the statement `node` imports `name`, or something inside `name`."""
    if not isinstance(node, Import):
        return False
    module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
    return any(tuple(f"{module}{alias.name}".split("."))[: len(name)] == name for alias in node.names)
