"""Finds the variables that get a torch module from a call, as in ``torch, nn = try_import_torch()``."""

import ast
import itertools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .._data.api import PACKAGES
from .._source.scopes import Function, Scope, last_name, statements_in
from .meanings import Foreign, Meaning, OwnClass, TorchName
from .other_packages import imports_lazily

if TYPE_CHECKING:
    from .resolver import Resolver

IMPORTING_FUNCTIONS = ("import_module", "importorskip", "__import__")
WHOLE_PACKAGES = {TorchName((package,)) for package in PACKAGES}
_RETURN_A_MODULE = {"importlib.import_module", "importlib.util.module_from_spec", "pytest.importorskip", "__import__"}
_TORCH, _NN = TorchName(("torch",)), TorchName(("torch", "nn"))
# Only these modules are followed out of a function. A function that returns a name which some releases lack is likely
# to be a test for that name, so `_evaluation` handles it.
_IN_EVERY_RELEASE = {*WHOLE_PACKAGES, _NN, TorchName(("torch", "nn", "functional"))}
_IMPORTS_TORCH = re.compile(rb"""\s(?:import|from) torch\b|\(["']torch[."']""")


def module_named_in(call: ast.expr) -> TorchName | None:
    """Return the torch module that `call` imports, as ``pytest.importorskip("torch")`` does, or None."""
    match call:
        case ast.Call(args=[ast.Constant(value=str(text))]) if last_name(call.func) in IMPORTING_FUNCTIONS:
            name = tuple(text.split("."))
            is_exact = last_name(call.func) != "__import__" or len(name) == 1
            return TorchName(name) if name[0] in PACKAGES and is_exact and all(name) else None
    return None


def loaded_by(node: ast.Assign, scope: Scope, resolver: "Resolver") -> dict[str, TorchName]:
    """Return the variables to which the call in the assignment `node` gives a torch module, each with that module."""
    call, target = node.value, node.targets[0]
    targets = target.elts if isinstance(target, ast.Tuple) else [target]
    names = [each.id if isinstance(each, ast.Name) else "" for each in targets]
    if not (isinstance(call, ast.Call) and any(names)):
        return {}
    modules: Sequence[TorchName | None] = []
    if call.args:
        if any(getattr(each, "value", None) == "torch" for each in call.args):
            modules = [_TORCH] if _returns_a_module(resolver.expression(call.func, scope), resolver) else []
    elif function := _own_function(call.func, scope, resolver):
        modules = _returned(function, resolver)
    if not any(modules) and last_name(call.func) == "try_import_torch":
        callee = resolver.expression(call.func, scope)
        modules = [_TORCH, _NN] if isinstance(callee, Foreign) and callee.name.startswith("ray.") else []
    # The lengths differ if a tuple is assigned to one variable, which then holds no module.
    pairs = zip(names, modules, strict=True) if len(modules) == len(names) else ()
    return {name: module for name, module in pairs if name and module}


def _returns_a_module(callee: Meaning, resolver: "Resolver", depth: int = 2) -> bool:
    """Return whether `callee` returns the module whose name it is given, or a lazy proxy for that module.

    `depth` is the number of the project's functions to follow, if one returns the result of the next.
    """
    if isinstance(callee, Foreign):
        return callee.name in _RETURN_A_MODULE or imports_lazily(callee.name)
    if isinstance(callee, OwnClass):
        calls = (last_name(node.func) for node in ast.walk(callee.scope.node) if isinstance(node, ast.Call))
        return "__getattr__" in callee.scope.binders and not set(calls).isdisjoint(IMPORTING_FUNCTIONS)
    for function in resolver.functions(callee) if depth else ():
        returned = [node.value for node in statements_in(function.node.body) if isinstance(node, ast.Return)]
        assignments = (
            node for each in returned if isinstance(each, ast.Name) for node in function.definitions(each.id)
        )
        for value in (*returned, *(getattr(node, "value", None) for node in assignments)):
            inner = resolver.expression(value.func, function) if isinstance(value, ast.Call) else None
            if _returns_a_module(inner, resolver, depth - 1):
                return True
    return False


def _own_function(callee: ast.expr, scope: Scope, resolver: "Resolver") -> Scope | None:
    """Return the project's top-level function `callee`. Return None unless its text shows an import of torch."""
    if definition := resolver.imported_definition(callee, scope.module):
        may_import = definition.has_match(_IMPORTS_TORCH)
    else:
        here = scope.module.scope.binders.get(callee.id, ()) if isinstance(callee, ast.Name) else ()
        lines = scope.module.text.lines
        texts = ("\n".join(lines[node.lineno : node.end_lineno]) for node in here if isinstance(node, Function))
        may_import = any(_IMPORTS_TORCH.search(text.encode(errors="replace")) for text in texts)
    functions = resolver.functions(resolver.expression(callee, scope)) if may_import else []
    return functions[0] if len(functions) == 1 else None


def _returned(function: Scope, resolver: "Resolver") -> list[TorchName | None]:
    """Return the torch module that `function` returns, or the module at each position if it returns tuples.

    A ``return`` that gives something else, such as None or a stub, is taken to be for the case that torch is missing.
    """
    cache, key = function.module.cache, ("returns", function)
    if key not in cache:
        cache[key] = []  # A function that calls itself finds this, which ends the recursion.
        values = [node.value for node in statements_in(function.node.body) if isinstance(node, ast.Return)]
        rows = [each.elts if isinstance(each, ast.Tuple) else [each] for each in values if each]
        columns = itertools.zip_longest(*rows)
        found = [{_module(node, function, resolver) for node in column if node} - {None} for column in columns]
        cache[key] = [modules.pop() if len(modules) == 1 else None for modules in found]
    returned: list[TorchName | None] = cache[key]
    return returned


def _module(node: ast.expr, function: Scope, resolver: "Resolver") -> TorchName | None:
    """Return what `node` refers to, if that is one of `_IN_EVERY_RELEASE`."""
    first = node.value if isinstance(node, ast.Attribute) else node
    meaning = resolver.expression(node, function) if isinstance(first, ast.Name) else module_named_in(node)
    return meaning if isinstance(meaning, TorchName) and meaning in _IN_EVERY_RELEASE else None
