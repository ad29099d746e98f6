"""Works out the arguments that a setup.py passes to ``setup()``, without running it.

A setup.py can do anything, and our tools must be safe to use on untrusted code. So this module is a small interpreter.
It supports only what scripts commonly use to build a list of requirements: strings, containers, loops, their own
functions, and reading the project's files. Anything else evaluates to `Unknown`.

Every value is either exactly what Python would compute, or is marked as unknown. When the interpreter cannot follow a
statement, such as an ``if`` on an environment variable, `skipped_code` marks every value that the statement could
change as unknown.
"""

from __future__ import annotations

import ast
import io
import operator
from collections import ChainMap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .script_values import (
    PATH_ATTRIBUTES,
    Function,
    Imported,
    Library,
    Names,
    Unknown,
    Unsure,
    checked,
    known,
)
from .skipped_code import Skipper, callee

_MAX_STEPS = 500_000
_MAX_CALL_DEPTH = 20
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Div: operator.truediv,
    ast.Mod: operator.mod,
    ast.BitOr: operator.or_,
    ast.Not: operator.not_,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}


class _TooLong(Exception):
    pass


class _Jump(Exception):
    """Implements ``return``, ``break`` and ``continue`` in the interpreter. The enclosing call or loop catches it.

    The exception's arguments are the statement's AST class and the returned value, if any.
    """


def setup_calls(tree: ast.Module, root: Path) -> list[dict[Any, Any]]:
    """Return the keyword arguments of each ``setup()`` call that the parsed setup.py ``tree`` may make.

    The list is empty if the interpreter reached no such call or had to give up.
    """
    script = _Script(root)
    try:
        script.block(tree.body, script.globals)
    except (_TooLong, _Jump, Unsure, RecursionError):
        return []
    return script.calls


def _parts(node: ast.AST, *boundaries: type) -> Iterator[ast.AST]:
    """Yield ``node`` and its descendants like `ast.walk`, but skip the children of nodes of the types in
    ``boundaries``.
    """
    yield node
    if not isinstance(node, boundaries):
        for child in ast.iter_child_nodes(node):
            yield from _parts(child, *boundaries)


def _is_true(value: object) -> bool:
    if isinstance(value, list | set | dict) and value and all(isinstance(item, Unknown) for item in value):
        raise Unsure
    return bool(value)


def _only_computes(function: object) -> bool:
    """Tell whether ``function`` is defined in setup.py and only returns an expression without calls.

    Calling such a function has no side effects.
    """
    if not (isinstance(function, Function) and isinstance(function.node, ast.FunctionDef)):
        return False
    *before, last = function.node.body
    calls = any(isinstance(part, ast.Call) for part in ast.walk(function.node))
    return isinstance(last, ast.Return) and all(isinstance(each, ast.Expr) for each in before) and not calls


