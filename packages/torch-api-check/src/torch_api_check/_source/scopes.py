"""Parsed modules and their scopes, with queries for where a name is bound and which scope a position is in."""

import ast
import bisect
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from .text import Text, parse

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_WORD = re.compile(r"\w+")
_ASSIGNS = re.compile(r"[^=(]*(?<![!<>])=(?!=)")
MUTATING_METHODS = {"append", "add", "extend", "update", "insert", "remove", "discard", "pop", "setdefault", "clear"}


def blocks(statement: ast.stmt) -> Iterator[list[ast.stmt]]:
    """Yield each block directly inside the compound `statement`, such as the two branches of an ``if``."""
    if hasattr(statement, "body"):
        yield statement.body
        yield from (handler.body for handler in getattr(statement, "handlers", ()))
        yield from filter(None, (getattr(statement, "orelse", []), getattr(statement, "finalbody", [])))
    elif isinstance(statement, ast.Match):
        yield from (case.body for case in statement.cases)


def last_name(node: ast.AST | None) -> str:
    """Return ``"c"`` for the expression ``c`` or ``a.b.c``, and "" for any other kind of node."""
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def may_switch(call: ast.AST, option: str, *, default: bool) -> bool:
    """Return whether `call` passes the keyword `option`, with anything but the literal value `default`."""
    values = (keyword.value for keyword in getattr(call, "keywords", ()) if keyword.arg == option)
    return any(not isinstance(value, ast.Constant) or bool(value.value) != default for value in values)


def decorator_names(node: ast.AST) -> set[str]:
    return set(map(last_name, getattr(node, "decorator_list", ())))


def is_main_test(test: ast.expr) -> bool:
    match test:
        case ast.Compare(left=ast.Name(id="__name__"), ops=[ast.Eq()], comparators=[ast.Constant(value="__main__")]):
            return True
    return False


def implied(test: ast.expr, holds: bool) -> Iterator[tuple[ast.expr, bool]]:
    """Yield the conditions, each with its truth value, that must hold if `test` evaluates to `holds`.

    For example, if ``a and not b`` is true, this yields ``(a, True)`` and ``(b, False)``.
    """
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from implied(test.operand, not holds)
    elif isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) == holds:
        for operand in test.values:
            yield from implied(operand, holds)
    else:
        yield test, holds


def start(node: ast.stmt | ast.expr) -> tuple[int, int]:
    """Return the line and column at which `node` begins, including the decorators of a function or class."""
    decorators = getattr(node, "decorator_list", None)
    return (decorators[0].lineno, 0) if decorators else (node.lineno, node.col_offset)


def index_of(body: Sequence[ast.stmt], position: tuple[int, int]) -> int | None:
    """Return the index of the statement in `body` that contains `position`, or None."""
    index = bisect.bisect_right(body, position, key=start) - 1
    if index >= 0 and position < (body[index].end_lineno or 0, body[index].end_col_offset or 0):
        return index
    return None


def variable_name(node: ast.AST) -> str | None:
    """Return ``"x"`` for the variable ``x``, ``"x.y"`` for the attribute ``x.y``, and None for any other node."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        return f"{node.value.id}.{node.attr}"
    return None


def statements_in(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield the statements in `body` at any depth, without entering nested functions or classes."""
    pending = list(reversed(body))
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, DEFINITIONS):
            pending += reversed([inner for block in blocks(node) for inner in block])


def target_names(target: ast.AST | None) -> Iterator[str]:
    if isinstance(target, (ast.Tuple, ast.List)):
        for element in target.elts:
            yield from target_names(element)
    elif isinstance(target, (ast.Starred, ast.Subscript)):
        yield from target_names(target.value)
    elif target is not None and (name := variable_name(target)):
        yield name


