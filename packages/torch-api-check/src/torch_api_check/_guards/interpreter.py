"""The top layer of the interpreter: statements, variables, and the project's own modules, classes and functions.

Nothing runs from top to bottom. To find the value of a variable, the interpreter runs only the statements that bind it,
and finds each variable that those read in the same way. Where it cannot tell which branch is taken, it runs both and
keeps what they agree on.
"""

import ast
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .._source.scopes import (
    DEFINITIONS,
    MUTATING_METHODS,
    Function,
    Scope,
    blocks,
    index_of,
    own_bindings,
    start,
    target_names,
    variable_name,
)
from . import operations
from .expressions import CALLED, Expressions
from .library import NOT_KNOWN
from .machine import AS_TEXT, MAY_RAISE, RAISING, READ_VERSION, UNSURE_RAISE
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
    catches,
    is_plain,
    is_unsure,
    join,
    tells_of_torch,
    truth,
)

_MAX_CALL_DEPTH = 12
_MAX_FUNCTION_LINES = 150
_MAX_BINDERS = 100
_ALWAYS_IMPORTABLE = re.compile(r"(importlib|packaging|operator|functools|re|sys|os|typing|inspect|warnings)\b")
_SOUNDS_LIKE_A_GUARD = re.compile(
    r"require|check|assert|ensure|verify|valid|version|torch|support|need|guard|skip|raise|fail|exit|quit|error|import",
    re.IGNORECASE,
)


def may_be_a_guard(call: ast.expr, scope: Scope) -> bool:
    """Whether a call whose result is unused is worth following, to see if it raises."""
    if not isinstance(call, ast.Call):
        return False
    if isinstance(call.func, ast.Name):
        binders = scope.module.scope.binders.get(call.func.id, ())
        return bool(_SOUNDS_LIKE_A_GUARD.search(call.func.id)) or any(isinstance(node, Function) for node in binders)
    return isinstance(call.func, ast.Attribute) and bool(_SOUNDS_LIKE_A_GUARD.search(call.func.attr))


def _decorators(node: ast.AST) -> set[str]:
    return {getattr(d, "id", None) or getattr(d, "attr", "") for d in getattr(node, "decorator_list", ())}


def _joined(values: Sequence[Any], unsure: bool = False) -> Any:
    return functools.reduce(lambda first, second: join(first, second, unsure), values)


