"""Names that the project tests torch for or adds to it, as in ``if not hasattr(nn, "Buffer"): nn.Buffer = our_own``."""

import ast
import re
from pathlib import Path

from .._data.api import INSTANCE, Name
from .._source.project import lines_with
from .._source.scopes import Module, start
from .meanings import Foreign, TorchName
from .resolver import Resolver


class Patches:
    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver
        self._tested: dict[Name, bool] = {}
        self._known: dict[Name, list[Path]] = {}

    def adds(self, name: Name, user: Module, *, anywhere: bool) -> bool:
        """Whether the module `user` adds this name to torch. With `anywhere`, whether any file of the project does."""
        name = tuple(part for part in name if part != INSTANCE)
        if ("adds", name) not in user.cache:
            user.cache["adds", name] = self._module_adds(user, name)
        if anywhere and name not in self._known:
            project = self._resolver.project
            may_assign = re.compile(rb"\.%b\s*=(?!=)|setattr|^\s*[\"']" % name[-1].encode())
            paths = project.mentioning(name[-1])
            likely = (
                path for path in paths if any(map(may_assign.search, lines_with(project.content(path), name[-1])))
            )
            modules = filter(None, map(project.load, likely))
            self._known[name] = [module.path for module in modules if self._module_adds(module, name)]
        return bool(user.cache["adds", name] or (anywhere and self._known[name]))

    def tests_for(self, name: Name) -> bool:
        """Whether any file of the project asks if torch has this very name."""
        if name not in self._tested:
            project, member = self._resolver.project, name[-1]
            likely = (
                p
                for p in project.mentioning(member)
                if any(b"attr(" in x for x in lines_with(project.content(p), member))
            )
            self._tested[name] = any(self._module_tests(module, name) for module in map(project.load, likely) if module)
        return self._tested[name]

    def _module_tests(self, module: Module, name: Name) -> bool:
        for node in module.nodes_near(name[-1]):
            match node:
                case ast.Call(func=ast.Name(id="hasattr" | "getattr"), args=[owner, ast.Constant(value=member), *_]):
                    meaning = self._resolver.expression(owner, module.scope_at(start(node)))
                    if member == name[-1] and meaning == TorchName(name[:-1]):
                        return True
        return False

    def _module_adds(self, module: Module, name: Name) -> bool:
        def means(node: ast.expr, wanted: object) -> bool:
            return self._resolver.expression(node, module.scope_at(start(node))) == wanted

        assigns = False
        for node in module.nodes_near(name[-1]):
            match node:
                # Code that saves the original, to wrap it or to put it back, needs torch to have it.
                case ast.Assign(value=ast.Attribute() as value) if means(value, TorchName(name)):
                    return False
                case ast.Attribute(ctx=ast.Store()) if node.attr == name[-1]:
                    assigns |= means(node, TorchName(name))
                case ast.Call(args=[owner, ast.Constant(value=member), _]) if member == name[-1]:
                    assigns |= means(node.func, Foreign("setattr")) and means(owner, TorchName(name[:-1]))
        return assigns
