"""Names that the project adds to torch, as in ``if not hasattr(nn, "Buffer"): nn.Buffer = our_own``."""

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
        self._known: dict[Name, list[Path]] = {}

    def adds(self, name: Name, user: Module, *, anywhere: bool) -> bool:
        """Whether the module `user` adds this name to torch. With `anywhere`, whether any file of the project does."""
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

    def defines_operator(self, operator: str) -> bool:
        """Whether the project has a schema such as ``"operator.out(Tensor x) -> Tensor"``, for `torch.library`."""
        schema = re.compile(rb"""["']%b(\.\w+)?\(Tensor""" % operator.encode())
        return self._resolver.project.has_match(schema, operator)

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
                case (
                    ast.Subscript(value=table, slice=ast.Constant(value=key), ctx=ast.Store())
                    | ast.Call(func=ast.Attribute(value=table, attr="setdefault"), args=[ast.Constant(value=key), _])
                ):
                    assigns |= key == ".".join(name) and means(table, Foreign("sys.modules"))
                case ast.Call(args=[owner, ast.Constant(value=member), _]) if member == name[-1]:
                    assigns |= means(node.func, Foreign("setattr")) and means(owner, TorchName(name[:-1]))
        return assigns
