"""Finds the torch names that the project tests for, replaces, or adds to torch itself.

``if not hasattr(nn, "Buffer"): nn.Buffer = our_own`` does both.
"""

import ast
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from .._data.api import INSTANCE, Name
from .._source.project import lines_with
from .._source.scopes import Module, last_name, start
from .meanings import Foreign, Meaning, TorchName
from .resolver import Import, Resolver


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
        """Return ``confirms(module, name)``, from a cache."""
        key = (confirms.__name__, name)
        if key not in module.cache:
            module.cache[key] = confirms(module, name)
        return bool(module.cache[key])

    def adds(self, name: Name, user: Module, *, anywhere: bool) -> bool:
        """Return whether the module `user` adds `name` to torch. With `anywhere`, every file of the project counts."""
        name = tuple(part for part in name if part != INSTANCE)
        may_assign = rb"\.%b\s*=(?!=)|setattr|\.modules|^\s*[\"']" % name[-1].encode()
        return self._holds(name, user, self._module_adds) or (
            anywhere and bool(self._files(name, may_assign, self._module_adds))
        )

    def replacement_takes(self, name: Name, argument: str | int, user: Module) -> bool:
        """Return whether the package of the module `user` replaces `name` with a function that may take `argument`.

        An example is ``torch.save = our_save``. `argument` is a keyword, or the index of a positional argument.
        """
        name, project = tuple(part for part in name if part != INSTANCE), self._resolver.project
        paths = self._files(name, rb"\.%b\s*=(?!=)|setattr" % name[-1].encode(), self._module_assigns)
        others = (project.load(path) for path in paths if path != user.path and project.may_affect(path, user.path))
        for module in (user, *filter(None, others)):
            key = ("replacement takes", name, argument)
            if key not in module.cache:
                values = self._assigned_values(module, name)
                module.cache[key] = any(self._may_take(value, module, argument) for value in values)
            if module.cache[key]:
                return True
        return False

    def _assigned_values(self, module: Module, name: Name) -> Iterator[ast.expr]:
        for node in module.nodes_near(name[-1]):
            match node:
                case ast.Assign() if any(self._means(target, module, TorchName(name)) for target in node.targets):
                    yield node.value
                case ast.Call(func=ast.Name(id="setattr"), args=[owner, ast.Constant(value=member), value]):
                    if member == name[-1] and self._means(owner, module, TorchName(name[:-1])):
                        yield value

    def _may_take(self, value: ast.expr, module: Module, argument: str | int) -> bool:
        """Return whether the function `value` names `argument` itself, or comes from another package.

        A wrapper that only has ``*args, **kwargs`` passes the argument on to torch, which still rejects it.
        """
        scope = module.scope_at(start(value))
        if isinstance(self._resolver.expression(value, scope), Foreign):
            return True
        names = (node for node in ast.walk(value) if isinstance(node, (ast.Name, ast.Attribute)))
        functions = (
            each.node for node in names for each in self._resolver.functions(self._resolver.expression(node, scope))
        )
        for node in (node for code in (value, *functions) for node in ast.walk(code)):
            match node:
                case ast.arguments() if isinstance(argument, int):
                    if argument < len(node.posonlyargs + node.args):
                        return True
                case ast.arg(arg=word) | ast.Constant(value=str(word)) if word == argument:
                    return True
        return False

    def tests_for(self, name: Name, module: Module) -> bool:
        """Return whether `module` tests for `name` with ``hasattr``, ``find_spec`` or an import in a ``try``."""
        return self._holds(name, module, self._module_tests)

    def package_tests_for(self, name: Name, user: Module) -> bool:
        """Like `tests_for`, but for all files in the package of the module `user`."""
        may_test = rb"""[."']%b["']|^\s+(from|import) +torch""" % name[-1].encode()
        paths = self._files(name, may_test, self._module_tests)
        return any(self._resolver.project.may_affect(path, user.path) for path in paths)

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

    def sets_names_with(self, prefix: str, user: Module) -> bool:
        """Return whether a file in the package of `user` calls ``setattr``, and builds names like ``prefix + name``."""
        project = self._resolver.project
        builds = re.compile(rb"""["']%b(["']\s*\+|\{|%%s)""" % prefix.encode())
        paths = (path for path in project.mentioning("setattr") if project.may_affect(path, user.path))
        return any(builds.search(project.content(path)) for path in paths)

    def defines_operator(self, operator: str) -> bool:
        """Return whether the project has a `torch.library` schema for `operator`, like ``"op(Tensor x) -> Tensor"``."""
        schema = re.compile(rb"""["']%b(\.\w+)?\(Tensor""" % operator.encode())
        return self._resolver.project.has_match(schema, operator)

    def _means(self, node: ast.expr, module: Module, wanted: Meaning) -> bool:
        return self._resolver.expression(node, module.scope_at(start(node))) == wanted

    def _module_adds(self, module: Module, name: Name) -> bool:
        # Code that saves the original, or replaces it as in `torch.f = logged(torch.f)`, does not add the name: it
        # needs torch to have the name already.
        saved = [node.value for node in module.nodes_near(name[-1]) if isinstance(node, ast.Assign)]
        calls = (value for value in self._assigned_values(module, name) if isinstance(value, ast.Call))
        wrapped = [argument for call in calls for argument in call.args]
        return self._module_assigns(module, name) and not any(
            isinstance(part, ast.Attribute) and self._means(part, module, TorchName(name)) for part in saved + wrapped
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
