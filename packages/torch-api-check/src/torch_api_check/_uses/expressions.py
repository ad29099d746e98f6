"""Visits expressions to find uses of torch. Each visitor returns what its expression refers to."""

import ast
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .._data.api import INSTANCE, PACKAGES
from .._names.loaders import IMPORTING_FUNCTIONS, module_named_in
from .._names.meanings import OwnModule, TorchName
from .._names.other_packages import RUNS_IF
from .._source.scopes import implied, may_switch
from .bindings import ARGUMENT, IMPORTED, PLACEHOLDER, VERSION, Bindings, Class, Instance, Other, Value, agreed
from .lookups import Lookups
from .records import Check, Kind, Use

_Visitor = TypeVar("_Visitor", bound=Callable[..., Any])
_VISITORS: dict[type | None, Callable[[Any, Any], Any]] = defaultdict(lambda: ExpressionWalk._children)

_TENSOR = TorchName(("torch", "Tensor", INSTANCE))
_MAKES_A_TENSOR = re.compile(
    r"(as_)?tensor|from_numpy|arange|linspace|eye|cat|stack|(zeros|ones|empty|full|rand(n|int|perm)?)(_like)?"
)
_KEEPS_A_TENSOR = re.compile(
    r"to|cpu|cuda|float|half|long|bool|detach|clone|contiguous|view|reshape|flatten|(un)?squeeze|transpose|permute"
    r"|expand|abs|sum|mean"
)
_RELEASE = re.compile(r"(torch)?[<>=!~ ]*[12]\b")
_DOTTED_NAME = re.compile(rf"({'|'.join(PACKAGES)})(\.\w+)+")
_MAX_NAME_PARTS = 16
_TAKE_A_NAME = {"hasattr", "getattr", *IMPORTING_FUNCTIONS}
_SKIP_MARKERS = {name.rpartition(".")[2] for name in RUNS_IF}
_SPECIAL = {"isinstance", "partial", "patch", "object", *_TAKE_A_NAME, *_SKIP_MARKERS}
_NO_NODES = {"ctx", "op", "ops", "kind", "type_comment", "conversion", "is_async", "str"}


def visits(*kinds: type | None) -> Callable[[_Visitor], _Visitor]:
    """Return a decorator that registers a method as the visitor of the node types `kinds`.

    A kind may be None, for a node type that the running Python lacks.
    """

    def register(method: _Visitor) -> _Visitor:
        _VISITORS.update(dict.fromkeys(kinds, method))
        return method

    return register


@functools.cache
def _child_fields(fields: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in fields if name not in _NO_NODES)


def _may_be_a_release(node: ast.expr) -> bool:
    """Return whether the argument `node` may be a torch version, as in ``at_least("2.5")`` or ``at_least(2, 5)``."""
    first = node.elts[0] if isinstance(node, ast.Tuple) and node.elts else node
    return isinstance(first, ast.Constant) and bool(_RELEASE.match(str(first.value)))


class _Narrowing(ast.AST):
    """A made-up node at the start of a branch, which gives a variable the type that ``isinstance`` tested for."""

    name: str
    value: TorchName


