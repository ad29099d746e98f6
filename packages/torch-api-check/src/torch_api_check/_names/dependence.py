"""Whether torch's version or features can go into an expression, through any of the project's variables and helpers.

This is a quick search that errs towards "it can". It picks the few expressions that are worth evaluating.
"""

import ast
import builtins
import re
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .._source.scopes import DEFINITIONS, Function, Scope, blocks, last_name, own_bindings
from . import other_packages
from .meanings import Foreign, Meaning, OwnClass, TorchName, Variable
from .resolver import Import, Resolver

MAX_HELPER_LINES = 150
"""A longer function is taken to do the project's own work, and not to be a guard."""
_MAX_DEPTH = 8
_MAX_WORDS = 200
_REQUIREMENT = re.compile(r"(torch)?[\s<>=!~]*\d+\.\d.*")
_LOOKS_INSIDE = {"hasattr", "getattr", "dir", "vars", "inspect", "dataclasses"}


class Inputs(NamedTuple):
    """What can go into an expression."""

    version: bool = False
    features: bool = False
    """Whether it may ask what torch has, as ``hasattr`` and a ``try`` around an import do."""
    leaves: bool = False
    """Whether it may raise on purpose or end the program."""
    words: frozenset[str] = frozenset()
    """Its short strings, and the names that it takes from torch and other packages."""

    @property
    def depends_on_torch(self) -> bool:
        return self.version or self.features


def _union(parts: Iterable[Inputs]) -> Inputs:
    version = features = leaves = False
    words: set[str] = set()
    for part in parts:
        version, features, leaves = version or part.version, features or part.features, leaves or part.leaves
        if len(words) < _MAX_WORDS:
            words |= part.words
    return Inputs(version, features, leaves, frozenset(words))


