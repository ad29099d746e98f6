"""Finds which exceptions an ``except`` clause or a context manager catches, and whether it may be a test of torch."""

import ast

from .._source.scopes import Function, Scope, blocks, last_name, statements_in
from .meanings import Foreign, Variable
from .resolver import Resolver

Caught = frozenset[str]
"""The names of the exception classes that are caught."""

CATCH_ALL = frozenset({"Exception", "BaseException"})
_MAX_TRIED = 2
"""A ``try`` with ``except Exception`` counts as a test of torch if at most this many statements compute anything."""
_MAY_FAIL = (ast.Call, ast.Subscript, ast.BinOp, ast.Yield, ast.YieldFrom, ast.Await)
_PARENTS = {
    "ModuleNotFoundError": "ImportError",
    "InvalidVersion": "ValueError",
    "KeyError": "LookupError",
    "IndexError": "LookupError",
}


def caught_by(types: ast.expr | None, scope: Scope, resolver: Resolver, *, follow: bool = True) -> Caught:
    """Return the exceptions that ``except types`` catches. `types` may be a variable that holds a tuple of classes."""
    if types is None:
        return CATCH_ALL
    if isinstance(types, ast.Tuple):
        return frozenset().union(*(caught_by(each, scope, resolver, follow=follow) for each in types.elts))
    meaning = resolver.expression(types.value if isinstance(types, ast.Starred) else types, scope)
    if isinstance(meaning, Variable) and follow:
        values = [node.value for node in meaning.scope.definitions(meaning.name) if isinstance(node, ast.Assign)]
        return caught_by(ast.Tuple(values), meaning.scope, resolver, follow=False)
    return frozenset({meaning.name.rpartition(".")[2] if isinstance(meaning, Foreign) else last_name(types)})


def singles_out(caught: Caught, exception: str) -> bool:
    """Return whether `caught` names `exception` or its parent class. A catch-all like ``Exception`` does not count."""
    return exception in caught or _PARENTS.get(exception) in caught


def catches(caught: Caught, exception: str) -> bool:
    return singles_out(caught, exception) or not CATCH_ALL.isdisjoint(caught)


def is_probe(caught: Caught) -> bool:
    """Return whether `caught` covers an exception that a missing module, attribute or keyword argument raises."""
    return any(catches(caught, name) for name in ("ModuleNotFoundError", "AttributeError", "TypeError"))


def only_looks_up(node: ast.AST) -> bool:
    """Return whether `node` only looks up names, so that it can fail only if a name is missing."""
    if isinstance(node, Function):  # Its body does not run yet.
        return all(map(only_looks_up, (*node.decorator_list, *node.args.defaults)))
    if isinstance(node, ast.ClassDef):
        return all(map(only_looks_up, (*node.decorator_list, *node.bases, *node.body)))
    return not any(isinstance(part, _MAY_FAIL) for part in ast.walk(node))


def is_aimed(caught: Caught, body: list[ast.stmt]) -> bool:
    """Return whether a handler of `caught` around `body` may have been written to find out if torch has something.

    Programs put ``except Exception`` around long stretches of work to survive any failure, whatever torch's version.
    Such a handler therefore counts only if `body` does little besides looking up names, or ends by recording that it
    worked, as with ``return True``.
    """
    if CATCH_ALL.isdisjoint(caught) or is_probe(caught - CATCH_ALL):
        return is_probe(caught)
    match body[-1]:
        case ast.Return(value=ast.Constant(value=True)) | ast.Assign(value=ast.Constant(value=True)):
            return True
    return sum(not (any(blocks(node)) or only_looks_up(node)) for node in statements_in(body)) <= _MAX_TRIED


def caught_in(manager: ast.expr, scope: Scope, resolver: Resolver) -> Caught:
    """Return the exceptions that `manager` catches, such as ``suppress(AttributeError)`` or ``pytest.raises(...)``."""
    if isinstance(manager, ast.Call):
        callee = resolver.expression(manager.func, scope)
        is_known = callee in (Foreign("contextlib.suppress"), Foreign("pytest.raises"))
        if is_known or last_name(manager.func) in ("assertRaises", "assertRaisesRegex"):
            return caught_by(ast.Tuple(manager.args), scope, resolver)
    return frozenset()
