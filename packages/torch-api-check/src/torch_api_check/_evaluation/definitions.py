"""Evaluates the modules, classes and functions that the checked project defines.

`UNKNOWN` is a value that could not be computed. `UNSURE` is such a value that may also depend on torch's version.
"""

import ast
import dataclasses
import functools
import re
import sys
from pathlib import Path
from typing import Any

from .._names.exceptions import only_looks_up
from .._names.meanings import Foreign, OwnClass, OwnModule, TorchName
from .._source.scopes import (
    Module,
    Scope,
    decorator_names,
    last_name,
    own_bindings,
    start,
)
from . import expressions, statements, strict, variables
from .evaluation import ACTS, AS_TEXT, MAY_RAISE, RAISING, READ_NIGHTLY, READ_VERSION, Evaluation
from .values import (
    NOT_KNOWN,
    UNKNOWN,
    UNSURE,
    Frame,
    OwnFunction,
    Raised,
    Unknown,
    is_plain,
    is_unsure,
    join_all,
)

_MAX_IMPORT_DEPTH = 3
_MAX_FUNCTION_LINES = 150
_MAX_WRITERS = 10
_ALWAYS_IMPORTABLE = sys.stdlib_module_names | {"packaging"}


def run_import(ev: Evaluation, node: ast.Import | ast.ImportFrom, frame: Frame) -> None:
    importer = frame.scope.module.path
    for alias, bound in zip(node.names, own_bindings(node), strict=True):
        if frame.only not in (None, bound) and not frame.depth_of_try:
            continue
        if isinstance(node, ast.Import):
            value = _module(ev, importer, alias.name, 0, frame)
            if not alias.asname and "." in alias.name:
                value = _module(ev, importer, bound, 0, frame)
        else:
            value = _module(ev, importer, node.module or "", node.level, frame)
            if isinstance(value, TorchName) and alias.name != "*":
                value = ev.torch_name((*value.name, alias.name), "ImportError")
            elif alias.name != "*":
                value = expressions.attribute(ev, value, alias.name)
                if isinstance(value, OwnModule) and frame.depth_of_try:
                    import_torch_for(ev, value.path, frame.import_depth + 1)
        variables.store(ev, bound, value, frame)


def _module(ev: Evaluation, importer: Path, name: str, level: int, frame: Frame) -> Any:
    found = ev.resolver.module(importer, name, level)
    if isinstance(found, TorchName):
        return ev.torch_name(found.name, "ModuleNotFoundError")
    if isinstance(found, OwnModule) and frame.depth_of_try:
        import_torch_for(ev, found.path, frame.import_depth + 1)
    elif isinstance(found, Foreign) and name.partition(".")[0] not in _ALWAYS_IMPORTABLE:
        ev.traits |= MAY_RAISE
    return found


def import_torch_for(ev: Evaluation, path: Path, depth: int = 1) -> None:
    """Run the top-level imports of the project's module at `path`, which a chain of `depth` imports led to.

    Raises `Raised` if the module imports a name that the assumed torch version lacks.
    """

    def run(ev: Evaluation) -> None:
        assert module is not None
        for node in module.scope.node.body:
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                frame = Frame(module.scope, start(node), depth_of_try=depth < _MAX_IMPORT_DEPTH, import_depth=depth)
                run_import(ev, node, frame)

    if module := ev.resolver.project.load(path):
        ev.remembered(module, ("imports", depth), run)


def own_attribute(ev: Evaluation, owner: OwnModule | OwnClass, name: str) -> Any:
    if isinstance(owner, OwnClass):
        return ev.remembered(owner.scope.module, (owner, name), lambda ev: _member(ev, owner, name))
    value = variables.module_variable(ev, owner.path, name)
    if (value is NOT_KNOWN or value == UNKNOWN) and (submodule := ev.resolver.submodule(owner, name)):
        return submodule
    return Foreign(name) if value is NOT_KNOWN else value


