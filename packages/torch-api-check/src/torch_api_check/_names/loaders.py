"""Finds the variables that get a torch module from a call, as in ``torch, nn = try_import_torch()``."""

import ast
import itertools
import re
from typing import TYPE_CHECKING

from .._data.api import PACKAGES
from .._source.scopes import Function, Scope, last_name, statements_in
from .meanings import TorchName
from .other_packages import imported_by

if TYPE_CHECKING:
    from .resolver import Resolver

IMPORTING_FUNCTIONS = ("import_module", "importorskip", "__import__")
WHOLE_PACKAGES = {TorchName((package,)) for package in PACKAGES}
# A function that returns any other torch name is likely to test for it, and is left to `_evaluation`.
_IN_EVERY_RELEASE = {*WHOLE_PACKAGES, TorchName(("torch", "nn")), TorchName(("torch", "nn", "functional"))}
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
    guessed = [TorchName(each) for each in imported_by(call, names[0])]
    function = None if call.args else _own_function(call.func, scope, resolver)
    returned = _returned(function, resolver) if function else []
    # A tuple that is not unpacked is no module.
    modules = returned if any(returned) and len(returned) == len(names) else guessed
    return {name: module for name, module in zip(names, modules, strict=False) if name and module}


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