class ExpressionWalk:
    def __init__(self, lookups: Lookups) -> None:
        self.uses: list[Use] = []
        self.checks: list[Check] = []
        self._lookups = lookups
        self._scope = Bindings({})
        self._class: Class | None = None
        """The class whose body or method is being visited."""
        self._kind = Kind.READ
        self._narrowings: dict[ast.expr, _Narrowing] = {}
        """The calls of ``isinstance`` that test a variable for a torch class."""
        self._has_star_import = False
        """True if the file has ``import *`` from a module of the project."""
        self._hints = 0
        """Counts the reads of values that may come from torch's version. `_names.dependence` later verifies these."""
        self._arguments = 0
        """Counts the reads of values that come from a function's arguments."""

    def _may_be_a_check(self, hints: int, arguments: int) -> bool:
        """Return whether the code just visited may be a version check.

        `hints` and `arguments` are the values of the two counters before that code. It may be a check if it read
        something that may come from torch's version, and read no argument of its function.
        """
        return self._hints != hints and self._arguments == arguments

    def _value(self, node: ast.AST) -> Value:
        value: Value = _VISITORS[type(node)](self, node)
        return value

    def _block(self, body: Sequence[ast.AST]) -> None:
        for node in body:
            _VISITORS[type(node)](self, node)

    def _children(self, node: ast.AST) -> None:
        for name in _child_fields(node._fields):
            child = getattr(node, name, None)
            for item in child if type(child) is list else (child,):
                if isinstance(item, ast.AST):
                    _VISITORS[type(item)](self, item)

    def _bind(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name):
            self._scope.bind(target.id, value)
        elif isinstance(target, (ast.Tuple, ast.List)):
            for element in target.elts:
                self._bind(element, value if value in (VERSION, ARGUMENT) else None)
        elif isinstance(target, ast.Starred):
            self._bind(target.value, None)
        elif isinstance(target, ast.Attribute):
            owner = self._value(target.value)
            if isinstance(owner, Instance):
                known = owner.cls.attributes
                known[target.attr] = agreed([known[target.attr], value]) if target.attr in known else value
            elif isinstance(owner, TorchName):
                self.uses.append(
                    Use((*owner.name, target.attr), len(owner.name), target, Kind.ASSIGNED, None, owner.origin)
                )
        else:
            self._value(target)

    @visits(ast.Constant)
    def _constant(self, node: ast.Constant) -> Value:
        if node.value == "torch":  # as in version("torch")
            self._hints += 1
        return PLACEHOLDER if node.value is None else None

    # The generic `_children` could replace the next four visitors, but these nodes are so common that dedicated
    # visitors save time.
    @visits(ast.Expr, ast.Return, ast.Starred, ast.keyword)
    def _wrapper(self, node: Any) -> None:
        if node.value:
            self._value(node.value)

    @visits(ast.BinOp)
    def _binary(self, node: ast.BinOp) -> None:
        _VISITORS[type(node.left)](self, node.left)
        _VISITORS[type(node.right)](self, node.right)

    @visits(ast.Subscript)
    def _subscript(self, node: ast.Subscript) -> None:
        self._block((node.value, node.slice))

    @visits(ast.Tuple, ast.List)
    def _sequence(self, node: ast.Tuple | ast.List) -> None:
        self._block(node.elts)

    @visits(ast.Name)
    def _name(self, node: ast.Name) -> Value:
        value = self._scope.values.get(node.id)
        if value is None and self._has_star_import and node.id not in self._scope.values:
            value = self._lookups.starred(node.id)
        if type(value) is TorchName:
            self._arguments += value.name[-1] == INSTANCE
        elif value is ARGUMENT or (type(value) is Instance and not value.made_from):
            self._arguments += 1
        elif value is not None and value is not PLACEHOLDER:
            self._hints += 1
        return value

    @visits(ast.Attribute)
    def _attribute(self, node: ast.Attribute, call: ast.Call | None = None) -> Value:
        members, first = [node.attr], node.value
        while isinstance(first, ast.Attribute):
            members.append(first.attr)
            first = first.value
        owner = self._scope.values.get(first.id) if type(first) is ast.Name else None
        if owner is ARGUMENT:  # the commonest case, such as `x.shape`
            self._arguments += 1
            return None
        # For an instance, the counters are updated below, according to where the attribute's value came from.
        if type(owner) is not Instance:
            owner = _VISITORS[type(first)](self, first)
        through_super = type(first) is ast.Call and self._is_own_super(first)
        if through_super and self._class:
            owner = Instance(self._class)
        if owner is None or owner is ARGUMENT:
            return None
        while isinstance(owner, OwnModule) and members:
            owner = self._lookups.member(owner, members.pop())
        if isinstance(owner, Instance):
            if members[-1] in owner.cls.attributes and not through_super:
                owner = owner.cls.attributes[members.pop()]
                self._hints += owner is VERSION
                self._arguments += owner is not VERSION
            else:
                self._hints += owner.made_from is VERSION
                self._arguments += owner.made_from is not VERSION
                base = self._lookups.inherited(owner.cls, members[-1], through_super=through_super, call=call)
                owner = TorchName((*base, INSTANCE)) if base else None
        if isinstance(owner, TorchName):
            if "__version__" in members or (members == ["__name__"] and len(owner.name) == 1):
                self._hints += 1
                return VERSION
            name = (*owner.name, *reversed(members))
            if members or call:
                self.uses.append(Use(name, len(owner.name), node, self._kind, call, owner.origin, owner.is_loose))
            return TorchName(name, owner.origin, owner.is_loose) if len(name) < _MAX_NAME_PARTS else None
        return owner if owner is IMPORTED or owner is VERSION or not members else None

    def _is_own_super(self, call: ast.Call) -> bool:
        """Return whether `call` is ``super()``, or ``super(C, self)`` inside the class C."""
        if getattr(call.func, "id", "") != "super" or not self._class:
            return False
        return not call.args or getattr(call.args[0], "id", "") == getattr(self._class.node, "name", None)

    @visits(ast.Call)
    def _call(self, node: ast.Call) -> Value:
        hints, arguments, function = self._hints, self._arguments, node.func
        if isinstance(function, ast.Attribute):
            callee, called = self._attribute(function, node), function.attr
        else:
            callee, called = self._value(function), getattr(function, "id", "")
            if isinstance(callee, TorchName):
                self.uses.append(Use(callee.name, len(callee.name), function, self._kind, node, callee.origin))
        values = [_VISITORS[type(argument)](self, argument) for argument in node.args]
        for keyword in node.keywords:
            if keyword.arg == "condition":
                self._test(keyword.value, None)
            else:
                _VISITORS[type(keyword.value)](self, keyword.value)
        if called in _SPECIAL and values:
            if called in _SKIP_MARKERS and self._may_be_a_check(hints, arguments):
                self.checks.append(Check(node.args[0], None))
            elif called == "partial" and isinstance(later := values[0], TorchName):
                # Record the call that the partial will make later. The added `**` keyword stands for its further
                # arguments.
                call = ast.Call(node.args[0], node.args[1:], [*node.keywords, ast.keyword(None, node)])
                self.uses.append(Use(later.name, len(later.name), node.args[0], self._kind, call, later.origin))
            elif called == "isinstance":
                self._note_type_test(node, values)
            elif called in ("patch", "object"):
                self._patched(node, called, values[0])
            elif called in _TAKE_A_NAME and (named := self._named_by_a_string(node, called, values[0])):
                return named
        if callee is None and self._hints == hints:
            return None
        is_fixed = self._may_be_a_check(hints, arguments)
        if is_fixed and not isinstance(callee, TorchName) and any(map(_may_be_a_release, node.args)):
            self.checks.append(Check(node, None))
        if isinstance(callee, TorchName) and len(callee.name) == 2 and _MAKES_A_TENSOR.fullmatch(callee.name[1]):
            return _TENSOR
        if isinstance(callee, TorchName) and callee.name[:-1] == _TENSOR.name and _KEEPS_A_TENSOR.fullmatch(called):
            return _TENSOR
        return callee and self._instance_of(callee, function, VERSION if is_fixed else None)

    def _note_type_test(self, node: ast.Call, values: list[Value]) -> None:
        match node.args, values:
            case [ast.Name(id=name), _], [None | Other.ARGUMENT, TorchName() as cls]:
                if isinstance(instance := self._instance_of(cls, node), TorchName):
                    narrowing = self._narrowings[node] = _Narrowing()
                    narrowing.name, narrowing.value = name, instance

    def _narrowed(self, test: ast.expr, holds: bool) -> list[_Narrowing]:
        """Return a `_Narrowing` for each variable whose type is known if `test` evaluates to `holds`."""
        if not self._narrowings:
            return []
        return [self._narrowings[part] for part, truth in implied(test, holds) if truth and part in self._narrowings]

    @visits(_Narrowing)
    def _narrow(self, node: _Narrowing) -> None:
        self._scope.bind(node.name, node.value)

    def _assume(self, test: ast.expr, holds: bool) -> dict[str, Value]:
        """Give variables the types that they have if `test` evaluates to `holds`. Return their previous values."""
        narrowings = self._narrowed(test, holds)
        before = {each.name: self._scope.values.get(each.name) for each in narrowings}
        self._block(narrowings)
        return before

    def _patched(self, node: ast.Call, called: str, owner: Value) -> None:
        """Record the name in ``patch("torch.x")`` or ``patch.object(torch, "x")``. Both fail if the name is missing."""
        may_be_missing = may_switch(node, "create", default=False) or may_switch(node, "raising", default=True)
        if may_be_missing or any(keyword.arg is None for keyword in node.keywords):
            return
        match called, node.args:
            case "patch", [ast.Constant(value=str(text)) as written, *_] if _DOTTED_NAME.fullmatch(text):
                self.uses.append(Use(tuple(text.split(".")), 1, written))
            case "object", [_, ast.Constant(value=str(text)) as written, *_] if isinstance(owner, TorchName) and text:
                self.uses.append(Use((*owner.name, text), len(owner.name), written, origin=owner.origin))

    def _named_by_a_string(self, node: ast.Call, called: str, owner: Value) -> Value:
        """Record the use in ``getattr(torch, "x")`` or ``import_module("torch.x")``, and return the torch name.

        ``hasattr`` cannot fail, so it is not recorded as a use. It only marks the expression as a possible version
        check.
        """
        if module := module_named_in(node):
            if called != "importorskip":
                self.uses.append(Use(module.name, 1, node, Kind.IMPORT))
            return module
        text = getattr(node.args[-1], "value", None)
        if not isinstance(text, str):
            return None
        if isinstance(owner, TorchName) and len(node.args) == 2 and text.isidentifier():
            if called == "getattr" and text != "__version__":
                self.uses.append(Use((*owner.name, text), len(owner.name), node, self._kind, None, owner.origin))
                return TorchName((*owner.name, text), owner.origin)
            self._hints += 1
        return None

    def _instance_of(self, value: Value, node: ast.expr, made_from: Other | None = None) -> Value:
        if isinstance(value, TorchName):
            is_class = value.name[-1] != INSTANCE and self._lookups.is_class(value.name)
            return TorchName((*value.name, INSTANCE)) if is_class else None
        if isinstance(value, Class):
            return Instance(value, made_from)
        # Do not resolve an imported class yet. That is needed only if the code uses a method that differs between torch
        # releases.
        if value is IMPORTED:
            return Instance(Class(node), made_from)
        return value if value is PLACEHOLDER and isinstance(node, ast.Constant) else None

    def _test(self, node: ast.expr, decides: ast.AST | None) -> None:
        """Visit `node`, which is used as a condition, and record it if it may be a version check."""
        hints, arguments = self._hints, self._arguments
        if isinstance(node, ast.UnaryOp):
            self._test(node.operand, decides)
        elif isinstance(node, ast.BoolOp):
            self._boolean(node, decides)
        else:
            self._value(node)
            if self._may_be_a_check(hints, arguments):
                self.checks.append(Check(node, decides))

    @visits(ast.BoolOp)
    def _boolean(self, node: ast.BoolOp, decides: ast.AST | None = None) -> None:
        hints, arguments = self._hints, self._arguments
        before: dict[str, Value] = {}
        for operand in node.values:
            self._test(operand, decides)
            before = self._assume(operand, isinstance(node.op, ast.And)) | before
        self._scope.restore(before)
        if self._may_be_a_check(hints, arguments):
            self.checks.append(Check(node, decides))

    @visits(ast.Compare)
    def _compare(self, node: ast.Compare) -> None:
        hints, arguments = self._hints, self._arguments
        self._value(node.left)
        self._block(node.comparators)
        if self._may_be_a_check(hints, arguments):
            self.checks.append(Check(node, None))

    @visits(ast.IfExp)
    def _conditional(self, node: ast.IfExp) -> Value:
        self._test(node.test, node)
        values = []
        for holds, branch in ((True, node.body), (False, node.orelse)):
            before = self._assume(node.test, holds)
            values.append(self._value(branch))
            self._scope.restore(before)
        return agreed(values)

    @visits(ast.NamedExpr)
    def _named(self, node: ast.NamedExpr) -> Value:
        self._bind(node.target, value := self._value(node.value))
        return value

    @visits(ast.Lambda)
    def _lambda(self, node: ast.Lambda) -> None:
        given, length = node.args, len(self._scope.history)
        self._block([*given.defaults, *filter(None, given.kw_defaults)])
        for argument in filter(None, (*given.posonlyargs, *given.args, *given.kwonlyargs, given.vararg, given.kwarg)):
            self._scope.bind(argument.arg, None)
        self._value(node.body)
        self._scope.undo(length)

    @visits(ast.ListComp, ast.SetComp, ast.GeneratorExp, ast.DictComp)
    def _comprehension(self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp) -> None:
        length = len(self._scope.history)
        for loop in node.generators:
            self._value(loop.iter)
            self._bind(loop.target, None)
            for test in loop.ifs:
                self._test(test, None)
        self._block(list(filter(None, [node.key, node.value])) if isinstance(node, ast.DictComp) else [node.elt])
        self._scope.undo(length)