def _member(ev: Evaluation, owner: OwnClass, name: str) -> Any:
    for scope in ev.resolver.own_ancestry(owner.scope):
        setters = scope.setters.get(name, [])
        if ev.strict and len(scope.module.writers_of(name)) > 1:  # A subclass may give the attribute another value.
            return UNKNOWN
        values = [variables.bound(ev, method, f"{method.receiver}.{name}", None) for method in setters]
        values.append(variables.bound(ev, scope, name, None))
        if not (values := [value for value in values if value is not NOT_KNOWN]):
            continue
        value, from_version = join_all(values), bool(ev.traits & READ_VERSION)
        if _may_change(value, name, scope):
            return Unknown(from_version)
        if not isinstance(value, OwnFunction) or setters:
            if len(values) > 1 and from_version and isinstance(value, Unknown) and all(map(is_plain, values)):
                return UNSURE
            is_setting = not from_version and _may_be_a_default(value, of_instance=owner.is_instance)
            return set_elsewhere(ev, scope.module, name) if is_setting else value
        decorators = decorator_names(value.scope.node)
        if decorators & {"property", "cached_property"}:
            return expressions.call(ev, value, [owner], {})
        takes_owner = "classmethod" in decorators or (owner.is_instance and "staticmethod" not in decorators)
        return dataclasses.replace(value, arguments=(owner,)) if takes_owner else value
    return UNKNOWN


def _may_change(value: Any, name: str, cls: Scope) -> bool:
    """Return whether the attribute `name` of the class `cls` may have other values besides `value`.

    That is assumed for an empty container, which other code is going to fill. It is also assumed for an attribute that
    is set only under an ``if`` outside ``__init__``, since its first value may come from a base class.
    """
    if isinstance(value, (list, dict, set)) and not value:
        return True
    return name not in cls.binders and all(
        getattr(method.node, "name", "") != "__init__"
        and all(isinstance(node, ast.If) for node in method.binders[f"{method.receiver}.{name}"])
        for method in cls.setters[name]
    )


def _may_be_a_default(value: Any, *, of_instance: bool) -> bool:
    """Return whether an attribute's `value` may be only its first one, which a caller or a constructor replaces.

    That goes for any flag, and for an instance's numbers and words, such as the field ``layers: int = 0`` of a
    dataclass. A text that holds a version, such as ``minimum = "2.4"``, is taken to be a constant.
    """
    if isinstance(value, (bool, type(None))):
        return True
    return of_instance and (isinstance(value, int) or (isinstance(value, str) and not re.search(r"\d\.\d", value)))


def set_elsewhere(ev: Evaluation, module: Module, attribute: str) -> Unknown:
    """Return a value for an `attribute` whose real value could not be computed.

    The result is `UNSURE` if `module` sets any attribute of that name from torch's version, and otherwise `UNKNOWN`.
    The assignment may be in a subclass or outside the class, as in ``if NEW: Features.buffers = True``.
    """

    def search(ev: Evaluation) -> Unknown:
        for scope, name in module.writers_of(attribute)[:_MAX_WRITERS]:
            value, traits = ev.traced(functools.partial(variables.bound, ev, scope, name, None))
            if is_unsure(value) or (traits & READ_VERSION and (value is NOT_KNOWN or isinstance(value, bool))):
                return UNSURE
        ev.traits = 0
        return UNKNOWN

    found: Unknown = ev.remembered(module, ("set elsewhere", attribute), search)
    return found


@dataclasses.dataclass(frozen=True, slots=True)
class _Call:
    """The key under which the result of a call is cached."""

    function: ast.AST
    text: str
    """The ``repr`` of the arguments. It shows a class or a closure by its address in memory."""
    traits: int
    arguments: object = dataclasses.field(compare=False)
    """The arguments are kept alive, so that no other object can get one of the addresses in `text`."""


