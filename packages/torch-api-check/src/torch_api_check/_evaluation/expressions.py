"""Evaluates expressions."""

import ast
import dataclasses
import operator
import re
from collections.abc import Sequence
from typing import Any

from .._data.api import Name
from .._data.releases import numbers
from .._names.meanings import Foreign, OwnClass, OwnModule, TorchName
from .._names.other_packages import NOT_TORCH
from .._source.scopes import Function, Scope, last_name, statements_in, variable_name
from . import definitions, library, operations, strict, variables
from .evaluation import (
    ACTS,
    CHANGEABLE,
    MAY_RAISE,
    READ_COMPANION,
    READ_NIGHTLY,
    READ_VERSION,
    UNSURE_RAISE,
    Evaluation,
)
from .values import (
    CONTAINERS,
    NOT_KNOWN,
    UNKNOWN,
    UNSURE,
    Frame,
    Method,
    OwnFunction,
    Raised,
    SkipMarker,
    Unknown,
    bounded,
    is_plain,
    is_unsure,
    join,
    negated,
    truth,
)

DECORATED = Foreign("<decorated function>")
"""A placeholder for a decorated function. Calling it raises `CALLED`, which shows that the wrapper made the call."""
CALLED = "<called>"
_BUILD = Unknown()
"""The result of a test such as ``"+cu" in torch.__version__``, which depends on the build and not on the release."""
_TESTS_AN_ATTRIBUTE = (Foreign("hasattr"), Foreign("getattr"))
_SEARCHES_TEXT = {"startswith", "endswith", "find"}
_MARKS_A_NIGHTLY = re.compile(r"[.+]?(dev\d*|a0?|b|rc|git|nightly)\+?")


def evaluate(ev: Evaluation, node: ast.expr, frame: Frame) -> Any:
    ev.step()
    match node:
        case ast.Constant():
            return bounded(node.value) if is_plain(node.value) else UNKNOWN
        case ast.Name():
            return variables.variable(ev, node.id, frame)
        case ast.Attribute():
            if (name := variable_name(node)) and (value := variables.variable(ev, name, frame)) is not NOT_KNOWN:
                return value
            (owner,), unsure = operands(ev, [node.value], frame)
            value, traits = ev.traced(lambda: attribute(ev, owner, node.attr))
            if value == UNKNOWN and not traits & READ_VERSION:
                value = definitions.set_elsewhere(ev, frame.scope.module, node.attr)
            return _derived(value, unsure)
        case ast.Call():
            return _call(ev, node, frame)
        case ast.Compare():
            return _compare(ev, node, frame)
        case ast.BoolOp():
            return _boolean(ev, node, frame)
        case ast.UnaryOp(op=ast.Not()):
            return negated(evaluate(ev, node.operand, frame))
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(number))):
            return -number
        case ast.IfExp():
            test = evaluate(ev, node.test, frame)
            if (known := truth(test)) is not None:
                return evaluate(ev, node.body if known else node.orelse, frame)
            return join(evaluate(ev, node.body, frame), evaluate(ev, node.orelse, frame), is_unsure(test))
        case ast.NamedExpr():
            variables.assign(ev, node.target, value := evaluate(ev, node.value, frame), frame)
            return value
        case ast.Lambda():
            return OwnFunction(frame.scope, node, frame)
        case ast.ListComp() | ast.GeneratorExp() | ast.SetComp() if len(node.generators) == 1:
            return _comprehension(ev, node.elt, node.generators[0], frame)
    values, unsure = operands(ev, [n for n in ast.iter_child_nodes(node) if isinstance(n, ast.expr)], frame)
    return _derived(_combine(ev, node, values), unsure)