class Dependence:
    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver

    def of(self, node: ast.AST, scope: Scope, depth: int = _MAX_DEPTH) -> Inputs:
        return _union(self._parts(node, scope, depth))

    def _parts(self, root: ast.AST, scope: Scope, depth: int) -> Iterator[Inputs]:
        pending = [root]
        while pending:
            node = pending.pop()
            if isinstance(node, (ast.Name, ast.Attribute)):
                if isinstance(node.ctx, ast.Load) and (meaning := self._resolver.expression(node, scope)):
                    yield self._of_meaning(meaning, depth)
                elif isinstance(node, ast.Attribute):
                    pending.append(node.value)
            elif isinstance(node, ast.Constant):
                if isinstance(node.value, str) and len(node.value) < 60:
                    names_torch = other_packages.names_torch(node.value)
                    yield Inputs(node.value == "torch" or names_torch, names_torch, words=frozenset([node.value]))
            elif isinstance(node, ast.Raise):
                yield Inputs(leaves=True)
            elif isinstance(node, DEFINITIONS):
                pending += node.body if depth == _MAX_DEPTH or isinstance(node, Function) else ()
            else:
                if isinstance(node, (ast.Assert, ast.Call, ast.Try)):
                    yield self._of_construct(node, scope)
                # A message says nothing about whether the assertion holds.
                pending += [node.test] if isinstance(node, ast.Assert) else ast.iter_child_nodes(node)

    def _of_construct(self, node: ast.Assert | ast.Call | ast.Try, scope: Scope) -> Inputs:
        if isinstance(node, ast.Assert):
            return Inputs(leaves=True)
        if isinstance(node, ast.Try):
            return Inputs(features=bool(node.handlers) and any(self._uses_torch(each, scope) for each in node.body))
        if last_name(node.func) == "skipTest":
            return Inputs(leaves=True)
        callee = self._resolver.expression(node.func, scope)
        if not isinstance(callee, Foreign):
            return Inputs()
        words = [each.value for each in node.args if isinstance(each, ast.Constant) and isinstance(each.value, str)]
        looks = callee.name.partition(".")[0] in _LOOKS_INSIDE and any(
            self._uses_torch(a, scope) for a in node.args[:1]
        )
        return Inputs(other_packages.asks_about_torch(callee.name, words), looks)

    def _uses_torch(self, root: ast.AST, scope: Scope) -> bool:
        for node in ast.walk(root):
            if isinstance(node, Import):
                names = [node.module or ""] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]
                if any(name.partition(".")[0] == "torch" for name in names):
                    return True
            elif isinstance(node, ast.Name) and isinstance(self._resolver.name(node.id, scope), TorchName):
                return True
        return False

    def _of_meaning(self, meaning: Meaning, depth: int) -> Inputs:
        if isinstance(meaning, TorchName):
            is_description = meaning.name[-1].startswith("__")
            return Inputs("__version__" in meaning.name, is_description, words=frozenset(meaning.name[1:]))
        if isinstance(meaning, Foreign):
            leaves = meaning.name in other_packages.LEAVING or meaning.name == "pytest.importorskip"
            tells = any(map(other_packages.tells_of_torch, meaning.name.split(".")))
            return Inputs(tells, leaves=leaves or tells, words=frozenset([meaning.name]))
        if not isinstance(meaning, Variable) or not depth:
            return Inputs()
        cache, key = meaning.scope.module.cache, (Inputs, meaning, depth)
        if key not in cache:
            cache[key] = _union(self._of_variable(meaning, depth - 1))
        inputs: Inputs = cache[key]
        return inputs

    def _of_variable(self, variable: Variable, depth: int) -> Iterator[Inputs]:
        scope, name = variable.scope, variable.name
        if default := scope.parameters.get(name):
            yield self.of(default, scope.parent or scope, depth)
        writers = [(scope, name)]
        if isinstance(scope.node, ast.ClassDef):
            writers += [(method, f"{method.receiver}.{name}") for method in scope.setters.get(name, ())]
        elif not scope.parent:
            writers += [(function, name) for function in scope.module.reassigned_globals.get(name, ())]
        for writer, spelled in writers:
            for statement in writer.binders.get(spelled, ())[:20]:
                yield from self._of_binder(statement, spelled, writer, depth)

    def _of_binder(self, node: ast.stmt, name: str, scope: Scope, depth: int) -> Iterator[Inputs]:
        """What goes into the value that a statement gives to a name, and into whether it gives one."""
        if isinstance(node, Function):
            if (node.end_lineno or 0) - node.lineno <= MAX_HELPER_LINES:
                yield from (self.of(statement, scope.child(node), depth) for statement in node.body)
        elif isinstance(node, Import):
            for alias, bound in zip(node.names, own_bindings(node), strict=True):
                if bound == name:
                    yield self._of_meaning(self._resolver.imported(scope.module, node, alias), depth)
        elif not any(blocks(node)):
            yield self.of(getattr(node, "value", None) or node, scope, depth)._replace(leaves=False)
        elif not isinstance(node, ast.ClassDef):
            if isinstance(node, ast.Try):
                yield self._of_construct(node, scope)
            for heading in filter(None, (getattr(node, field, None) for field in ("test", "iter", "subject"))):
                yield self.of(heading, scope, depth)._replace(leaves=False)
            for inner in (inner for block in blocks(node) for inner in block):
                if name in scope.names_bound_in[inner]:
                    yield from self._of_binder(inner, name, scope, depth)

    def may_refuse(self, call: ast.Call, scope: Scope) -> bool:
        """Whether a call may end its caller on purpose because of torch's version, as ``require("2.5")`` does."""
        if last_name(call.func) == "skipTest":
            return True
        callee = self._resolver.expression(call.func, scope)
        if isinstance(callee, Foreign):
            return self._of_meaning(callee, 0).leaves or self._states_a_requirement(call, callee, scope)
        if callee is None or isinstance(callee, (TorchName, OwnClass)):
            return False
        inputs = self._of_meaning(callee, _MAX_DEPTH)
        return inputs.leaves and (
            inputs.depends_on_torch or self.of(call, scope).depends_on_torch or self._only_leaves(callee)
        )

    def _states_a_requirement(self, call: ast.Call, callee: Foreign, scope: Scope) -> bool:
        """Whether another package is given torch and a version, as in ``require_version("torch>=2.5")``."""
        if callee.name.partition(".")[0] in sys.stdlib_module_names or hasattr(builtins, callee.name):
            return False
        texts = (each.value for each in call.args if isinstance(each, ast.Constant) and isinstance(each.value, str))
        return any(map(_REQUIREMENT.fullmatch, texts)) and self.of(call, scope).version

    def _only_leaves(self, callee: Meaning) -> bool:
        """Whether a helper ends in a ``raise`` or an exit, as a project's own ``fail(message)`` does."""
        for function in self._resolver.functions(callee):
            match function.node.body[-1]:
                case ast.Raise():
                    return True
                case ast.Expr(value=ast.Call(func=last)):
                    meaning = self._resolver.expression(last, function)
                    return isinstance(meaning, Foreign) and meaning.name in other_packages.LEAVING
        return False