class _Script:
    def __init__(self, root: Path) -> None:
        self.library = Library(root)
        self.globals: Names = ChainMap({"__name__": "__main__", "__file__": str(self.library.root / "setup.py")})
        self.calls: list[dict[Any, Any]] = []
        self.steps = self.depth = 0
        self.peeks = 0
        """The number of `_peek` calls in progress. While it is above 0, the interpreter must not modify any value."""
        self.doubts = 0
        """Counts the imports and the code that could not be interpreted so far.

        Any of them might raise, so a ``try`` statement compares this count before and after its body.
        """

    def block(self, statements: list[ast.stmt], names: Names) -> None:
        for statement in statements:
            try:
                self._statement(statement, names)
            except Unsure:
                self._skip([statement], names)

    def _statement(self, node: ast.stmt, names: Names) -> None:
        match node:
            case ast.Expr(value):
                self.value(value, names)
            case ast.Assign(targets, value):
                result = self.value(value, names)
                for target in targets:
                    self._assign(target, result, names)
            case ast.AnnAssign(target, _, value) if value is not None:
                self._assign(target, self.value(value, names), names)
            case ast.AugAssign(target, sign, value):
                old, new = self.value(target, names), self.value(value, names)
                if isinstance(old, list) and isinstance(sign, ast.Add):
                    self.library.call_method(old, "extend", [new], {})
                else:
                    self._assign(target, self._operation(sign, old, new), names)
            case ast.If(test, body, orelse):
                self.block(body if self._truth(test, names) else orelse, names)
            case ast.For(target, items, body, []):
                self._loop(target, self._items(items, names), body, names)
            case ast.With(items, body):
                for item in items:
                    entered = self.value(item.context_expr, names)
                    if item.optional_vars:
                        self._assign(item.optional_vars, entered, names)
                self.block(body, names)
            case ast.Try(body, handlers, orelse, finalbody):
                doubts = self.doubts
                self.block(body, names)
                if self.doubts == doubts or not handlers:
                    self.block(orelse, names)
                else:  # The try body might have raised partway, so we cannot tell which statements ran.
                    self._skip([*body, *handlers, *orelse], names)
                self.block(finalbody, names)
            case ast.FunctionDef(name, decorator_list=[]):
                names[name] = Function(node, names)
            case ast.Import(aliases):
                self.doubts += 1
                for alias in aliases:
                    top = alias.name.partition(".")[0]
                    names[alias.asname or top] = Imported(alias.name if alias.asname else top)
            case ast.ImportFrom(module, aliases):
                self.doubts += 1
                names.update({alias.asname or alias.name: Imported(f"{module}.{alias.name}") for alias in aliases})
            case ast.Return(value):
                raise _Jump(ast.Return, value and self.value(value, names))
            case ast.Break() | ast.Continue():
                raise _Jump(type(node), None)
            case ast.Pass() | ast.Assert():
                pass
            case _:
                raise Unsure

    def _loop(self, target: ast.expr, items: list[Any], body: list[ast.stmt], names: Names) -> None:
        for item in items:
            self._assign(target, item, names)
            try:
                self.block(body, names)
            except _Jump as jump:
                if jump.args[0] is ast.Return:
                    raise
                if jump.args[0] is ast.Break:
                    return

    def _assign(self, target: ast.expr, value: Any, names: Names) -> None:
        match target:
            case ast.Name(name):
                names[name] = value
            case ast.Tuple(parts) | ast.List(parts) if isinstance(value, list | tuple) and len(value) == len(parts):
                for part, item in zip(parts, value, strict=True):
                    self._assign(part, item, names)
            case ast.Subscript(owner, key) if isinstance(table := self.value(owner, names), dict):
                checked(operator.setitem, table, known(self.value(key, names)), value)
            case _:
                raise Unsure

    def _skip(self, nodes: list[Any], names: Names) -> None:
        """Skip ``nodes``, code that may run any number of times, and mark every value that it may change as unknown."""
        self.doubts += 1
        if not self.peeks:
            for call, scope in Skipper(self._peek).skip(nodes, names):
                if self._is_setup(call, scope):
                    self.calls.append(self._keywords(call, scope))
            # If the skipped code has a return, break or continue, it is unknown whether the code after it runs. So the
            # function or loop around it must be skipped too.
            for kinds, boundaries in ((ast.Return, ()), ((ast.Break, ast.Continue), (ast.For, ast.While))):
                inside = (part for node in nodes for part in _parts(node, ast.FunctionDef, *boundaries))
                if any(isinstance(part, kinds) for part in inside):
                    raise Unsure

    def _peek(self, node: ast.expr, names: Names) -> Any:
        """Evaluate an expression if doing so has no side effects. Otherwise return `Unknown`."""
        for part in ast.walk(node):
            if isinstance(part, ast.Call) and not _only_computes(names.get(getattr(part.func, "id", ""))):
                return Unknown()
            if isinstance(part, ast.NamedExpr):
                return Unknown()
        self.peeks += 1
        try:
            return self.value(node, names)
        finally:
            self.peeks -= 1

    def _count(self, steps: int) -> None:
        self.steps += steps
        if self.steps > _MAX_STEPS:
            raise _TooLong

    def _truth(self, node: ast.expr, names: Names) -> bool:
        return _is_true(self.value(node, names))

    def _items(self, node: ast.expr, names: Names) -> list[Any]:
        items = self.value(node, names)
        if not isinstance(items, list | tuple | set | dict | str | io.StringIO):
            raise Unsure
        listed: list[Any] = checked(list, items)
        if any(isinstance(item, Unknown) for item in listed):
            raise Unsure
        return listed

    def value(self, node: ast.expr, names: Names) -> Any:
        self._count(1)
        try:
            return self._expression(node, names)
        except Unsure:
            self.doubts += 1
            if any(isinstance(part, ast.Call | ast.NamedExpr) for part in ast.walk(node)):
                self._skip([node], names)
            return Unknown()

    def _expression(self, node: ast.expr, names: Names) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return names.get(name, Imported(name))
            case ast.List(parts):
                return self._sequence(parts, names)
            case ast.Tuple(parts):
                return tuple(self._sequence(parts, names))
            case ast.Set(parts):
                return checked(set, self._sequence(parts, names))
            case ast.Dict(keys, values):
                entries = [(key and self.value(key, names), each) for key, each in zip(keys, values, strict=True)]
                return self._table(entries, names)
            case ast.JoinedStr(parts):
                text = ""
                for part in parts:
                    text = self._operation(ast.Add(), text, self.value(part, names))
                return text
            case ast.FormattedValue(value, -1, None):
                return str(known(self.value(value, names)))
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                return self._operation(sign, self.value(left, names), self.value(right, names))
            case ast.UnaryOp(sign, operand):
                return self._operation(sign, self.value(operand, names))
            case ast.BoolOp(sign, [*first, last]):
                for part in first:
                    if bool(result := known(self.value(part, names))) == isinstance(sign, ast.Or):
                        return result
                return self.value(last, names)
            case ast.IfExp(test, body, orelse):
                if isinstance(answer := self.value(test, names), Unknown | Imported):
                    self._skip([body, orelse], names)
                    return Unknown() if self.peeks else Skipper(self._peek).one_of(node, names)
                return self.value(body if _is_true(answer) else orelse, names)
            case ast.NamedExpr(target, value):
                self._assign(target, result := self.value(value, names), names)
                return result
            case ast.Slice(lower, upper, step):
                return slice(*(part and known(self.value(part, names)) for part in (lower, upper, step)))
            case ast.Subscript(owner, key):
                table, index = self.value(owner, names), self.value(key, names)
                known(list(table) if isinstance(table, dict) else table)
                return checked(operator.getitem, table, index)
            case ast.Attribute(owner, name):
                return self._attribute(self.value(owner, names), name)
            case ast.ListComp(item, loops) | ast.GeneratorExp(item, loops):
                return [self.value(item, inner) for inner in self._rounds(loops, names.new_child())]
            case ast.SetComp(item, loops):
                return checked(set, [self.value(item, inner) for inner in self._rounds(loops, names.new_child())])
            case ast.DictComp(key, item, loops):
                rounds = self._rounds(loops, names.new_child())
                return checked(dict, [(self.value(key, inner), self.value(item, inner)) for inner in rounds])
            case ast.Lambda():
                return Function(node, names)
            case ast.Call():
                return self._call(node, names)
        raise Unsure

    def _attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Imported):
            return Imported(f"{owner.name}.{name}")
        if isinstance(owner, Path) and name in PATH_ATTRIBUTES:
            return getattr(owner, name)
        raise Unsure

    def _operation(self, sign: ast.AST, *operands: Any) -> Any:
        if isinstance(sign, ast.Add):
            left, right = operands
            if isinstance(left, str) and isinstance(right, Unknown | Imported):
                return Unknown(left)
            if isinstance(left, Unknown) and left.prefix:
                return left
            if isinstance(left, list) and isinstance(right, list):
                return checked(operator.add, left, right)
        if type(sign) not in _OPERATORS:
            raise Unsure
        return checked(_OPERATORS[type(sign)], *known(operands))

    def _sequence(self, parts: list[ast.expr], names: Names) -> list[Any]:
        items: list[Any] = []
        for part in parts:
            if isinstance(part, ast.Starred):
                self.library.call_method(items, "extend", [self.value(part.value, names)], {})
            else:
                items.append(self.value(part, names))
        return items

    def _table(self, entries: list[tuple[Any, ast.expr]], names: Names) -> dict[Any, Any]:
        """Build a dictionary from pairs of a key and a value's AST node.

        A key of None means ``**value``, as in the AST.
        """
        table: dict[Any, Any] = {}
        for key, node in entries:
            value = self.value(node, names)
            if key is not None:
                checked(operator.setitem, table, Unknown() if isinstance(key, Imported) else key, value)
            else:
                table |= value if isinstance(value, dict) else {Unknown(): Unknown()}
        return table

    def _keywords(self, call: ast.Call, names: Names) -> dict[Any, Any]:
        return self._table([(keyword.arg, keyword.value) for keyword in call.keywords], names)

    def _rounds(self, loops: list[ast.comprehension], names: Names) -> Iterator[Names]:
        """Run the ``for`` and ``if`` clauses of a comprehension, and yield ``names`` with the variables set for each
        item.
        """
        if not loops:
            yield names
            return
        for item in self._items(loops[0].iter, names):
            self._assign(loops[0].target, item, names)
            if all(self._truth(test, names) for test in loops[0].ifs):
                yield from self._rounds(loops[1:], names)

    def _is_setup(self, call: ast.Call, names: Names) -> bool:
        function = self._peek(call.func, names)
        name = function.name.rpartition(".")[2] if isinstance(function, Imported) else callee(call)
        return name == "setup" and not isinstance(function, Function)

    def _call(self, node: ast.Call, names: Names) -> Any:
        if self._is_setup(node, names):
            self.calls.append(self._keywords(node, names))
            return None
        if isinstance(node.func, ast.Attribute):
            owner = self.value(node.func.value, names)
            if not isinstance(owner, Imported):
                arguments, keywords = self._sequence(node.args, names), self._keywords(node, names)
                known(list(keywords))
                return self.library.call_method(owner, node.func.attr, arguments, keywords)
            function = self._attribute(owner, node.func.attr)
        else:
            function = self.value(node.func, names)
        return self._apply(function, self._sequence(node.args, names), self._keywords(node, names))

    def _apply(self, function: Any, arguments: list[Any], keywords: dict[Any, Any]) -> Any:
        known(list(keywords))
        match function, arguments:
            case Function(), _:
                return self._run(function, arguments, keywords)
            case Imported("print"), _:
                return None
            case Imported("dict"), []:
                return keywords
            case Imported("list" | "tuple" | "sorted"), [list(items)] if any(isinstance(i, Unknown) for i in items):
                return list(items)
            case Imported("map"), [each, items]:
                return [self._apply(each, [item], {}) for item in checked(list, known(items))]
            case Imported("filter"), [test, items]:
                items = checked(list, known(items))
                return [item for item in items if (item if test is None else self._apply(test, [item], {}))]
            case Imported(name), _ if name in self.library.functions:
                return checked(self.library.functions[name], *known(arguments), **known(keywords))
        raise Unsure

    def _run(self, function: Function, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        node, signature = function.node, function.node.args
        positional = [each.arg for each in (*signature.posonlyargs, *signature.args)]
        defaults = [
            *zip(reversed(positional), reversed(signature.defaults), strict=False),
            *zip((each.arg for each in signature.kwonlyargs), signature.kw_defaults, strict=True),
        ]
        own = dict.fromkeys(positional, Unknown())
        own |= {name: self.value(default, function.names) for name, default in defaults if default}
        own |= dict(zip(positional, arguments, strict=False)) | keywords
        if signature.vararg:
            own[signature.vararg.arg] = tuple(arguments[len(positional) :])  # type: ignore[assignment]
        unusual = (ast.Yield, ast.YieldFrom, ast.Global, ast.Nonlocal)
        if signature.kwarg or any(isinstance(part, unusual) for part in ast.walk(node)):
            raise Unsure
        if self.depth >= _MAX_CALL_DEPTH:
            raise _TooLong
        names = function.names.new_child(own)
        self.depth += 1
        try:
            if isinstance(node, ast.Lambda):
                return self.value(node.body, names)
            self.block(node.body, names)
        except _Jump as jump:
            return jump.args[1]
        finally:
            self.depth -= 1
        return None