def own_bindings(node: ast.stmt) -> Iterator[str]:
    """Yield the names that the statement `node` itself binds or mutates, ignoring the statements nested in it."""
    if isinstance(node, ast.Assign):
        for target in node.targets:
            yield from target_names(target)
    elif isinstance(node, DEFINITIONS):
        yield node.name
    elif isinstance(node, (ast.Import, ast.ImportFrom)):
        yield from (alias.asname or alias.name.partition(".")[0] for alias in node.names)
    elif isinstance(node, (ast.AugAssign, ast.For, ast.AsyncFor)) or (isinstance(node, ast.AnnAssign) and node.value):
        yield from target_names(node.target)
    elif isinstance(node, (ast.With, ast.AsyncWith)):
        for item in node.items:
            yield from target_names(item.optional_vars)
    elif isinstance(node, ast.If):
        yield from (
            part.target.id for part in (node.test, *ast.iter_child_nodes(node.test)) if isinstance(part, ast.NamedExpr)
        )
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        method = node.value.func
        if isinstance(method, ast.Attribute) and method.attr in MUTATING_METHODS:
            yield from target_names(method.value)


def is_shadowed(name: str, around: Sequence[ast.AST]) -> bool:
    """Return whether a lambda or comprehension among the nodes `around` has its own variable called `name`."""
    for node in around:
        targets = [node.args] if isinstance(node, ast.Lambda) else [g.target for g in getattr(node, "generators", ())]
        for part in (part for target in targets for part in ast.walk(target)):
            if name in (getattr(part, "arg", None), getattr(part, "id", None)):
                return True
    return False


class Scope:
    """The body of a module, class or function."""

    def __init__(self, module: "Module", node: ast.Module | Definition, parent: "Scope | None") -> None:
        self.module, self.node, self.parent = module, node, parent
        self._children: dict[ast.AST, Scope] = {}
        self.names_bound_in: dict[ast.stmt, set[str]] = {}
        """Maps each statement at any depth to the names that it or its nested statements bind. `binders` fills it."""

    def child(self, node: Definition) -> "Scope":
        if node not in self._children:
            self._children[node] = Scope(self.module, node, self)
        return self._children[node]

    @cached_property
    def binders(self) -> dict[str, list[ast.stmt]]:
        """Maps each name to the top-level statements of this scope that bind it, directly or in a nested block."""

        def bound_in(statement: ast.stmt) -> set[str]:
            names = set(own_bindings(statement))
            if not isinstance(statement, DEFINITIONS):
                for block in blocks(statement):
                    for inner in block:
                        names |= bound_in(inner)
            self.names_bound_in[statement] = names
            return names

        found: dict[str, list[ast.stmt]] = {}
        for statement in self.node.body:
            for name in bound_in(statement):
                found.setdefault(name, []).append(statement)
        return found

    @cached_property
    def parameters(self) -> dict[str, ast.expr | None]:
        """The function's parameters in order, each with its default or None. Empty for a module or a class."""
        if not isinstance(self.node, Function):
            return {}
        given = self.node.args
        positional = given.posonlyargs + given.args
        defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults + given.kw_defaults
        found = {
            argument.arg: default for argument, default in zip(positional + given.kwonlyargs, defaults, strict=True)
        }
        return found | {argument.arg: None for argument in (given.vararg, given.kwarg) if argument}

    @property
    def enclosing(self) -> "Scope | None":
        """The next scope that Python searches for a name that this scope does not bind. Class bodies are skipped."""
        scope = self.parent
        while scope and isinstance(scope.node, ast.ClassDef):
            scope = scope.parent
        return scope

    def release(self) -> None:
        for child in self._children.values():
            child.release()
        vars(self).clear()

    def functions(self) -> Iterator["Scope"]:
        return (self.child(node) for node in self.node.body if isinstance(node, Function))

    @cached_property
    def is_private(self) -> bool:
        """True if this function or class is private by convention, so that only the project's own code uses it."""
        name = getattr(self.node, "name", "")
        if self.parent is None or (name.startswith("__") and name.endswith("__")):
            return False
        in_private_module = self.parent.parent is None and bool(re.match("_[^_]", self.module.path.name))
        return name.startswith("_") or in_private_module or isinstance(self.parent.node, Function)

    @cached_property
    def receiver(self) -> str | None:
        """The name of a method's first parameter, usually ``self``. None for a static method or a non-method."""
        in_class = self.parent is not None and isinstance(self.parent.node, ast.ClassDef)
        return (
            next(iter(self.parameters), None) if in_class and "staticmethod" not in decorator_names(self.node) else None
        )

    @cached_property
    def setters(self) -> dict[str, list["Scope"]]:
        """Maps each attribute to the methods of this class that assign it on ``self`` or ``cls``."""
        found: dict[str, list[Scope]] = {}
        for method in self.functions():
            for owner, _, attribute in (name.partition(".") for name in method.binders):
                if attribute and owner == method.receiver:
                    found.setdefault(attribute, []).append(method)
        return found

    @cached_property
    def _leaves(self) -> dict[str, list[ast.stmt]]:
        found: dict[str, list[ast.stmt]] = {}
        for statement in statements_in(self.node.body):
            for name in own_bindings(statement):
                found.setdefault(name, []).append(statement)
        return found

    def definitions(self, name: str) -> list[ast.stmt]:
        """Return the statements at any depth that directly bind `name`. `binders` gives the top-level ones instead."""
        return self._leaves.get(name, [])

    def holder(self, name: str) -> "Scope | None":
        """Return the scope that defines the variable `name` as seen from here. None for a builtin or ``import *``."""
        scope: Scope | None = self
        while scope and name not in scope.parameters and name not in scope.binders:
            scope = scope.enclosing
        return scope


