"""The layer of the interpreter that finds the value of a variable.

Nothing runs from top to bottom. To find the value of a variable, the interpreter runs only the statements that bind it,
and finds each variable that those read in the same way.
"""

import ast
import re
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._source.scopes import (
    DEFINITIONS,
    Function,
    Scope,
    blocks,
    decorator_names,
    index_of,
    last_name,
    own_bindings,
    start,
    target_names,
    variable_name,
)
from . import operations
from .expressions import Expressions
from .library import NOT_KNOWN
from .machine import RAISING, READ_VERSION
from .values import (
    UNKNOWN,
    UNSURE,
    Foreign,
    Frame,
    OwnClass,
    Raised,
    Unknown,
    is_unsure,
    tells_of_torch,
)

_MAX_BINDERS = 50


class Variables(Expressions):
    @abstractmethod
    def run(self, body: Sequence[ast.stmt], frame: Frame) -> bool: ...

    def variable(self, name: str, frame: Frame) -> Any:
        """The value of a name. For ``self.x``, `NOT_KNOWN` if the function at hand has not set it."""
        holder: Frame | None = frame
        while holder:
            if name in holder.variables:
                value, traits = holder.variables[name]
                self.traits |= traits & ~RAISING
                return value
            frame, holder = holder, holder.outer
        scope: Scope | None = frame.scope
        if frame.is_call or frame.only == name:
            scope = frame.scope.enclosing
        if name.startswith("self."):
            return self._bound(frame.scope, name, frame.position) if scope is frame.scope else NOT_KNOWN
        while scope:
            value = self._bound(scope, name, frame.position if scope is frame.scope else None)
            if value is not NOT_KNOWN:
                return value if scope.parent else self._global(scope, name, value, frame.scope)
            if not scope.parent and (value := self._star_imported(scope, name)) is not NOT_KNOWN:
                return value
            scope = scope.enclosing
        return Foreign(name)

    def module_variable(self, path: Path, name: str) -> Any:
        module = self.project.load(path) if path.suffix == ".py" else None
        if module is None:
            return NOT_KNOWN
        value = self._bound(module.scope, name, None)
        return (
            self._star_imported(module.scope, name)
            if value is NOT_KNOWN
            else self._global(module.scope, name, value, None)
        )

    def _global(self, scope: Scope, name: str, value: Any, reader: Scope | None) -> Any:
        """A module's variable is not known if a function may have assigned to it."""
        writers = [function for function in scope.module.reassigned_globals.get(name, ()) if function is not reader]
        if not writers:
            return value
        written, traits = self.traced(lambda: [self._bound(function, name, None) for function in writers])
        return Unknown(bool(traits & READ_VERSION) or is_unsure([value, written]))

    def _star_imported(self, scope: Scope, name: str) -> Any:
        def search() -> Any:
            for node in reversed(scope.names_bound_in):
                if not (isinstance(node, ast.ImportFrom) and node.names[0].name == "*"):
                    continue
                path = self.project.imported_from(scope.module.path, node)
                if not path or not self.project.may_bind(path, name):
                    continue
                if (value := self.module_variable(path, name)) not in (NOT_KNOWN, UNKNOWN):
                    return value
            return NOT_KNOWN

        return self.remembered(scope.module, ("*", name), search) if "*" in scope.binders else NOT_KNOWN

    def _bound(self, scope: Scope, name: str, position: tuple[int, int] | None) -> Any:
        """The value that a scope gives a name by the time that it gets to `position`, or `NOT_KNOWN`."""
        binders = scope.binders.get(name, [])
        if not binders and name not in scope.parameters:
            return NOT_KNOWN
        if len(binders) > _MAX_BINDERS:
            return UNKNOWN
        if not binders or (position and position[0] > (binders[-1].end_lineno or 0)):
            position = None

        def run() -> Any:
            frame = Frame(scope, only=name)
            if name in scope.parameters:
                self._store(name, self._parameter(scope, name), frame)
            try:
                self._run_until(binders, position, frame)
            except Raised:
                return UNKNOWN
            finally:
                self.traits &= ~RAISING
            return frame.variables.get(name, (NOT_KNOWN,))[0]

        return self.remembered(scope.module, (scope, name, position), run)

    def _run_until(self, body: Sequence[ast.stmt], position: tuple[int, int] | None, frame: Frame) -> None:
        for statement in body:
            if position and start(statement) >= position:
                return
            if position and index_of([statement], position) is not None:
                for block in blocks(statement) if not isinstance(statement, DEFINITIONS) else ():
                    if start(block[0]) <= position and position[0] <= (block[-1].end_lineno or 0):
                        self._bind_heading(statement, frame)
                        self._run_until(block, position, frame)
                return
            self.run([statement], frame)

    def _parameter(self, scope: Scope, name: str) -> Any:
        """What a function may get as an argument. It matters only if the default or a caller brings in the version."""
        assert scope.parent is not None
        assert isinstance(scope.node, Function)
        names = list(scope.parameters)
        takes_owner = isinstance(scope.parent.node, ast.ClassDef) and "staticmethod" not in decorator_names(scope.node)
        if takes_owner and name == names.pop(0):
            return OwnClass(scope.parent, is_instance="classmethod" not in decorator_names(scope.node))
        declared = next(a.annotation for a in ast.walk(scope.node.args) if isinstance(a, ast.arg) and a.arg == name)
        for node in scope.module.scope.binders.get(last_name(declared), ()):
            if isinstance(node, ast.ClassDef):
                return OwnClass(scope.module.scope.child(node), is_instance=True)
        sources = [(default, Frame(scope.parent, start(scope.node))) for default in [scope.parameters[name]] if default]
        for call, caller in scope.module.calls_of(scope.node.name) if re.match("_[^_]", scope.node.name) else ():
            given = dict(zip(names, call.args, strict=False)) | {
                keyword.arg: keyword.value for keyword in call.keywords
            }
            if name in given and isinstance(given[name], (ast.Name, ast.Attribute, ast.Compare, ast.Call, ast.BoolOp)):
                sources.append((given[name], Frame(caller, start(call))))
        for source, frame in sources[:10]:
            try:
                (value,), from_version = self.operands([source], frame)
            except Raised:
                continue
            if from_version and (is_unsure(value) or isinstance(value, bool)):
                return UNSURE
        return Unknown(tells_of_torch(name))

    def _store(self, name: str, value: Any, frame: Frame) -> None:
        if frame.only in (None, name) or frame.depth_of_try:
            frame.variables[name] = (value, self.traits)

    def assign(self, target: ast.expr, value: Any, frame: Frame) -> None:
        if isinstance(target, (ast.Tuple, ast.List)) and (items := operations.items(value)) is not None:
            stars = [index for index, element in enumerate(target.elts) if isinstance(element, ast.Starred)]
            if stars and len(items) >= len(target.elts) - 1:
                end = len(items) - (len(target.elts) - 1 - stars[0])
                items[stars[0] : end] = [items[stars[0] : end]]
            if len(items) != len(target.elts):
                raise Raised("ValueError")
            for element, item in zip(target.elts, items, strict=True):
                self.assign(element.value if isinstance(element, ast.Starred) else element, item, frame)
        elif isinstance(target, ast.Subscript) and isinstance(target.value, ast.Name):
            self._change(target.value, "__setitem__", [self.evaluate(target.slice, frame), value], frame)
        else:
            if isinstance(target, ast.Attribute) and frame.depth_of_try:
                self.evaluate(target.value, frame)  # It may raise, as in `torch._dynamo.config.x = 1`.
            for name in target_names(target):
                self._store(name, value if name == variable_name(target) else Unknown(is_unsure(value)), frame)

    def _bind_heading(self, node: ast.stmt, frame: Frame) -> None:
        """Bind the names in the first line of a compound statement."""
        for name in own_bindings(node):
            if isinstance(node, ast.If):
                self.evaluate(node.test, frame)
            else:
                self._store(name, UNKNOWN, frame)

    def _change(self, target: ast.expr, method: str, arguments: list[Any], frame: Frame) -> None:
        if name := variable_name(target):
            before = self.evaluate(target, frame)
            if isinstance(before, (list, set, dict)):
                after = operations.changed(before, method, arguments)
                self._store(name, UNSURE if after == UNKNOWN and self.traits & READ_VERSION else after, frame)
