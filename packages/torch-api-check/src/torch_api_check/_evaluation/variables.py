"""Finds the value of a variable.

A module is never run from top to bottom. To find the value of a variable, an evaluation runs only the statements that
bind it. It finds each variable that those statements read in the same way.
"""

import ast
import builtins
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from .._names.meanings import Foreign, OwnClass, TorchName
from .._source.scopes import (
    DEFINITIONS,
    Function,
    Scope,
    blocks,
    index_of,
    own_bindings,
    start,
    target_names,
    variable_name,
)
from . import expressions, operations, statements, strict
from .evaluation import ACTS, CHANGEABLE, RAISING, READ_VERSION, Evaluation
from .values import (
    NOT_KNOWN,
    UNKNOWN,
    UNSURE,
    Frame,
    Raised,
    Unknown,
    is_unsure,
)

_MAX_BINDERS = 50
_BUILTINS = vars(builtins)


def variable(ev: Evaluation, name: str, frame: Frame) -> Any:
    """Return the value of the variable `name`.

    `name` may be an attribute such as ``self.x``. If the current function has not set it, the result is `NOT_KNOWN`.
    """
    holder: Frame | None = frame
    while holder:
        if name in holder.variables:
            value, traits = holder.variables[name]
            ev.traits |= traits & ~RAISING
            return value
        frame, holder = holder, holder.outer
    scope: Scope | None = frame.scope
    if frame.is_call or frame.only == name:
        scope = frame.scope.enclosing
    if "." in name:
        return bound(ev, frame.scope, name, frame.position) if scope is frame.scope else NOT_KNOWN
    while scope:
        value = bound(ev, scope, name, frame.position if scope is frame.scope else None)
        if value is not NOT_KNOWN:
            return value if scope.parent else _global(ev, scope, name, value, frame.scope)
        if not scope.parent and (value := _star_imported(ev, scope, name)) is not NOT_KNOWN:
            return value
        # The variable is defined only on other torch versions, such as by an import that fails on this one.
        if scope is not frame.scope and name in scope.binders and ev.traits & READ_VERSION and name not in _BUILTINS:
            return UNSURE
        scope = scope.enclosing
    return Foreign(name)


def module_variable(ev: Evaluation, path: Path, name: str) -> Any:
    module = ev.resolver.project.load(path)
    if module is None:
        return NOT_KNOWN
    value = bound(ev, module.scope, name, None)
    return (
        _star_imported(ev, module.scope, name) if value is NOT_KNOWN else _global(ev, module.scope, name, value, None)
    )


def _global(ev: Evaluation, scope: Scope, name: str, value: Any, reader: Scope | None) -> Any:
    """Return `value`, the value of the global variable `name`, or an `Unknown` if a function may reassign it."""
    writers = [function for function in scope.module.reassigned_globals.get(name, ()) if function is not reader]
    is_open = writers or isinstance(value, (Unknown, OwnClass))
    if is_open and not ev.strict and ev.resolver.name(name, scope) == TorchName(("torch",)):
        # Other values of the variable, such as None or a mock, are only placeholders until torch is imported.
        return TorchName(("torch",))
    if not writers:
        if isinstance(value, bool) and _is_a_setting(scope, name):
            return UNKNOWN
        return UNSURE if value == UNKNOWN and _is_a_version_flag(ev, scope, name) else value
    written, traits = ev.traced(lambda: [bound(ev, function, name, None) for function in writers])
    return Unknown(bool(traits & READ_VERSION) or is_unsure([value, written]))


def _is_a_setting(scope: Scope, name: str) -> bool:
    """Return whether the global `name` is only ever set to a literal, as in ``DEBUG = False``. Users may change it."""
    match scope.binders.get(name):
        case [ast.Assign(value=ast.Constant()) | ast.AnnAssign(value=ast.Constant())]:
            return True
    return False


def _is_a_version_flag(ev: Evaluation, scope: Scope, name: str) -> bool:
    """Return whether the global `name` compares torch's version, or comes from a module that the version picks.

    Such a flag may be a guard even if its value came out as plainly unknown. That happens when the version passes
    through code that is not evaluated, such as a lookup in another package's dictionary.
    """
    definitions = scope.definitions(name)
    if sum(isinstance(node, ast.ImportFrom) for node in definitions) > 1:
        return ev.dependence.nearby(ast.Name(name, ast.Load()), scope).depends_on_torch
    values = (getattr(node, "value", None) for node in definitions)
    # A test such as `find_spec("torchvision") is not None` names a package, but does not compare its version.
    compared = (
        each for each in values if isinstance(each, ast.Compare) and type(each.ops[0]) in operations.COMPARISONS
    )
    return any(ev.dependence.of(value, scope).version for value in compared)


def _star_imported(ev: Evaluation, scope: Scope, name: str) -> Any:
    source = ev.resolver.star_source(scope.module, name)
    return module_variable(ev, source.path, name) if source else NOT_KNOWN


def bound(ev: Evaluation, scope: Scope, name: str, position: tuple[int, int] | None) -> Any:
    """Return the value that the variable `name` has at `position` in `scope`, or `NOT_KNOWN` if it is unset there."""
    binders = scope.binders.get(name, [])
    if not binders and name not in scope.parameters:
        return NOT_KNOWN
    if len(binders) > _MAX_BINDERS:
        return UNKNOWN
    if ev.strict and strict.is_rebound_unseen(scope, name, position):
        return UNKNOWN
    if not binders or (position and position[0] > (binders[-1].end_lineno or 0)):
        position = None

    def run(ev: Evaluation) -> Any:
        frame = Frame(scope, only=name)
        if name in scope.parameters:
            store(ev, name, _parameter(ev, scope, name), frame)
        try:
            _run_until(ev, binders, position, frame)
        except Raised:
            return UNKNOWN
        finally:
            ev.traits &= ~(RAISING | ACTS)
        value = frame.variables.get(name, (NOT_KNOWN,))[0]
        if isinstance(value, (list, dict, set)) and not value and _may_be_filled_elsewhere(scope, name):
            return UNSURE if len(binders) > 1 and ev.traits & READ_VERSION else UNKNOWN
        if ev.strict and binders and strict.may_be_replaced(scope, name, value, ev.resolver):
            ev.traits |= CHANGEABLE
        return value

    return ev.remembered(scope.module, (scope, name, position), run)