def operands(ev: Evaluation, nodes: Sequence[ast.expr], frame: Frame) -> tuple[list[Any], bool]:
    """Evaluate `nodes`. Returns their values, and whether any of the values depends on torch's version."""
    values, unsure = [], False
    for node in nodes:
        before, ev.traits = ev.traits, 0
        try:
            values.append(value := evaluate(ev, node, frame))
            is_data = isinstance(value, (*CONTAINERS, dict, Method)) or is_plain(value)
            unsure = unsure or is_unsure(value) or (is_data and bool(ev.traits & READ_VERSION))
        finally:
            ev.traits |= before
    return values, unsure


def _derived(result: Any, unsure: bool) -> Any:
    return UNSURE if unsure and result == UNKNOWN else result


def _combine(ev: Evaluation, node: ast.expr, values: list[Any]) -> Any:
    match node:
        case ast.Tuple() | ast.List() | ast.Set() if not any(isinstance(e, ast.Starred) for e in node.elts):
            return bounded(list(values) if isinstance(node, ast.List) else tuple(values))
        case ast.Dict() if None not in node.keys and is_plain(values[: len(node.keys)]):
            return operations.run(dict, zip(values, values[len(node.keys) :], strict=False))
        case ast.BinOp():
            return operations.arithmetic(node.op, *values)
        case ast.Slice() if is_plain(values):
            given = iter(values)
            return slice(*(part and next(given) for part in (node.lower, node.upper, node.step)))
        case ast.Subscript():
            owner, index = values
            if owner == Foreign("sys.modules") and index == "torch":
                return TorchName(("torch",))
            if ev.as_meant(meant := operations.subscript_as_meant(owner, index)):
                return meant
            if isinstance(owner, (tuple, list, dict, str, re.Match)) and is_plain(index):
                return operations.run(operator.getitem, owner, index)
        case ast.FormattedValue(format_spec=None, conversion=-1) if is_plain(values):
            return operations.run(str, values[0])
        case ast.JoinedStr() if all(isinstance(value, str) for value in values):
            return bounded("".join(values))
    return UNKNOWN


def _comprehension(ev: Evaluation, element: ast.expr, loop: ast.comprehension, frame: Frame) -> Any:
    (source,), unsure = operands(ev, [loop.iter], frame)
    inner = Frame(frame.scope, frame.position, outer=frame)
    if (items := operations.items(source)) is None:
        variables.assign(ev, loop.target, UNKNOWN, inner)
        return Unknown(unsure or is_unsure(evaluate(ev, element, inner)))
    results = []
    for item in items:
        variables.assign(ev, loop.target, item, inner)
        tests = [evaluate(ev, test, inner) for test in loop.ifs]
        if None in map(truth, tests):
            return Unknown(unsure or is_unsure(tests))
        if all(map(truth, tests)):
            results.append(evaluate(ev, element, inner))
    return bounded(results)


def _boolean(ev: Evaluation, node: ast.BoolOp, frame: Frame) -> Any:
    if ev.as_meant(meant := _major_and_minor(ev, node, frame)):
        return meant
    decisive = isinstance(node.op, ast.Or)
    undecided: list[Any] = []
    for operand in node.values:
        try:
            value = evaluate(ev, operand, frame)
        except Raised:
            if not undecided:
                raise
            value = UNKNOWN  # An earlier operand may have short-circuited this one.
        if truth(value) is decisive:
            return Unknown(truth=decisive) if undecided else value
        if truth(value) is None:
            undecided.append(value)
    return Unknown(is_unsure(undecided)) if undecided else value


def _major_and_minor(ev: Evaluation, node: ast.BoolOp, frame: Frame) -> bool | None:
    """Evaluate ``major >= 1 and minor >= 12`` as its author meant it. As written, it is false on torch 2.0.

    Returns None if `node` is not a check of that form.
    """
    match node:
        case ast.BoolOp(
            op=ast.And(),
            values=[
                ast.Compare(left=major, ops=[ast.GtE()], comparators=[ast.Constant(value=int(least_major))]),
                ast.Compare(
                    left=minor, ops=[ast.GtE() | ast.Gt() as sign], comparators=[ast.Constant(value=int(least))]
                ),
            ],
        ):
            values, from_version = operands(ev, [major, minor], frame)
            if from_version and tuple(values) == numbers(ev.version())[:2]:
                return tuple(values) >= (least_major, least + isinstance(sign, ast.Gt))
    return None


