"""Finds the side effects and reassigned variables that make a version check unsafe to delete.

To decide which code a release runs, it is enough to know the intended result of a version check. To delete the check,
that result must hold whatever else the program does, and the check must have no side effect. A *strict* evaluation
verifies both with the functions here. It is slower, so it runs only on a check to which the ordinary evaluation gave
the same result on every supported release.
"""

import ast
import re
from typing import Any

from .._names.meanings import Foreign, TorchName
from .._names.resolver import Resolver
from .._source.project import lines_with
from .._source.scopes import DEFINITIONS, MUTATING_METHODS, Function, Scope, index_of, last_name, start, statements_in

# The submodules that ``import torch`` loads on every release that has them. Any other submodule may be an attribute of
# its package only after something imports it.
LOADED_WITH_TORCH = frozenset(
    f"torch.{name}"
    for name in (
        "accelerator", "amp", "ao", "backends", "backends.cuda", "backends.mps", "compiler", "cpu", "cpu.amp", "cuda",
        "cuda.amp", "fft", "jit", "library", "linalg", "mps", "mtia", "nested", "nn", "nn.utils.parametrizations",
        "nn.utils.parametrize", "profiler", "sparse", "special", "xpu",
    )
)  # fmt: skip
_ONLY_ASKS = re.compile(
    r"isinstance|issubclass|hasattr|getattr|callable|len|type|str|os\.getenv|os\.environ\.get|platform\.\w+"
    r"|torch\.(\w+\.)*(is_available|is_built|is_tensor|is_grad_enabled|is_scripting|is_tracing|is_compiling)"
)
_KEEPS_THE_FUNCTION = {
    "cache", "lru_cache", "staticmethod", "classmethod", "property", "cached_property", "assume_constant_result",
}  # fmt: skip


def is_rebound_unseen(scope: Scope, name: str, position: tuple[int, int] | None) -> bool:
    """Return whether the variable `name` may get a value that running its assignments once, in order, would miss.

    That can happen in a loop or a ``try``, or through ``global``, ``del`` or ``:=``, for example.
    """
    definitions = scope.definitions(name)
    if len(definitions) + (name in scope.parameters) > 1:
        if position is None and isinstance(scope.node, Function):  # An inner function may run between two assignments.
            return True
        for node in statements_in(scope.binders[name]) if position else ():
            jumps = isinstance(node, (ast.For, ast.AsyncFor, ast.While)) or hasattr(node, "handlers")
            if jumps and name in scope.names_bound_in[node] and position and index_of([node], position) is not None:
                return True
    key = (is_rebound_unseen, scope, name)
    if key not in scope.module.cache:
        within = None if isinstance(scope.node, ast.Module) else scope.node
        scope.module.cache[key] = any(_rebinds(node, name, scope) for node in scope.module.nodes_near(name, within))
    return bool(scope.module.cache[key])


def _rebinds(node: ast.stmt | ast.expr, name: str, scope: Scope) -> bool:
    if isinstance(node, (ast.Global, ast.Nonlocal)):
        return name in node.names
    if isinstance(node, ast.NamedExpr):
        names = [node.target.id]
    elif isinstance(node, ast.Delete):
        names = list(map(last_name, node.targets))
    elif isinstance(node, ast.Match):
        names = [getattr(part, "name", "") for case in node.cases for part in ast.walk(case.pattern)]
    else:
        names = [handler.name for handler in getattr(node, "handlers", ())]
    return name in names and scope.module.scope_at(start(node)) is scope


def may_be_replaced(scope: Scope, name: str, value: Any, resolver: Resolver) -> bool:
    """Return whether code outside `scope` may change its variable or function `name`, which holds `value`."""
    if "." in name or isinstance(scope.node, ast.ClassDef):
        return True
    if isinstance(value, (list, dict)):
        holds_flags = any(isinstance(item, bool) for item in (value.values() if isinstance(value, dict) else value))
        return holds_flags or (not scope.parent and _is_changed_anywhere(name, resolver))
    if scope.parent or not (isinstance(value, bool) or any(isinstance(n, Function) for n in scope.definitions(name))):
        return False
    body, binders = scope.node.body, scope.binders[name]
    is_starred_over = any(start(node) > start(binders[0]) for node in scope.binders.get("*", ()))
    if is_starred_over or re.search(r"globals\(\)(\[.*\] *=[^=]|\.update)", scope.module.text.source):
        return True
    between = body[body.index(binders[0]) : body.index(binders[-1])]
    if any(
        node not in binders and not isinstance(node, (*DEFINITIONS, ast.Import, ast.ImportFrom)) for node in between
    ):
        return True
    return is_assigned_anywhere(name, resolver)