def _may_be_filled_elsewhere(scope: Scope, name: str) -> bool:
    """Return whether the function `scope` passes its variable `name` to a call, or uses it in an inner function."""
    if not isinstance(scope.node, Function):
        return False
    for node in ast.walk(scope.node):
        users: Iterable[ast.AST] = ()
        if isinstance(node, ast.Call) and variable_name(node.func) not in _BUILTINS:
            users = [*node.args, *(keyword.value for keyword in node.keywords)]
        elif isinstance(node, (Function, ast.Lambda)) and node is not scope.node:
            users = ast.walk(node)
        if any(isinstance(user, ast.Name) and user.id == name for user in users):
            return True
    return False


def _run_until(ev: Evaluation, body: Sequence[ast.stmt], position: tuple[int, int] | None, frame: Frame) -> None:
    for statement in body:
        if position and start(statement) >= position:
            return
        if position and index_of([statement], position) is not None:
            for block in blocks(statement) if not isinstance(statement, DEFINITIONS) else ():
                if start(block[0]) <= position and position[0] <= (block[-1].end_lineno or 0):
                    bind_heading(ev, statement, frame)
                    _run_until(ev, block, position, frame)
            return
        statements.run(ev, [statement], frame)


def _parameter(ev: Evaluation, scope: Scope, name: str) -> Any:
    """Return what is known about the value of the parameter `name` of the function `scope`.

    An ordinary parameter is `UNKNOWN`. It is `UNSURE` if its default, or the argument that a caller of a private
    function passes, is a check of torch's version.
    """
    assert scope.parent is not None
    assert isinstance(scope.node, Function)
    if name == scope.receiver:
        return ev.resolver.name(name, scope)
    names = [each for each in scope.parameters if each != scope.receiver]
    declared = next(a.annotation for a in ast.walk(scope.node.args) if isinstance(a, ast.arg) and a.arg == name)
    if isinstance(declared, ast.Name):
        for node in scope.module.scope.definitions(declared.id):
            if isinstance(node, ast.ClassDef):
                return OwnClass(scope.module.scope.child(node), is_instance=True)
    sources = [(default, Frame(scope.parent, start(scope.node))) for default in [scope.parameters[name]] if default]
    for call, caller in scope.module.calls_of(scope.node.name) if scope.is_private else ():
        given = dict(zip(names, call.args, strict=False)) | {keyword.arg: keyword.value for keyword in call.keywords}
        if name in given and isinstance(given[name], (ast.Name, ast.Attribute, ast.Compare, ast.Call, ast.BoolOp)):
            sources.append((given[name], Frame(caller, start(call))))
    for source, frame in sources[:10]:
        try:
            (value,), from_version = expressions.operands(ev, [source], frame)
        except Raised:
            continue
        if from_version and (is_unsure(value) or isinstance(value, bool)):
            return UNSURE
    return UNKNOWN


def store(ev: Evaluation, name: str, value: Any, frame: Frame) -> None:
    if frame.only in (None, name) or frame.depth_of_try:
        frame.variables[name] = (value, ev.traits)


def assign(ev: Evaluation, target: ast.expr, value: Any, frame: Frame) -> None:
    if isinstance(target, (ast.Tuple, ast.List)) and (items := operations.items(value)) is not None:
        stars = [index for index, element in enumerate(target.elts) if isinstance(element, ast.Starred)]
        if stars and len(items) >= len(target.elts) - 1:
            end = len(items) - (len(target.elts) - 1 - stars[0])
            items[stars[0] : end] = [items[stars[0] : end]]
        if len(items) != len(target.elts):
            raise Raised("ValueError")
        for element, item in zip(target.elts, items, strict=True):
            assign(ev, element.value if isinstance(element, ast.Starred) else element, item, frame)
    elif isinstance(target, ast.Subscript) and isinstance(target.value, ast.Name):
        change(ev, target.value, "__setitem__", [expressions.evaluate(ev, target.slice, frame), value], frame)
    else:
        if isinstance(target, ast.Attribute) and frame.depth_of_try:
            # Evaluating the target's owner may raise, as in `torch._dynamo.config.x = 1`.
            expressions.evaluate(ev, target.value, frame)
        for name in target_names(target):
            store(ev, name, value if name == variable_name(target) else Unknown(is_unsure(value)), frame)


def bind_heading(ev: Evaluation, node: ast.stmt, frame: Frame) -> None:
    """Bind the names in the header of the compound statement `node`, such as ``x`` in ``for x in items:``."""
    for name in own_bindings(node):
        if isinstance(node, ast.If):
            expressions.evaluate(ev, node.test, frame)
        else:
            store(ev, name, UNKNOWN, frame)


def change(ev: Evaluation, target: ast.expr, method: str, arguments: list[Any], frame: Frame) -> None:
    if name := variable_name(target):
        before = expressions.evaluate(ev, target, frame)
        if isinstance(before, (list, set, dict)):
            after = operations.changed(before, method, arguments)
            from_version = is_unsure(arguments) or ev.traits & READ_VERSION
            store(ev, name, UNSURE if after == UNKNOWN and from_version else after, frame)