def _compare(ev: Evaluation, node: ast.Compare, frame: Frame) -> Any:
    nodes = [node.left, *node.comparators]
    values, unsure = operands(ev, nodes, frame)
    # Python reads the literal 2.10 as 2.1, so compare with the literal's source text.
    if any(isinstance(value, operations.DottedNumber) for value in values):
        source_of = frame.scope.module.source_of
        values = [source_of(n) if isinstance(n, ast.Constant) else v for n, v in zip(nodes, values, strict=True)]
    result: Any = True
    for sign, left, right in zip(node.ops, values, values[1:], strict=False):
        if isinstance(sign, (ast.Is, ast.IsNot)):
            plain = is_plain([left, right])
            answer = library.is_none(left) if right is None else left is right if plain else UNKNOWN
        elif isinstance(sign, (ast.In, ast.NotIn)):
            answer = _contains(ev, right, left)
        else:
            answer = ev.compare(operations.COMPARISONS[type(sign)], left, right)
        if isinstance(sign, (ast.IsNot, ast.NotIn)) and answer is not _BUILD:
            answer = negated(answer)
        if answer is False:
            return False
        if answer is not True:
            result = UNKNOWN if answer is _BUILD else UNSURE if unsure else answer
    return result


def _contains(ev: Evaluation, container: Any, item: Any) -> Any:
    if container == Foreign("sys.modules") and item == "torch":
        return True
    if not (is_plain(item) and is_plain(list(container) if isinstance(container, dict) else container)):
        return UNKNOWN
    if isinstance(container, str):
        if isinstance(item, str) and re.search(r"[a-z+]", item) and item != NOT_TORCH:
            is_version = ev.traits & READ_COMPANION or (ev.traits & READ_VERSION and ev.is_version(container))
            ev.traits |= READ_NIGHTLY * ev.strict if is_version else 0
            return _BUILD if is_version and not _MARKS_A_NIGHTLY.fullmatch(item) else item in container
        if ev.as_meant(meant := operations.starts_with_as_meant(container, item)):
            return meant
    return operations.run(operator.contains, container, item)


def attribute(ev: Evaluation, owner: Any, name: str) -> Any:
    match owner:
        case TorchName():
            return ev.torch_name((*owner.name, name), "AttributeError")
        case Foreign(name="<torch distribution>"):
            return ev.version() if name == "version" else UNSURE
        case Foreign() if not is_unsure(owner):
            return Foreign(f"{owner.name}.{name}")
        case OwnModule() | OwnClass():
            return definitions.own_attribute(ev, owner, name)
        case Unknown() | Foreign():
            return Unknown(is_unsure(owner))
    if ev.strict and name in ("is_prerelease", "is_devrelease", "pre", "dev"):
        ev.traits |= READ_NIGHTLY
    return operations.attribute(owner, name)


def has(ev: Evaluation, owner: Any, name: str) -> Any:
    if isinstance(owner, TorchName):
        answer = ev.answers_to((*owner.name, name))
        if ev.strict and answer is False and strict.is_assigned_anywhere(name, ev.resolver):
            ev.traits |= CHANGEABLE
        return answer
    if owner is None:
        return hasattr(None, name)
    return UNSURE if is_unsure(owner) else UNKNOWN if isinstance(owner, Foreign) else ev.any_object_has(name)