def _is_changed_anywhere(container: str, resolver: Resolver) -> bool:
    """Return whether any file of the project modifies the items of a list or dict named `container`."""
    methods = "|".join(sorted(MUTATING_METHODS))
    change = re.compile(
        rf"\b{container}(?:\[.*\] *[-+|]?=[^=]|\.(?:{methods})\()|\b(?:del |setitem\(|patch\.dict\()".encode()
    )
    contents = map(resolver.project.content, resolver.project.mentioning(container))
    return any(change.search(line) for content in contents for line in lines_with(content, container))


def is_assigned_anywhere(name: str, resolver: Resolver) -> bool:
    """Return whether the project assigns or patches an attribute called `name`, on any object."""
    assigns = re.compile(rb"\.%b *=[^=]" % re.escape(name.encode()))
    return resolver.project.has_match(assigns, name) or is_patched_anywhere(name, resolver)


def is_patched_anywhere(name: str, resolver: Resolver) -> bool:
    """Return whether the project replaces an attribute called `name` through ``mock.patch`` or ``setattr``."""
    patches = re.compile(rb"""(?:patch|patch\.object|setattr)\([^()]{0,200}[."']%b["']""" % re.escape(name.encode()))
    return resolver.project.has_match(patches, name)


def statement_acts(node: ast.stmt, scope: Scope) -> bool:
    """Return whether the statement `node` may have a side effect. Logging a debug message does not count."""
    match node:
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr="append" | "extend"))):
            made = [getattr(each, "value", None) for each in scope.definitions(name) if not isinstance(each, ast.Expr)]
            is_new = (
                isinstance(each, (ast.List, ast.ListComp, ast.BinOp))
                or isinstance(getattr(each, "slice", None), ast.Slice)
                or last_name(getattr(each, "func", None)) == "list"
                for each in made
            )
            return not (made and all(is_new)) or name in scope.parameters
    if isinstance(node, ast.Expr):
        return not isinstance(node.value, ast.Constant) and last_name(getattr(node.value, "func", None)) != "debug"
    targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
    stores = (part for target in targets if target for part in ast.walk(target))
    return isinstance(node, (ast.Global, ast.Nonlocal, ast.With, ast.While, ast.Match)) or any(
        isinstance(part, (ast.Attribute, ast.Subscript)) for part in stores
    )


def needs_torch(node: ast.stmt) -> bool:
    """Return whether `node` imports torch or reads its package metadata, and so fails if torch is not installed."""
    parts = list(ast.walk(node))
    names = (getattr(part, field, None) for part in parts for field in ("name", "module", "value"))
    return any(isinstance(name, str) and name.partition(".")[0] == "torch" for name in names)


def call_acts(function: Any) -> bool:
    """Return whether a call of `function`, which cannot be evaluated, may have side effects."""
    if isinstance(function, (TorchName, Foreign)):
        return not _ONLY_ASKS.fullmatch(function.name if isinstance(function, Foreign) else ".".join(function.name))
    return True


def is_wrapped(function: Scope, resolver: Resolver) -> bool:
    """Return whether a call of `function` may give something other than what its body returns.

    That is the case for generators, async functions and most decorated functions.
    """
    node = function.node
    if not isinstance(node, ast.FunctionDef) or function.parent is None:
        return True
    for decorator in node.decorator_list:
        own = resolver.functions(resolver.expression(decorator, function.parent))
        if not (
            last_name(getattr(decorator, "func", decorator)) in _KEEPS_THE_FUNCTION
            or (own and all(map(_returns_its_argument, own)))
        ):
            return True
    return any(isinstance(part, (ast.Yield, ast.YieldFrom)) for part in ast.walk(node))


def _returns_its_argument(function: Scope) -> bool:
    returns = [node.value for node in statements_in(function.node.body) if isinstance(node, ast.Return)]
    first = next(iter(function.parameters), "")
    return bool(returns) and first not in function.binders and all(last_name(value) == first for value in returns)
