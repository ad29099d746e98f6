"""The layer of the interpreter that evaluates expressions."""

import ast
import dataclasses
import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from .._data.releases import numbers
from .._source.scopes import variable_name
from . import library, operations
from .machine import MAY_RAISE, READ_VERSION, UNSURE_RAISE, Machine
from .values import (
    CONTAINERS,
    UNKNOWN,
    UNSURE,
    Foreign,
    Frame,
    Method,
    OwnClass,
    OwnFunction,
    OwnModule,
    Raised,
    SkipMarker,
    TorchName,
    Unknown,
    bounded,
    is_plain,
    is_unsure,
    join,
    negated,
    tells_of_torch,
    truth,
)

DECORATED = Foreign("<decorated function>")
"""Stands for the function under a decorator. Calling it raises `CALLED`, which tells that a wrapper got that far."""
CALLED = "<called>"
_BUILD = Unknown()
"""The answer to a question about the build, such as ``"+cu" in torch.__version__``. No release settles it."""


class Expressions(Machine, ABC):
    @abstractmethod
    def variable(self, name: str, frame: Frame) -> Any: ...

    @abstractmethod
    def own_attribute(self, owner: OwnModule | OwnClass, name: str) -> Any: ...

    @abstractmethod
    def call_own(self, function: OwnFunction, arguments: list[Any], keywords: dict[str, Any]) -> Any: ...

    @abstractmethod
    def assign(self, target: ast.expr, value: Any, frame: Frame) -> None: ...

    def evaluate(self, node: ast.expr, frame: Frame) -> Any:
        self.step()
        match node:
            case ast.Constant():
                return bounded(node.value) if is_plain(node.value) else UNKNOWN
            case ast.Name():
                return self.variable(node.id, frame)
            case ast.Attribute():
                if (name := variable_name(node)) and (value := self.variable(name, frame)) is not library.NOT_KNOWN:
                    return value
                owner, unsure = self.operands([node.value], frame)
                return self._derived(self.attribute(owner[0], node.attr), unsure)
            case ast.Call():
                return self._call(node, frame)
            case ast.Compare():
                return self._compare(node, frame)
            case ast.BoolOp():
                return self._boolean(node, frame)
            case ast.UnaryOp(op=ast.Not()):
                return negated(self.evaluate(node.operand, frame))
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(number))):
                return -number
            case ast.IfExp():
                test = self.evaluate(node.test, frame)
                if (known := truth(test)) is not None:
                    return self.evaluate(node.body if known else node.orelse, frame)
                return join(self.evaluate(node.body, frame), self.evaluate(node.orelse, frame), is_unsure(test))
            case ast.NamedExpr():
                self.assign(node.target, value := self.evaluate(node.value, frame), frame)
                return value
            case ast.Lambda():
                return OwnFunction(frame.scope, node, frame)
            case ast.ListComp() | ast.GeneratorExp() | ast.SetComp() if len(node.generators) == 1:
                return self._comprehension(node.elt, node.generators[0], frame)
        values, unsure = self.operands([n for n in ast.iter_child_nodes(node) if isinstance(n, ast.expr)], frame)
        return self._derived(self._combine(node, values), unsure)

    def operands(self, nodes: Sequence[ast.expr], frame: Frame) -> tuple[list[Any], bool]:
        """The values, and whether torch's version went into any of them."""
        values, unsure = [], False
        for node in nodes:
            before, self.traits = self.traits, 0
            try:
                values.append(value := self.evaluate(node, frame))
                is_data = isinstance(value, (*CONTAINERS, dict, Method)) or is_plain(value)
                unsure = unsure or is_unsure(value) or (is_data and bool(self.traits & READ_VERSION))
            finally:
                self.traits |= before
        return values, unsure

    @staticmethod
    def _derived(result: Any, unsure: bool) -> Any:
        return UNSURE if unsure and result == UNKNOWN else result

    def _combine(self, node: ast.expr, values: list[Any]) -> Any:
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
                if self.as_meant(meant := operations.subscript_as_meant(owner, index)):
                    return meant
                if isinstance(owner, (tuple, list, dict, str, re.Match)) and is_plain(index):
                    return operations.run(operator.getitem, owner, index)
            case ast.FormattedValue(format_spec=None, conversion=-1) if is_plain(values):
                return operations.run(str, values[0])
            case ast.JoinedStr() if all(isinstance(value, str) for value in values):
                return bounded("".join(values))
        return UNKNOWN

    def _comprehension(self, element: ast.expr, loop: ast.comprehension, frame: Frame) -> Any:
        (source,), unsure = self.operands([loop.iter], frame)
        inner = Frame(frame.scope, frame.position, outer=frame)
        if (items := operations.items(source)) is None:
            self.assign(loop.target, UNKNOWN, inner)
            return Unknown(unsure or is_unsure(self.evaluate(element, inner)))
        results = []
        for item in items:
            self.assign(loop.target, item, inner)
            tests = [self.evaluate(test, inner) for test in loop.ifs]
            if None in map(truth, tests):
                return Unknown(unsure or is_unsure(tests))
            if all(map(truth, tests)):
                results.append(self.evaluate(element, inner))
        return bounded(results)

    def _boolean(self, node: ast.BoolOp, frame: Frame) -> Any:
        if self.as_meant(meant := self._major_and_minor(node, frame)):
            return meant
        decisive = isinstance(node.op, ast.Or)
        undecided: list[Any] = []
        for operand in node.values:
            try:
                value = self.evaluate(operand, frame)
            except Raised:
                if not undecided:
                    raise
                value = UNKNOWN  # An earlier operand may have ended the evaluation.
            if truth(value) is decisive:
                return Unknown(truth=decisive) if undecided else value
            if truth(value) is None:
                undecided.append(value)
        return Unknown(is_unsure(undecided)) if undecided else value

    def _major_and_minor(self, node: ast.BoolOp, frame: Frame) -> bool | None:
        """What ``major >= 1 and minor >= 12`` means. As written, it is false on 2.0."""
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
                values, from_version = self.operands([major, minor], frame)
                if from_version and tuple(values) == numbers(self.version())[:2]:
                    return tuple(values) >= (least_major, least + isinstance(sign, ast.Gt))
        return None

    def _compare(self, node: ast.Compare, frame: Frame) -> Any:
        nodes = [node.left, *node.comparators]
        values, unsure = self.operands(nodes, frame)
        if any(isinstance(value, operations.DottedNumber) for value in values):  # Python reads the literal 2.10 as 2.1.
            source_of = frame.scope.module.source_of
            values = [source_of(n) if isinstance(n, ast.Constant) else v for n, v in zip(nodes, values, strict=True)]
        result: Any = True
        for sign, left, right in zip(node.ops, values, values[1:], strict=False):
            if isinstance(sign, (ast.Is, ast.IsNot)):
                plain = is_plain([left, right])
                answer = library.is_none(left) if right is None else left is right if plain else UNKNOWN
            elif isinstance(sign, (ast.In, ast.NotIn)):
                answer = self._contains(right, left)
            else:
                answer = self.compare(operations.COMPARISONS[type(sign)], left, right)
            if isinstance(sign, (ast.IsNot, ast.NotIn)) and answer is not _BUILD:
                answer = negated(answer)
            if answer is False:
                return False
            if answer is not True:
                result = UNKNOWN if answer is _BUILD else UNSURE if unsure else answer
        return result

    def _contains(self, container: Any, item: Any) -> Any:
        if container == Foreign("sys.modules") and item == "torch":
            return True
        if not (is_plain(item) and is_plain(list(container) if isinstance(container, dict) else container)):
            return UNKNOWN
        if isinstance(container, str):
            if isinstance(item, str) and re.search(r"[a-z+]", item):  # a question about the build: "+cu", "dev", "rocm"
                return _BUILD if self.traits & READ_VERSION and container[:1].isdigit() else item in container
            if self.as_meant(meant := operations.starts_with_as_meant(container, item)):
                return meant
        return operations.run(operator.contains, container, item)

    def attribute(self, owner: Any, name: str) -> Any:
        match owner:
            case TorchName():
                return self.torch_name((*owner.name, name), "AttributeError")
            case Foreign(name="<torch distribution>"):
                return self.version() if name == "version" else UNSURE
            case Foreign() if not is_unsure(owner):
                return Foreign(f"{owner.name}.{name}")
            case OwnModule() | OwnClass():
                return self.own_attribute(owner, name)
            case Unknown() | Foreign():
                return Unknown(is_unsure(owner) or tells_of_torch(name))
        return operations.attribute(owner, name)

    def has(self, owner: Any, name: str) -> Any:
        if isinstance(owner, TorchName):
            return self.answers_to((*owner.name, name))
        if owner is None:
            return hasattr(None, name)
        return UNSURE if is_unsure(owner) else UNKNOWN if isinstance(owner, Foreign) else self.any_object_has(name)

    def _call(self, node: ast.Call, frame: Frame) -> Any:
        if isinstance(node.func, ast.Attribute) and node.func.attr == "skipTest":
            raise Raised("SystemExit")
        (function, *values), unsure = self.operands([node.func, *node.args, *(k.value for k in node.keywords)], frame)
        keywords = {k.arg: value for k, value in zip(node.keywords, values[len(node.args) :], strict=True) if k.arg}
        arguments = values[: len(node.args)]
        if any(isinstance(argument, ast.Starred) for argument in node.args) and isinstance(function, OwnFunction):
            return Unknown(unsure or is_unsure(self.call(function, [UNKNOWN] * len(function.scope.parameters), {})))
        result = self.call(function, arguments, keywords)
        if isinstance(function, OwnClass) and unsure:  # such as the project's own version class
            return UNSURE
        # The version that goes into torch's functions and the project's is not what comes out of them.
        followed = isinstance(function, (OwnFunction, TorchName)) or function in (
            Foreign("hasattr"),
            Foreign("getattr"),
        )
        return result if followed else self._derived(result, unsure)

    def call(self, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        self.step()
        match function:
            case OwnFunction():
                return self.call_own(function, arguments, keywords)
            case SkipMarker():
                return function
            case OwnClass(is_instance=False):
                asks = library.asks_about_torch(Foreign(getattr(function.scope.node, "name", "")), arguments)
                return UNSURE if asks else dataclasses.replace(function, is_instance=True)
            case Method() if is_plain(arguments) and is_plain(keywords):
                prefixes = arguments[0] if function.name == "startswith" and arguments else None
                if self.as_meant(meant := operations.starts_with_as_meant(function.owner, prefixes)):
                    return meant
                return operations.call_method(function, arguments, keywords)
            case Foreign() | TorchName():
                if function == DECORATED:
                    raise Raised(CALLED)
                name = function.name if isinstance(function, Foreign) else ".".join(function.name)
                if (result := library.call(self, name, arguments, keywords)) is not library.NOT_KNOWN:
                    return result
        self.traits |= MAY_RAISE
        if isinstance(function, TorchName):
            self.check_keywords(function.name, keywords)
            self.traits |= UNSURE_RAISE
            return UNKNOWN
        return Unknown(library.asks_about_torch(function, [*arguments, *keywords.values()]))