class Module:
    """One parsed file."""

    def __init__(self, path: Path, text: Text) -> None:
        self.path, self.text = path, text
        self.scope = Scope(self, parse(text.source), None)
        self._calls: dict[str, list[tuple[ast.Call, Scope]]] = {}
        self.cache: dict[object, Any] = {}
        """A cache for other parts of the checker. It lives here so that it is freed together with the module."""

    def release(self) -> None:
        """Break this module's reference cycles, so that its syntax tree is freed without the garbage collector."""
        self.scope.release()
        vars(self).clear()

    def source_of(self, node: ast.expr) -> str:
        """Return the source text of the expression `node`, joined into one line."""
        text, last = self.text, node.end_lineno or node.lineno
        first, end = text.character(node.lineno, node.col_offset), text.character(last, node.end_col_offset or 0)
        if last == node.lineno:
            return text.lines[last - 1][first:end]
        lines = [text.lines[node.lineno - 1][first:], *text.lines[node.lineno : last - 1], text.lines[last - 1][:end]]
        return " ".join(line.strip() for line in lines)

    def scope_at(self, position: tuple[int, int]) -> Scope:
        """Return the innermost scope whose body contains `position`, a line and a column."""
        scope, body = self.scope, self.scope.node.body
        while (index := index_of(body, position)) is not None:
            statement = body[index]
            body = next((block for block in blocks(statement) if index_of(block, position) is not None), [])
            if body and isinstance(statement, DEFINITIONS):
                scope = scope.child(statement)
        return scope

    def statement_at(self, position: tuple[int, int]) -> ast.stmt | None:
        """Return the innermost statement that contains `position`, a line and a column."""
        statement, body = None, self.scope.node.body
        while (index := index_of(body, position)) is not None:
            statement = body[index]
            body = next((block for block in blocks(statement) if index_of(block, position) is not None), [])
        return statement

    def _lines_with(self, word: str) -> list[int]:
        if ("lines", word) not in self.cache:
            self.cache["lines", word] = self._find_lines(word)
        numbers: list[int] = self.cache["lines", word]
        return numbers

    def _find_lines(self, word: str) -> list[int]:
        source, numbers, line, done = self.text.source, [], 1, 0
        position = source.find(word) if word else -1
        while position >= 0:
            line, done, end = line + source.count("\n", done, position), position, position + len(word)
            if not _WORD.search(source[position - 1 : position] + source[end : end + 1]):
                numbers.append(line)
            position = source.find(word, end)
        return numbers

    def nodes_near(self, word: str, within: ast.stmt | None = None) -> Sequence[ast.stmt | ast.expr]:
        """Return the statements and expressions that span a line containing `word`, optionally only in `within`.

        This is faster than walking the whole syntax tree.
        """
        if ("near", word, within) not in self.cache:
            self.cache["near", word, within] = list(self._find_near(self._lines_with(word), within))
        found: list[ast.stmt | ast.expr] = self.cache["near", word, within]
        return found

    def _find_near(self, numbers: list[int], within: ast.stmt | None) -> Iterator[ast.stmt | ast.expr]:
        if not numbers:
            return
        top = [within] if within else self.scope.node.body
        indices = {bisect.bisect_left(top, number, key=lambda node: node.end_lineno or 0) for number in numbers}
        pending: list[ast.AST] = [top[index] for index in sorted(indices) if index < len(top)]
        while pending:
            node = pending.pop()
            if isinstance(node, (ast.stmt, ast.expr)):
                index = bisect.bisect_left(numbers, start(node)[0] if isinstance(node, DEFINITIONS) else node.lineno)
                if index == len(numbers) or numbers[index] > (node.end_lineno or 0):
                    continue
                yield node
            pending += ast.iter_child_nodes(node)

    def writers_of(self, attribute: str) -> list[tuple[Scope, str]]:
        """Return the scopes that set `attribute` on any object or class, each with the target, such as ``self.x``."""
        key = ("writers", attribute)
        if key not in self.cache:
            # Most lines only read the attribute. Skip those on which no `=` follows it.
            after = (
                (number, self.text.lines[number - 1].partition(attribute)[2]) for number in self._lines_with(attribute)
            )
            numbers = [number for number, rest in after if _ASSIGNS.match(rest)]
            nodes = (node for node in self._find_near(numbers, None) if last_name(node) == attribute)
            stores = (node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store))
            found = ((self.scope_at(start(node)), variable_name(node)) for node in stores)
            self.cache[key] = [
                (scope, name)
                for scope, name in dict.fromkeys(found)
                if name and ("." in name or isinstance(scope.node, ast.ClassDef))
            ]
        writers: list[tuple[Scope, str]] = self.cache[key]
        return writers

    def calls_of(self, name: str) -> list[tuple[ast.Call, Scope]]:
        """Return this module's calls of any function or method called `name`, each with the scope that it is in."""
        if name not in self._calls:
            calls = (node for node in self.nodes_near(name) if isinstance(node, ast.Call))
            self._calls[name] = [(call, self.scope_at(start(call))) for call in calls if last_name(call.func) == name]
        return self._calls[name]

    def may_export(self, name: str) -> bool:
        """Return whether ``import *`` from this module may bring its variable `name`."""
        if "__all__" not in self.scope.binders:
            return not name.startswith("_")
        return self._exported is None or name in self._exported

    @cached_property
    def _exported(self) -> set[object] | None:
        """The names in ``__all__``. None if the list is computed, or may be filled by a decorator."""
        names: set[object] = set()
        definitions = self.scope.definitions("__all__")
        for node in definitions:
            items = getattr(getattr(node, "value", None), "elts", None)
            if items is None or not all(isinstance(item, ast.Constant) for item in items):
                return None
            names.update(item.value for item in items)
        return names if names and len(self._lines_with("__all__")) == len(definitions) else None

    @cached_property
    def reassigned_globals(self) -> dict[str, list[Scope]]:
        """Maps each name in a ``global`` statement to the top-level functions that declare it."""
        found: dict[str, list[Scope]] = {}
        if "global " in self.text.source:
            for function in self.scope.functions():
                for node in function.node.body:
                    for name in node.names if isinstance(node, ast.Global) else ():
                        found.setdefault(name, []).append(function)
        return found
