"""The top layer of the interpreter: the project's own modules, classes and functions."""

import ast
import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._source.scopes import (
    Scope,
    decorator_names,
    own_bindings,
    start,
)
from .library import NOT_KNOWN
from .machine import AS_TEXT, MAY_RAISE, READ_VERSION
from .statements import Statements
from .values import (
    UNKNOWN,
    UNSURE,
    Foreign,
    Frame,
    OwnClass,
    OwnFunction,
    OwnModule,
    Raised,
    TorchName,
    Unknown,
    is_plain,
    join_all,
    tells_of_torch,
)

_MAX_CALL_DEPTH = 12
_MAX_FUNCTION_LINES = 150
_ALWAYS_IMPORTABLE = re.compile(r"(importlib|packaging|operator|functools|re|sys|os|typing|inspect|warnings)\b")


class Interpreter(Statements):
    _call_depth = 0

    def _import(self, node: ast.Import | ast.ImportFrom, frame: Frame) -> None:
        importer = frame.scope.module.path
        for alias, bound in zip(node.names, own_bindings(node), strict=True):
            if frame.only not in (None, bound) and not frame.depth_of_try:
                continue
            if isinstance(node, ast.Import):
                value = self._module(importer, alias.name, 0, frame)
                if not alias.asname and "." in alias.name:
                    value = self._module(importer, bound, 0, frame)
            else:
                value = self._module(importer, node.module or "", node.level, frame)
                if isinstance(value, TorchName) and alias.name != "*":
                    value = self.torch_name((*value.name, alias.name), "ImportError")
                elif alias.name != "*":
                    value = self.attribute(value, alias.name)
                    if isinstance(value, OwnModule) and frame.depth_of_try:
                        self.import_torch_for(value.path)
            self._store(bound, value, frame)

    def _module(self, importer: Path, name: str, level: int, frame: Frame) -> Any:
        if not level and name.partition(".")[0] == "torch":
            return self.torch_name(tuple(name.split(".")), "ModuleNotFoundError")
        if not level and _ALWAYS_IMPORTABLE.match(name):
            return Foreign(name)
        path = self.project.find(importer, name, level)
        if path is None:
            self.traits |= MAY_RAISE
            return Foreign(name)
        if frame.depth_of_try:
            self.import_torch_for(path)
        return OwnModule(path)

    def import_torch_for(self, path: Path) -> None:
        """Run the top-level imports of a module of the project. Raises if this point lacks a torch name in them."""

        def run() -> None:
            assert module is not None
            for node in module.scope.node.body:
                if isinstance(node, (ast.Import, ast.ImportFrom)):
                    self._import(node, Frame(module.scope, start(node), depth_of_try=int(self._call_depth < 3)))

        if path.suffix == ".py" and (module := self.project.load(path)):
            self._call_depth += 1
            try:
                self.remembered(module, "imports", run)
            finally:
                self._call_depth -= 1

    def own_attribute(self, owner: OwnModule | OwnClass, name: str) -> Any:
        if isinstance(owner, OwnClass):
            return self.remembered(owner.scope.module, (owner, name), lambda: self._member(owner, name))
        value = self.module_variable(owner.path, name)
        if value is NOT_KNOWN or value == UNKNOWN:
            folder = owner.path.parent if owner.path.name == "__init__.py" else owner.path
            if path := self.project.submodule(folder, name):
                return OwnModule(path)
        return Foreign(name) if value is NOT_KNOWN else value

    def ancestry(self, scope: Scope, depth: int = 0) -> Iterator[Any]:
        """A class's scope, then its ancestors depth first: a scope for the project's own, otherwise the value."""
        yield scope
        assert scope.parent is not None
        for base in getattr(scope.node, "bases", ()) if depth < _MAX_CALL_DEPTH else ():
            try:
                value = self.evaluate(
                    base.value if isinstance(base, ast.Subscript) else base, Frame(scope.parent, start(base))
                )
            except Raised:
                value = UNKNOWN
            yield from self.ancestry(value.scope, depth + 1) if isinstance(value, OwnClass) else [value]

    def _member(self, owner: OwnClass, name: str) -> Any:
        for scope in self.ancestry(owner.scope):
            if not isinstance(scope, Scope):
                continue
            setters = scope.setters.get(f"self.{name}", [])
            values = [self._bound(method, f"self.{name}", None) for method in setters] + [
                self._bound(scope, name, None)
            ]
            if not (values := [value for value in values if value is not NOT_KNOWN]):
                continue
            value, from_version = join_all(values), bool(self.traits & READ_VERSION)
            if not isinstance(value, OwnFunction) or setters:
                if len(values) > 1 and from_version and isinstance(value, Unknown) and all(map(is_plain, values)):
                    return UNSURE
                # Any code may assign to an attribute, so a constant that owes nothing to the version tells nothing.
                return UNKNOWN if isinstance(value, (bool, type(None))) and not from_version else value
            decorators = decorator_names(value.scope.node)
            if decorators & {"property", "cached_property"}:
                return self.call(value, [owner], {})
            takes_owner = "classmethod" in decorators or (owner.is_instance and "staticmethod" not in decorators)
            return dataclasses.replace(value, arguments=(owner,)) if takes_owner else value
        return Unknown(tells_of_torch(name))

    def call_own(self, function: OwnFunction, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        scope, arguments = function.scope, [*function.arguments, *arguments]
        node = function.lambda_ or scope.node
        assert isinstance(node, (ast.Lambda, ast.FunctionDef, ast.AsyncFunctionDef))
        if self._call_depth >= _MAX_CALL_DEPTH or (node.end_lineno or 0) - node.lineno > _MAX_FUNCTION_LINES:
            self.traits |= MAY_RAISE
            return Unknown(tells_of_torch(getattr(node, "name", "")))
        inherited = (
            self.traits & (READ_VERSION | AS_TEXT) if any(map(is_plain, [*arguments, *keywords.values()])) else 0
        )

        def run() -> Any:
            frame = Frame(scope, outer=function.outer, is_call=not function.lambda_)
            self.traits |= inherited
            self._bind_arguments(node.args, arguments, keywords, frame)
            if isinstance(node, ast.Lambda):
                return self.evaluate(node.body, frame)
            if self.run(node.body, frame):
                frame.returned.append(None)
            return join_all(frame.returned, frame.returns_unsure) if frame.returned else UNKNOWN

        key = (scope, repr(arguments), repr(keywords), inherited)
        self._call_depth += 1
        try:
            return run() if function.outer else self.remembered(scope.module, key, run)
        finally:
            self._call_depth -= 1

    def _bind_arguments(
        self, declared: ast.arguments, arguments: list[Any], keywords: dict[str, Any], frame: Frame
    ) -> None:
        positional = [argument.arg for argument in declared.posonlyargs + declared.args]
        defaults = dict(zip(reversed(positional), reversed(declared.defaults), strict=False))
        defaults |= {
            a.arg: default for a, default in zip(declared.kwonlyargs, declared.kw_defaults, strict=True) if default
        }
        given = dict(zip(positional, arguments, strict=False)) | keywords
        for name in positional + [argument.arg for argument in declared.kwonlyargs]:
            if name not in given and name in defaults:
                given[name] = self.evaluate(defaults[name], Frame(frame.scope.parent or frame.scope))
            self._store(name, given.get(name, UNKNOWN), frame)
        if declared.vararg:
            self._store(declared.vararg.arg, tuple(arguments[len(positional) :]), frame)
        if declared.kwarg:
            self._store(declared.kwarg.arg, UNKNOWN, frame)