def call_own(ev: Evaluation, function: OwnFunction, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    scope, arguments = function.scope, [*function.arguments, *arguments]
    node = function.lambda_ or scope.node
    assert isinstance(node, (ast.Lambda, ast.FunctionDef, ast.AsyncFunctionDef))
    is_too_long = (node.end_lineno or 0) - node.lineno > _MAX_FUNCTION_LINES
    if is_too_long or (not function.lambda_ and _is_a_stub(scope)) or not ev.may_call():
        ev.traits |= MAY_RAISE | ACTS * ev.strict
        return Unknown(is_unsure(arguments))
    if ev.strict and not function.lambda_ and strict.is_wrapped(scope, ev.resolver):
        ev.traits |= ACTS
    inherited = ev.traits & (READ_VERSION | AS_TEXT) if any(map(is_plain, [*arguments, *keywords.values()])) else 0

    def run(ev: Evaluation) -> Any:
        frame = Frame(scope, outer=function.outer, is_call=not function.lambda_)
        ev.traits |= inherited
        _bind_arguments(ev, node.args, arguments, keywords, frame)
        if isinstance(node, ast.Lambda):
            return expressions.evaluate(ev, node.body, frame)
        try:
            if statements.run(ev, node.body, frame):
                frame.returned.append(None)
        except Raised as raised:
            if not frame.returned or raised.name == expressions.CALLED:
                raise
            # Another path through the function has returned, so the call may raise but need not.
            by_version = frame.returns_unsure or (raised.on_purpose and ev.traits & READ_VERSION)
            ev.traits |= (RAISING if by_version else MAY_RAISE) | ACTS * ev.strict
            frame.returned += [] if raised.on_purpose else [UNKNOWN]
        if frame.returned and all(isinstance(each, tuple) for each in frame.returned):
            # A function that returns tuples is taken to be a version parser. It tests for a nightly build only to sort
            # the nightly before its release, so that test is ignored.
            ev.traits &= ~READ_NIGHTLY
        return join_all(frame.returned, frame.returns_unsure) if frame.returned else UNKNOWN

    key = _Call(node, repr((arguments, keywords)), inherited, (arguments, keywords))
    ev.call_depth += 1
    try:
        return run(ev) if function.outer else ev.remembered(scope.module, key, run, is_call=True)
    finally:
        ev.call_depth -= 1


def _is_a_stub(function: Scope) -> bool:
    """Return whether `function` is an abstract or empty method, which a subclass is expected to override."""
    *others, last = function.node.body
    raised = getattr(last, "exc", None)
    is_abstract = last_name(getattr(raised, "func", raised)) == "NotImplementedError"
    is_method = function.parent is not None and isinstance(function.parent.node, ast.ClassDef)
    idle = others if is_abstract else function.node.body
    return is_method and all(isinstance(node, (ast.Expr, ast.Pass)) and only_looks_up(node) for node in idle)


def _bind_arguments(
    ev: Evaluation, declared: ast.arguments, arguments: list[Any], keywords: dict[str, Any], frame: Frame
) -> None:
    positional = [argument.arg for argument in declared.posonlyargs + declared.args]
    defaults = dict(zip(reversed(positional), reversed(declared.defaults), strict=False))
    defaults |= {
        a.arg: default for a, default in zip(declared.kwonlyargs, declared.kw_defaults, strict=True) if default
    }
    given = dict(zip(positional, arguments, strict=False)) | keywords
    for name in positional + [argument.arg for argument in declared.kwonlyargs]:
        if name not in given and name in defaults:
            given[name] = expressions.evaluate(ev, defaults[name], Frame(frame.scope.parent or frame.scope))
        variables.store(ev, name, given.get(name, UNKNOWN), frame)
    if declared.vararg:
        variables.store(ev, declared.vararg.arg, tuple(arguments[len(positional) :]), frame)
    if declared.kwarg:
        variables.store(ev, declared.kwarg.arg, UNKNOWN, frame)
