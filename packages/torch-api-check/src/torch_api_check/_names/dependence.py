"""Finds whether an expression can depend on torch's version or features, through the project's variables and helpers.

This is a quick search that answers yes when in doubt. It picks the few expressions that are worth evaluating.
"""

import ast
import builtins
import re
import sys
from dataclasses import dataclass, field, replace

from .._data.api import PACKAGES
from .._source.scopes import DEFINITIONS, Function, Scope, blocks, last_name, own_bindings
from . import other_packages
from .exceptions import caught_by, is_aimed
from .meanings import Foreign, Meaning, TorchName, Variable
from .resolver import Import, Resolver

COMMIT = ("version", "git_version")
"""The name in torch that holds the commit it was built from, by which some projects tell releases apart."""
_MAX_HELPER_LINES = 60
"""A longer function is assumed not to be a version check, and is not searched."""
_MAX_STEPS = 7
_NEARBY_STEPS = 4
_REQUIREMENT = re.compile(r"(torch)?[\s<>=!~]*\d+\.\d.*")
_LOOKS_INSIDE = {"hasattr", "getattr", "dir", "vars", "inspect", "dataclasses"}


@dataclass(slots=True)
class Inputs:
    """A summary of what a piece of code depends on and may do."""

    version: bool = False
    features: bool = False
    """True if the code may test whether torch has a name, as ``hasattr`` and a ``try`` around an import do."""
    leaves: bool = False
    """True if the code may raise on purpose or end the program."""
    marks_a_test: bool = False
    """True if the code uses pytest or unittest."""
    words: set[str] = field(default_factory=set)
    """The short strings in the code itself, and the names that the code uses from torch and from other packages."""
    variables: set[Variable] = field(default_factory=set)
    """The project's variables and functions that the code itself reads."""

    @property
    def depends_on_torch(self) -> bool:
        return self.version or self.features


