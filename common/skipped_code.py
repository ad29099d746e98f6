"""Handles the parts of a setup.py that the interpreter in `setup_script` cannot follow.

Every value that such a part could change is marked as unknown.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from .script_values import Function, Names, Unknown, either, nested, perhaps, spoil

# These functions do not modify their arguments.
_READERS = ("print", "len", "sorted", "list", "tuple", "set", "str", "repr", "isinstance", "any", "all", "sum", "setup")
_CHANGING_METHODS = ("append", "extend", "insert", "remove", "pop", "clear", "update", "add")
_READING_METHODS = ("join", "format", "get", "items", "keys", "values", "copy", "info", "debug", "warn", "setup")


def callee(call: ast.Call) -> str:
    return getattr(call.func, "id", None) or getattr(call.func, "attr", "")


def _changes_in_place(node: ast.AST) -> bool:
    return any(
        isinstance(part, ast.AugAssign) or (isinstance(part, ast.Call) and callee(part) in _CHANGING_METHODS)
        for part in ast.walk(node)
    )


class Skipper:
    def __init__(self, peek: Callable[[ast.expr, Names], Any]) -> None:
        """``peek`` evaluates an expression that has no side effects, and returns `Unknown` for any other."""
        self._peek = peek
        self._entered: list[ast.AST] = []
        self._calls: dict[ast.Call, Names] = {}

    def skip(self, nodes: list[Any], names: Names) -> list[tuple[ast.Call, Names]]:
        """Mark as unknown every value in ``names`` that ``nodes`` may change, if that code runs any number of times.

        Return the calls that the code may make, each with the variables that are visible at the call.
        """
        parts = [part for node in nodes for part in ast.walk(node)]
        self._forget_assigned(parts, names)
        for part in parts * 2:  # Make two passes, because inside a loop a later statement can affect an earlier one.
            self._spoil_changed(part, names)
        self._calls |= {part: names for part in parts if isinstance(part, ast.Call)}
        return list(self._calls.items())

    def one_of(self, node: ast.IfExp, names: Names) -> Any:
        """Return a placeholder for the value of ``a if condition else b``, whose condition is not known."""
        value = either([self._unshared(node.body, names), self._unshared(node.orelse, names)])
        self._spoil_shared(node, names)
        return value

    def _unshared(self, node: ast.expr, names: Names) -> Any:
        """Evaluate ``node``, but return `Unknown` if the result is a list that a variable also refers to.

        Such a list could be modified later through that variable.
        """
        value = self._peek(node, names)
        is_shared = isinstance(value, list) and any(value is item for item in nested([*names.values()]))
        return Unknown() if is_shared else value

    def _spoil_shared(self, node: ast.expr, names: Names) -> None:
        """Mark as unknown each existing value that an expression may return or contain.

        The skipped code may keep a reference to such a value, and change it through that reference.
        """
        match node:
            case ast.Name() | ast.Subscript():
                self._spoil(node, names)
            case ast.IfExp(_, body, orelse):
                self._spoil_shared(body, names)
                self._spoil_shared(orelse, names)
            case ast.BoolOp(values=parts) | ast.Tuple(parts) | ast.List(parts) | ast.Dict(values=parts):
                for part in parts:
                    self._spoil_shared(part, names)
            case ast.Call(ast.Attribute(owner, "get" | "values" | "items")):
                self._spoil(owner, names)

    def _forget_assigned(self, parts: list[ast.AST], names: Names) -> None:
        """Give each variable that ``parts`` may assign a placeholder that covers its old value and all possible new
        ones.
        """
        sources = {id(p.targets[0]): p.value for p in parts if isinstance(p, ast.Assign) and len(p.targets) == 1}
        grown = {id(part.target) for part in parts if isinstance(part, ast.AugAssign)}
        assigned: dict[str, list[ast.expr | None]] = {}
        for part in parts:
            if isinstance(part, ast.Name) and not isinstance(part.ctx, ast.Load):
                if not (id(part) in grown and isinstance(names.get(part.id), list)):
                    assigned.setdefault(part.id, []).append(sources.get(id(part)))
            elif isinstance(part, ast.FunctionDef | ast.ClassDef):
                assigned.setdefault(part.name, []).append(None)
            elif isinstance(part, ast.alias) and isinstance(names.get(part.asname or part.name), list | dict | str):
                assigned.setdefault(part.asname or part.name, []).append(None)
            elif isinstance(part, ast.Global | ast.Nonlocal):
                for scope in names.maps:
                    scope.update(dict.fromkeys(part.names, Unknown()))
        old = {name: [names[name]] for name in assigned if name in names.maps[0]}
        names.update(dict.fromkeys(assigned, Unknown()))
        new = {name: [node and self._unshared(node, names) for node in nodes] for name, nodes in assigned.items()}
        names.update({name: self._merged(old.get(name, []), values) for name, values in new.items()})

    @staticmethod
    def _merged(old: list[Any], new: list[Any]) -> Any:
        """Return a placeholder that covers both the ``old`` value (a list of zero or one items) and the ``new`` values.

        If the old value is a list, it is updated in place, because other variables may refer to the same list.
        """
        value = either([*old, *new])
        if old and isinstance(value, list):
            old[0][:] = value
            return old[0]
        spoil(old[:])
        return value

    def _spoil_changed(self, part: ast.AST, names: Names) -> None:
        match part:
            case ast.Call(ast.Attribute(owner, "append"), [item]) if isinstance(self._peek(owner, names), list):
                self._peek(owner, names).extend(perhaps([self._peek(item, names)]))
            case ast.Call(ast.Attribute(owner, "extend"), [items]) | ast.AugAssign(owner, ast.Add(), items) if (
                isinstance(self._peek(owner, names), list)
            ):
                self._peek(owner, names).extend(perhaps(self._peek(items, names)))
            case ast.AugAssign(target) | ast.AnnAssign(target):
                self._spoil(target, names)
                self._store_perhaps(target, Unknown(), names)
            case ast.For(ast.AST(), items, body) if any(_changes_in_place(each) for each in body):
                # The loop body modifies something, and that may be an item of the collection, as in `for each in
                # extras.values(): each.append(...)`. So mark all the items as unknown.
                for each in ast.walk(items):
                    if isinstance(each, ast.Name) and isinstance(held := names.get(each.id), list | tuple | dict):
                        spoil(list(held.values() if isinstance(held, dict) else held))
            case ast.Delete(targets):
                for each in targets:
                    self._store_perhaps(each, Unknown(), names)
            case ast.Assign(targets, value):
                for each in targets:
                    self._store_perhaps(each, self._unshared(value, names), names)
                self._spoil_shared(value, names)
            case ast.Call(function, arguments, keywords):
                if isinstance(own := self._peek(function, names), Function):
                    if own.node not in self._entered:
                        self._skip_function(own)
                elif callee(part) in (_READING_METHODS if isinstance(function, ast.Attribute) else _READERS):
                    return
                receiver = [function.value] if isinstance(function, ast.Attribute) else []
                for each in (*receiver, *arguments, *(keyword.value for keyword in keywords)):
                    self._spoil(each, names)

    def _store_perhaps(self, target: ast.expr, value: Any, names: Names) -> None:
        """If ``target`` is ``table[key]``, record that the skipped code may or may not have assigned ``value`` to
        it.
        """
        if isinstance(target, ast.Tuple | ast.List):
            for each in target.elts:
                self._store_perhaps(each, Unknown(), names)
        elif isinstance(target, ast.Subscript):
            table, key = self._peek(target.value, names), self._peek(target.slice, names)
            if isinstance(table, dict) and isinstance(key, str):
                table[key] = self._merged([table[key]] if key in table else [], [value])
            elif isinstance(table, dict):
                spoil(table)
            else:
                self._spoil(target.value, names)

    def _spoil(self, node: ast.expr, names: Names) -> None:
        """Mark the value of an expression as unknown. For ``table[key]`` with an unknown key, mark all values."""
        value = self._peek(node, names)
        match node:
            case ast.Subscript(owner) | ast.Call(ast.Attribute(owner, "get" | "setdefault")) if isinstance(
                value, Unknown
            ) and isinstance(self._peek(owner, names), dict):
                self._spoil(owner, names)
            case _:
                spoil(value)

    def _skip_function(self, function: Function) -> None:
        node = function.node
        own = {part.arg: Unknown() for part in ast.walk(node.args) if isinstance(part, ast.arg)}
        body = node.body if isinstance(node.body, list) else [node.body]
        self._entered.append(node)
        self.skip(body, function.names.new_child(own))
        self._entered.pop()
