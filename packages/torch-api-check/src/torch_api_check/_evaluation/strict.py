"""Finding the side effects and the changing variables that make a version check unsafe to delete.

To decide which code to check, it is enough to know what a guard is meant to give. To delete code, the answer must hold
whatever else the program does, and evaluating the guard must have no other effect. A *strict* evaluation looks for both
with the functions here. It is slower, so it runs only on a check that the ordinary evaluation has found dead.
"""

import ast
import re
from typing import Any

from .._names.meanings import Foreign, TorchName
from .._names.resolver import Resolver
from .._source.project import lines_with
from .._source.scopes import DEFINITIONS, MUTATING_METHODS, Function, Scope, index_of, last_name, start, statements_in

#: The modules that ``import torch`` loads wherever they exist. Any other is there only once something imports it.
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
    """Whether a variable may get a value in a way that running its assignments once, from the top, does not show."""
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
    """Whether other code may change a flag or a helper, although nothing in its own scope does."""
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
    """Whether the project changes the items of a list or dict of this name."""
    methods = "|".join(sorted(MUTATING_METHODS))
    change = re.compile(
        rf"\b{container}(?:\[.*\] *[-+|]?=[^=]|\.(?:{methods})\()|\b(?:del |setitem\(|patch\.dict\()".encode()
    )
    contents = map(resolver.project.content, resolver.project.mentioning(container))
    return any(change.search(line) for content in contents for line in lines_with(content, container))


def is_assigned_anywhere(name: str, resolver: Resolver) -> bool:
    """Whether the project sets or patches an attribute of this name, on whichever object."""
    assigns = re.compile(rb"\.%b *=[^=]" % re.escape(name.encode()))
    return resolver.project.has_match(assigns, name) or is_patched_anywhere(name, resolver)


def is_patched_anywhere(name: str, resolver: Resolver) -> bool:
    """Whether the project replaces an attribute of this name through ``mock.patch`` or ``setattr``."""
    patches = re.compile(rb"""(?:patch|patch\.object|setattr)\([^()]{0,200}[."']%b["']""" % re.escape(name.encode()))
    return resolver.project.has_match(patches, name)


def statement_acts(node: ast.stmt, scope: Scope) -> bool:
    """Whether a statement of a helper does more than work out the helper's answer. A debug message does not count."""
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
    """Whether a statement imports torch or asks for its distribution, and so fails where that is not installed."""
    parts = list(ast.walk(node))
    names = (getattr(part, field, None) for part in parts for field in ("name", "module", "value"))
    return any(isinstance(name, str) and name.partition(".")[0] == "torch" for name in names)


def call_acts(function: Any) -> bool:
    """Whether a call that cannot be followed may do more than give an answer."""
    if isinstance(function, (TorchName, Foreign)):
        return not _ONLY_ASKS.fullmatch(function.name if isinstance(function, Foreign) else ".".join(function.name))
    return True


def is_wrapped(function: Scope, resolver: Resolver) -> bool:
    """Whether calling a function may give something other than what its body returns."""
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