class Dependence:
    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver

    def of(self, node: ast.AST, scope: Scope, steps: int = _MAX_STEPS) -> Inputs:
        """Return what the value of `node` can depend on, following at most `steps` variables or functions in a row."""
        found = Inputs()
        self._scan(node, scope, found)
        return self._followed(found, steps)

    def nearby(self, node: ast.AST, scope: Scope) -> Inputs:
        """Return what the value of `node` can depend on, following only a few variables or functions in a row.

        Ordinary data that a version check once influenced is usually more steps away, and so is left out.
        """
        return self.of(node, scope, _NEARBY_STEPS)

    def tests_for(self, node: ast.AST, scope: Scope, word: str) -> bool:
        """Return whether `node` reads a variable or function that tests whether torch has the name `word`."""
        pending, seen = self.of(node, scope, 0).variables, set[Variable]()
        for _ in range(_MAX_STEPS):
            seen |= pending
            for variable in pending:
                if (inputs := self._of_variable(variable, 0)).features:
                    module, binders = variable.scope.module, variable.scope.binders.get(variable.name, ())
                    if word in inputs.words or any(module.nodes_near(word, each) for each in binders):
                        return True
            pending = {further for each in pending for further in self._of_variable(each, 0).variables} - seen
        return False

    def _followed(self, direct: Inputs, steps: int) -> Inputs:
        total = replace(direct)
        for variable in direct.variables if steps else ():
            further = self._of_variable(variable, steps - 1)
            total.version |= further.version
            total.features |= further.features
            total.leaves |= further.leaves
            total.marks_a_test |= further.marks_a_test
        return total

    def _of_variable(self, variable: Variable, steps: int) -> Inputs:
        known: dict[int, Inputs] = variable.scope.module.cache.setdefault((Inputs, variable), {})
        if not known:
            known[0] = self._direct(variable)
        if steps not in known:
            known[steps] = self._followed(known[0], steps) if known[0].variables else known[0]
        return known[steps]

    def _direct(self, variable: Variable) -> Inputs:
        scope, name, found = variable.scope, variable.name, Inputs()
        if default := scope.parameters.get(name):
            self._scan(default, scope.parent or scope, found)
        writers = [(scope, name)]
        if isinstance(scope.node, ast.ClassDef):
            writers += [(method, f"{method.receiver}.{name}") for method in scope.setters.get(name, ())]
        elif not scope.parent:
            writers += [(function, name) for function in scope.module.reassigned_globals.get(name, ())]
        for writer, spelled in writers:
            for statement in writer.binders.get(spelled, ()):
                self._scan_binder(statement, spelled, writer, found)
        return found

    def _scan_binder(self, node: ast.stmt, name: str, scope: Scope, found: Inputs) -> None:
        """Add to `found` what the statement `node` reads to compute `name`, and to decide whether to assign it."""
        if isinstance(node, Function):
            first = node.body[len(node.body) > 1 and ast.get_docstring(node, clean=False) is not None]
            for statement in node.body if (node.end_lineno or 0) - first.lineno <= _MAX_HELPER_LINES else ():
                self._scan(statement, scope.child(node), found, is_whole_body=True)
        elif isinstance(node, Import):
            for alias, bound in zip(node.names, own_bindings(node), strict=True):
                if bound == name:
                    _add(self._resolver.imported(scope.module, node, alias), found)
        elif not hasattr(node, "body") and not isinstance(node, ast.Match):
            self._scan(getattr(node, "value", None) or node, scope, found)
        elif not isinstance(node, ast.ClassDef):
            found.features |= isinstance(node, ast.Try) and self.tries_torch(node, scope)
            for heading in filter(None, (getattr(node, part, None) for part in ("test", "iter", "subject"))):
                self._scan(heading, scope, found)
            for inner in (inner for block in blocks(node) for inner in block):
                if name in scope.names_bound_in[inner]:
                    self._scan_binder(inner, name, scope, found)

    def _scan(self, root: ast.AST, scope: Scope, found: Inputs, *, is_whole_body: bool = False) -> None:
        """Add to `found` what the code under `root` reads.

        `is_whole_body` says that the caller scans the function's whole body, so local variables need not be followed.
        """
        pending = [root]
        while pending:
            node = pending.pop()
            if isinstance(node, (ast.Name, ast.Attribute)):
                meaning = self._resolver.expression(node, scope) if isinstance(node.ctx, ast.Load) else None
                if meaning is None and isinstance(node, ast.Attribute):
                    pending.append(node.value)
                elif not (
                    is_whole_body
                    and isinstance(meaning, Variable)
                    and meaning.scope is scope
                    and not scope.parameters.get(meaning.name)
                ):
                    _add(meaning, found)
            elif isinstance(node, ast.Constant):
                if isinstance(node.value, str) and len(node.value) < 60:
                    names_torch = other_packages.names_torch(node.value)
                    found.version |= node.value in PACKAGES or names_torch
                    found.features |= names_torch
                    found.words.add(node.value)
            # Skip the error message, which has no effect on when the statement raises.
            elif isinstance(node, (ast.Raise, ast.Assert)):
                found.leaves = True
                pending += [node.test] if isinstance(node, ast.Assert) else []
            elif isinstance(node, DEFINITIONS):
                pending += node.body if isinstance(node, Function) else ()
            else:
                if isinstance(node, ast.Call):
                    self._scan_call(node, scope, found)
                elif isinstance(node, ast.Try):
                    found.features |= self.tries_torch(node, scope)
                pending += ast.iter_child_nodes(node)

    def _scan_call(self, node: ast.Call, scope: Scope, found: Inputs) -> None:
        found.leaves |= last_name(node.func) == "skipTest"
        if node.args and isinstance(callee := self._resolver.expression(node.func, scope), Foreign):
            found.version |= other_packages.asks_about_torch(callee.name, _strings(node))
            found.features |= callee.name.partition(".")[0] in _LOOKS_INSIDE and self.uses_torch(node.args[0], scope)

    def tries_torch(self, node: ast.Try, scope: Scope) -> bool:
        """Return whether the body of `node` itself uses torch, under a handler that may be there for a missing name."""
        handled = (caught_by(handler.type, scope, self._resolver) for handler in node.handlers)
        is_a_test = any(is_aimed(caught, node.body) for caught in handled)
        return is_a_test and any(self.uses_torch(statement, scope) for statement in node.body)

    def uses_torch(self, root: ast.AST, scope: Scope) -> bool:
        """Return whether the code under `root` itself imports or names something of torch."""
        for node in ast.walk(root):
            if isinstance(node, Import):
                names = [node.module or ""] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]
                if any(name.partition(".")[0] in PACKAGES for name in names):
                    return True
            elif isinstance(node, ast.Name) and isinstance(self._resolver.name(node.id, scope), TorchName):
                return True
        return False

    def may_refuse(self, call: ast.Call, scope: Scope) -> bool:
        """Return whether `call` may raise or exit on purpose because of torch's version, as ``require("2.5")`` does."""
        if last_name(call.func) == "skipTest":
            return True
        callee = self._resolver.expression(call.func, scope)
        if isinstance(callee, Foreign):
            _add(callee, found := Inputs())
            return found.leaves or self._states_a_requirement(call, callee, scope)
        if not isinstance(callee, Variable) or not (inputs := self._of_variable(callee, _NEARBY_STEPS)).leaves:
            return False
        return inputs.depends_on_torch or self._only_leaves(callee) or self.nearby(call, scope).depends_on_torch

    def _states_a_requirement(self, call: ast.Call, callee: Foreign, scope: Scope) -> bool:
        """Return whether `call` gives another package a requirement, like ``require_version("torch>=2.5")``."""
        if callee.name.partition(".")[0] in sys.stdlib_module_names or hasattr(builtins, callee.name):
            return False
        return any(map(_REQUIREMENT.fullmatch, _strings(call))) and self.nearby(call, scope).version

    def _only_leaves(self, callee: Meaning) -> bool:
        """Return whether the function `callee` ends in a ``raise`` or an exit, like a project's ``fail(message)``."""
        for function in self._resolver.functions(callee):
            match function.node.body[-1]:
                case ast.Raise():
                    return True
                case ast.Expr(value=ast.Call(func=last)):
                    meaning = self._resolver.expression(last, function)
                    return isinstance(meaning, Foreign) and meaning.name in other_packages.LEAVING
        return False


def _strings(call: ast.Call) -> list[str]:
    return [each.value for each in call.args if isinstance(each, ast.Constant) and isinstance(each.value, str)]


def _add(meaning: Meaning, found: Inputs) -> None:
    if isinstance(meaning, Variable):
        found.variables.add(meaning)
    elif isinstance(meaning, TorchName):
        found.version |= "__version__" in meaning.name or meaning.name[1:] in (("__name__",), COMMIT)
        found.features |= (
            meaning.name[-1].startswith("__") and meaning.name[-1] != "__version__"
        )  # The code may be testing for a name, as in `"x" in torch.nn.__dict__`.
        found.words.update(meaning.name[1:])
    elif isinstance(meaning, Foreign):
        tells = any(map(other_packages.tells_of_torch, meaning.name.split(".")))
        found.version |= tells
        found.leaves |= tells or meaning.name in other_packages.LEAVING or meaning.name == "pytest.importorskip"
        found.marks_a_test |= meaning.name.startswith(("pytest.", "unittest."))
        found.words.add(meaning.name)
