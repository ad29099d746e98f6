"""Finds the keywords that a call passes with ``**``, where the source spells them out."""

import ast
from collections.abc import Iterator
from typing import cast

from .._source.scopes import Function, Module, Scope, last_name, start

Key = tuple[str, ast.expr]
"""A keyword, and a node that runs only if the keyword is passed."""


def unpacked_keywords(call: ast.Call, module: Module) -> Iterator[Key]:
    """Yield the keywords in ``**{"a": 1}``, ``**dict(a=1)``, or a local dictionary that only `call` receives."""
    for keyword in call.keywords:
        if keyword.arg is None:
            value = keyword.value
            yield from _of_variable(value, module) if isinstance(value, ast.Name) else _written_in(value)


def _written_in(node: ast.expr) -> Iterator[Key]:
    if isinstance(node, ast.IfExp):
        yield from (*_written_in(node.body), *_written_in(node.orelse))
    elif isinstance(node, ast.Dict):
        for key, value in zip(node.keys, node.values, strict=True):
            yield from _text(key) if key else _written_in(value)
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "dict":
        yield from _passed_to(node)


def _text(key: ast.expr) -> list[Key]:
    return [(key.value, key)] if isinstance(key, ast.Constant) and isinstance(key.value, str) else []


def _passed_to(call: ast.Call) -> Iterator[Key]:
    for argument in call.args:
        yield from _written_in(argument)
    for keyword in call.keywords:
        yield from [(keyword.arg, keyword.value)] if keyword.arg else _written_in(keyword.value)


def _of_variable(read: ast.Name, module: Module) -> list[Key]:
    """Return the keywords that the function stores in the variable `read`.

    The result is empty if anything may remove a keyword again, such as a second assignment or a call of ``pop``.
    """
    scope = module.scope_at(start(read))
    if not isinstance(scope.node, Function):
        return []
    if (key := (_stored_in, scope, read.id)) not in module.cache:
        module.cache[key] = _stored_in(read.id, scope)
    keys, others = module.cache[key]
    return [each for each in keys if start(each[1]) < start(read)] if others == {read} else []


def _stored_in(variable: str, scope: Scope) -> tuple[list[Key], set[ast.AST]]:
    """Return the keywords that a function stores in its dictionary `variable`, and the other mentions of `variable`."""
    keys: list[Key] = []
    others: set[ast.AST] = {
        node for node in scope.module.nodes_near(variable, cast(Function, scope.node)) if last_name(node) == variable
    }
    assignments = int(variable in scope.parameters)
    for statement in scope.definitions(variable):
        match statement:
            case (
                ast.Assign(targets=[ast.Name() as name], value=value)
                | ast.AnnAssign(target=ast.Name() as name, value=ast.expr() as value)
            ):
                assignments += 1
                found = list(_written_in(value))
            case ast.Assign(targets=[ast.Subscript(value=ast.Name() as name, slice=key)]):
                found = _text(key)
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name() as name, attr="update")) as update):
                found = list(_passed_to(update))
            case _:
                return [], others
        others.discard(name)
        keys += found
    return keys if assignments == 1 else [], others