class Interpreter(Expressions):
    _call_depth = 0

    # Variables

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
                if path and (value := self.module_variable(path, name)) not in (NOT_KNOWN, UNKNOWN):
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
        if isinstance(scope.parent.node, ast.ClassDef) and "staticmethod" not in _decorators(scope.node):
            if name == names.pop(0):
                return OwnClass(scope.parent, is_instance="classmethod" not in _decorators(scope.node))
        sources = [(default, Frame(scope.parent, start(scope.node))) for default in [scope.parameters[name]] if default]
        for call, caller in scope.module.calls_of(scope.node.name) if re.match("_[^_]", scope.node.name) else ():
            given = dict(zip(names, call.args, strict=False)) | {
                keyword.arg: keyword.value for keyword in call.keywords
            }
            if name in given and isinstance(given[name], (ast.Name, ast.Attribute, ast.Compare, ast.Call, ast.BoolOp)):
                sources.append((given[name], Frame(caller, start(call))))
        for node, frame in sources[:10]:
            try:
                (value,), from_version = self.operands([node], frame)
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
            for name in target_names(target):
                self._store(name, value if name == variable_name(target) else Unknown(is_unsure(value)), frame)

    def _change(self, target: ast.expr, method: str, arguments: list[Any], frame: Frame) -> None:
        if name := variable_name(target):
            before = self.evaluate(target, frame)
            if isinstance(before, (list, set, dict)):
                after = operations.changed(before, method, arguments)
                self._store(name, UNSURE if after == UNKNOWN and self.traits & READ_VERSION else after, frame)

    # Statements

    def run(self, body: Sequence[ast.stmt], frame: Frame) -> bool:
        """Run statements. Returns False if every path through them returns."""
        for statement in body:
            if frame.only and frame.only not in frame.scope.names_bound_in.get(statement, ()):
                # In a try, any statement may decide whether the ones after it run.
                if not frame.depth_of_try or isinstance(statement, (ast.Return, *DEFINITIONS)):
                    continue
            self.step()
            frame.position = start(statement)
            if not self._statement(statement, frame):
                return False
        return True

    def _statement(self, node: ast.stmt, frame: Frame) -> bool:
        match node:
            case ast.Assign() | ast.AnnAssign() if node.value:
                value = self.evaluate(node.value, frame)
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    self.assign(target, value, frame)
            case ast.AugAssign():
                self.assign(node.target, self.evaluate(ast.BinOp(node.target, node.op, node.value), frame), frame)
            case ast.Expr(value=ast.Call(func=ast.Attribute() as method) as call) if method.attr in MUTATING_METHODS:
                arguments = [UNKNOWN] if call.keywords else [self.evaluate(argument, frame) for argument in call.args]
                self._change(method.value, method.attr, arguments, frame)
            case ast.Expr() if frame.depth_of_try or may_be_a_guard(node.value, frame.scope):
                if is_unsure(self.evaluate(node.value, frame)):
                    self.traits |= RAISING
            case ast.Return():
                frame.returned.append(node.value and self.evaluate(node.value, frame))
                return False
            case ast.Raise():
                raised = node.exc.func if isinstance(node.exc, ast.Call) else node.exc
                raise Raised(getattr(raised, "id", None) or getattr(raised, "attr", "Exception"))
            case ast.Assert():
                test = self.evaluate(node.test, frame)
                if truth(test) is False:
                    raise Raised("AssertionError")
                if truth(test) is None:
                    self.traits |= RAISING if is_unsure(test) else MAY_RAISE
            case ast.If():
                return self._if(node, frame)
            case ast.Try():
                return self._try(node.body, node.handlers, node.orelse, frame) and self.run(node.finalbody, frame)
            case ast.With(items=[ast.withitem(context_expr=ast.Call() as call)]) if "suppress" in ast.dump(call.func):
                return self._try(node.body, [ast.ExceptHandler(ast.Tuple(call.args), None, [])], [], frame)
            case ast.With() | ast.AsyncWith():
                self._bind_heading(node, frame)
                return self.run(node.body, frame)
            case ast.For() if not any(isinstance(inner, (ast.Break, ast.Continue)) for inner in ast.walk(node)):
                if (items := operations.items(self.evaluate(node.iter, frame))) is None:
                    return self._any_block(node, frame)
                for item in items:
                    self.assign(node.target, item, frame)
                    if not self.run(node.body, frame):
                        return False
                return self.run(node.orelse, frame)
            case ast.Import() | ast.ImportFrom():
                self._import(node, frame)
            case ast.ClassDef():
                self._store(node.name, OwnClass(frame.scope.child(node)), frame)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._store(
                    node.name, OwnFunction(frame.scope.child(node), outer=frame if frame.is_call else None), frame
                )
            case _ if any(blocks(node)):
                return self._any_block(node, frame)
        return True

    def _bind_heading(self, node: ast.stmt, frame: Frame) -> None:
        """Bind the names in the first line of a compound statement."""
        for name in own_bindings(node):
            if isinstance(node, ast.If):
                self.evaluate(node.test, frame)
            else:
                self._store(name, UNKNOWN, frame)

    def _any_block(self, node: ast.stmt, frame: Frame) -> bool:
        """A loop or ``match`` that is not followed exactly: any one of its blocks runs, or none."""
        heading = getattr(node, "iter", None) or getattr(node, "test", None) or getattr(node, "subject", None)
        unsure = bool(heading and self.operands([heading], frame)[1])
        self._bind_heading(node, frame)
        return self._either([functools.partial(self.run, block, frame) for block in (*blocks(node), [])], unsure, frame)

    def _if(self, node: ast.If, frame: Frame) -> bool:
        test = self.evaluate(node.test, frame)
        if (known := truth(test)) is not None:
            return self.run(node.body if known else node.orelse, frame)
        before = frame.variables.get(frame.only or "")
        branches = [functools.partial(self.run, block, frame) for block in (node.body, node.orelse)]
        goes_on = self._either(branches, is_unsure(test), frame)
        # `if flag and not NEW_TORCH: flag = False` leaves flag false on an old torch, whichever branch ran.
        if frame.only and self.traits & READ_VERSION and frame.variables.get(frame.only) != before:
            words = {variable_name(part) for part in ast.walk(node.test)}
            if frame.only in words and self._overrides(node, frame):
                self._store(frame.only, UNSURE, frame)
        return goes_on

    def _overrides(self, node: ast.If, frame: Frame) -> bool:
        """Whether the body of an ``if`` sets the frame's variable to a constant at this point."""
        trial = Frame(frame.scope, only=frame.only)
        try:
            self.run(node.body, trial)
        except Raised:
            return False
        return frame.only in trial.variables and is_plain(trial.variables[frame.only][0])

    def _either(self, branches: Sequence[Callable[[], bool]], unsure: bool, frame: Frame) -> bool:
        """Run each branch from the same state, and keep what those that go on agree on."""
        before, returns = frame.variables, len(frame.returned)
        states: list[dict[str, tuple[Any, int]]] = []
        raised: list[Raised] = []
        for branch in branches:
            frame.variables = dict(before)
            try:
                if branch():
                    states.append(frame.variables)
            except Raised as error:
                raised.append(error)
        frame.variables = before
        if raised:
            self.traits |= RAISING if unsure else MAY_RAISE
            if len(raised) == len(branches) or any(error.name == CALLED for error in raised):
                raise min(raised, key=lambda error: error.name != CALLED)
        frame.returns_unsure |= unsure and len(frame.returned) > returns
        for name in {name for state in states for name in state}:
            stored = [state[name] for state in states if name in state]
            if any(item is not before.get(name) for item in stored):
                before[name] = (_joined([value for value, _ in stored], unsure), self.traits)
        return bool(states)

    def _try(
        self, body: list[ast.stmt], handlers: list[ast.ExceptHandler], orelse: list[ast.stmt], frame: Frame
    ) -> bool:
        before, earlier = dict(frame.variables), self.traits
        self.traits &= ~RAISING
        frame.depth_of_try += 1
        failure, goes_on = None, False
        try:
            goes_on = self.run(body, frame)
        except Raised as raised:
            failure = raised
        finally:
            frame.depth_of_try -= 1
        traits, self.traits = self.traits, self.traits & ~RAISING | earlier
        if failure:
            handler = next((handler for handler in handlers if catches(handler.type, failure.name)), None)
            if handler is None or failure.name == CALLED:
                raise failure
            return self.run(handler.body, frame)

        def succeed() -> bool:
            return goes_on and self.run(orelse, frame)

        def fail(handler: ast.ExceptHandler) -> bool:
            frame.variables = dict(before)
            return self.run(handler.body, frame)

        if not traits & MAY_RAISE:
            return succeed()
        probes = any(catches(h.type, name) for h in handlers for name in ("ImportError", "AttributeError", "TypeError"))
        unsure = bool(traits & UNSURE_RAISE) and probes
        return self._either([succeed, *(functools.partial(fail, handler) for handler in handlers)], unsure, frame)

    # The project's modules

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
        """Run the imports at the top of a module of the project, which raises if this point lacks a torch name in them."""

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

    def own_attribute(self, owner: OwnModule | OwnClass, name: str) -> Any:
        if isinstance(owner, OwnClass):
            return self._member(owner, name)
        value = self.module_variable(owner.path, name)
        if value is NOT_KNOWN or value == UNKNOWN:
            folder = owner.path.parent if owner.path.name == "__init__.py" else owner.path
            if path := self.project.submodule(folder, name):
                return OwnModule(path)
        return Foreign(name) if value is NOT_KNOWN else value

    # The project's classes and functions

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
            setters = [method for method in scope.functions() if f"self.{name}" in method.binders]
            values = [self._bound(method, f"self.{name}", None) for method in setters] + [
                self._bound(scope, name, None)
            ]
            if not (values := [value for value in values if value is not NOT_KNOWN]):
                continue
            value, from_version = _joined(values), bool(self.traits & READ_VERSION)
            if not isinstance(value, OwnFunction) or setters:
                if len(values) > 1 and from_version and isinstance(value, Unknown) and all(map(is_plain, values)):
                    return UNSURE
                # Any code may assign to an attribute, so a constant that owes nothing to the version tells nothing.
                return UNKNOWN if isinstance(value, (bool, type(None))) and not from_version else value
            decorators = _decorators(value.scope.node)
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
            return _joined(frame.returned, frame.returns_unsure) if frame.returned else UNKNOWN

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