def _call(ev: Evaluation, node: ast.Call, frame: Frame) -> Any:
    if isinstance(node.func, ast.Attribute) and node.func.attr == "skipTest":
        raise Raised("SystemExit", on_purpose=True)
    (function, *values), unsure = operands(ev, [node.func, *node.args, *(k.value for k in node.keywords)], frame)
    keywords = {k.arg: value for k, value in zip(node.keywords, values[len(node.args) :], strict=True) if k.arg}
    arguments = values[: len(node.args)]
    if any(isinstance(argument, ast.Starred) for argument in node.args) and isinstance(function, OwnFunction):
        return Unknown(unsure or is_unsure(call(ev, function, [UNKNOWN] * len(function.scope.parameters), {})))
    if function == UNKNOWN and last_name(node.func) in _SEARCHES_TEXT:  # as in `name.startswith("torch.float8")`
        arguments = [UNKNOWN]
    result = call(ev, function, arguments, keywords)
    if result == UNKNOWN and function in _TESTS_AN_ATTRIBUTE and len(values) >= 2 and isinstance(values[1], str):
        return ev.any_object_has(values[1], _torch_classes_near(ev, frame.scope))
    # The class may be the project's own version class, constructed from torch's version.
    if isinstance(function, OwnClass) and unsure and is_plain(values):
        return UNSURE
    return _derived(result, unsure) if _hands_on(function, values) else result


def _torch_classes_near(ev: Evaluation, scope: Scope) -> list[Name]:
    """Return the torch classes that an object in `scope` is likely to have.

    Those are the classes that the file imports by name, the function's annotations, and the bases of its class.
    """
    top, resolver = scope.module.scope, ev.resolver
    imports = (node for node in statements_in(top.node.body) if isinstance(node, ast.ImportFrom) and not node.level)
    sources = ((resolver.module(top.module.path, node.module or ""), node.names) for node in imports)
    names = [(*each.name, alias.name) for each, aliases in sources if isinstance(each, TorchName) for alias in aliases]
    if scope.parent and isinstance(scope.node, Function):
        parts = (part for part in ast.walk(scope.node.args) if isinstance(part, ast.Attribute))
        meanings = [resolver.expression(part, top) for part in parts if last_name(part.value)]
        meanings += resolver.ancestry(scope.parent) if scope.receiver else []
        names += [meaning.name for meaning in meanings if isinstance(meaning, TorchName)]
    return [name for name in names if ev.api.lookup(name).is_class]


def _hands_on(function: Any, arguments: list[Any]) -> bool:
    """Return whether a call's result reflects torch's version if its `arguments` do, as for ``parse(version)``.

    The result of ``model.to(device)`` does not, even if the version decided which device is used.
    """
    if isinstance(function, (OwnFunction, TorchName)):
        return False
    if isinstance(function, Foreign):
        return function.name not in ("hasattr", "getattr", "isinstance", "len")
    return (
        isinstance(function, Method) or is_unsure(function) or not any(isinstance(each, Unknown) for each in arguments)
    )


def call(ev: Evaluation, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    ev.step()
    match function:
        case OwnFunction():
            return definitions.call_own(ev, function, arguments, keywords)
        case SkipMarker():
            return function
        case OwnClass(is_instance=False):
            ev.traits |= ACTS * ev.strict
            asks = library.asks_about_torch(UNKNOWN, arguments)
            return UNSURE if asks else dataclasses.replace(function, is_instance=True)
        case Method() if is_plain(arguments) and is_plain(keywords):
            prefixes = arguments[0] if function.name == "startswith" and arguments else None
            if ev.as_meant(meant := operations.starts_with_as_meant(function.owner, prefixes)):
                return meant
            return operations.call_method(function, arguments, keywords)
        case Foreign() | TorchName():
            if function == DECORATED:
                raise Raised(CALLED)
            name = function.name if isinstance(function, Foreign) else ".".join(function.name)
            if (result := library.call(ev, name, arguments, keywords)) is not NOT_KNOWN:
                return result
    ev.traits |= MAY_RAISE | (ACTS if ev.strict and strict.call_acts(function) else 0)
    if isinstance(function, TorchName):
        ev.check_keywords(function.name, keywords)
        ev.traits |= UNSURE_RAISE
        return UNKNOWN
    return Unknown(library.asks_about_torch(function, [*arguments, *keywords.values()]))
