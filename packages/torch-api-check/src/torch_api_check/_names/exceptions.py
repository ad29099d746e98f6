"""Finds which exceptions an ``except`` clause or a context manager catches."""

import ast

from .._source.scopes import Scope, last_name
from .meanings import Foreign, Variable
from .resolver import Resolver

Caught = frozenset[str]
"""The names of the exception classes that are caught."""

CATCH_ALL = frozenset({"Exception", "BaseException"})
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


def caught_in(manager: ast.expr, scope: Scope, resolver: Resolver) -> Caught:
    """Return the exceptions that `manager` catches, such as ``suppress(AttributeError)`` or ``pytest.raises(...)``."""
    if isinstance(manager, ast.Call):
        callee = resolver.expression(manager.func, scope)
        is_known = callee in (Foreign("contextlib.suppress"), Foreign("pytest.raises"))
        if is_known or last_name(manager.func) in ("assertRaises", "assertRaisesRegex"):
            return caught_by(ast.Tuple(manager.args), scope, resolver)
    return frozenset()
