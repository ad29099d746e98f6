"""Finds the options and classes that a check of torch's version switches off, in any file of the project.

An *option* here is an attribute that a branch tests, as in ``if config.is_async``, or a word that a branch compares
with, as in ``if backend == "flex"``. Other code may switch it off on old releases::

    if self.is_async and OLD_TORCH:
        self.is_async = False

The two places are matched by the option's name, unless they are in unrelated classes or packages. A class may also
switch itself off, with a method such as ``is_available`` that is called by the code which picks a backend. Neither
case proves anything, so the uses of torch that they may protect are listed as unchecked.
"""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .._data.api import INSTANCE
from .._names.meanings import Foreign
from .._names.other_packages import refused_elsewhere
from .._source.project import lines_with
from .._source.scopes import Function, Module, Scope, decorator_names, implied, last_name, start, statements_in
from .conditions import Answers, Conditions
from .doubts import Doubt, Lack, Question, where
from .reach import Reach, Route

_MAX_FILES = 12
"""If more other files than this may set an option, its name is too common to tell which of them mean the same one."""
_MAX_CHOOSERS = 36
"""If more files than this mention a word, one of them is assumed to pick it on every release."""
_MAX_STATEMENTS = 15
"""A longer method is assumed to do more than answer whether its class can be used."""


_TORCH_CLASSES = (("torch", "Tensor"), ("torch", "nn", "Module"))
"""An attribute of these classes, such as ``grad`` or ``training``, is torch's and not an option of the project."""

_Family = frozenset[tuple[Path, str]]
"""A class and its ancestors in the project, each as its file and name. It is empty if the class is not known."""


class Switch(NamedTuple):
    """The state that an option must be in for a branch to run."""

    word: str
    is_attribute: bool
    is_on: bool


class _Check(NamedTuple):
    """A check of torch's version that may switch off an option."""

    doubt: Doubt
    path: Path
    owner: _Family = frozenset()


def _switches(test: ast.expr, holds: bool) -> Iterator[tuple[Switch, ast.expr]]:
    """Yield the states that options must be in for `test` to evaluate to `holds`, each with the option's node."""
    for part, truth in implied(test, holds):
        match part:
            case ast.Attribute():
                yield Switch(part.attr, True, truth), part
            case ast.Compare(ops=[ast.Is() | ast.IsNot() as sign], comparators=[ast.Constant(value=None)]):
                if isinstance(part.left, ast.Attribute):
                    yield Switch(part.left.attr, True, truth == isinstance(sign, ast.IsNot)), part.left
            case ast.Compare(ops=[sign], comparators=[choice]) if word := _choice(choice):
                if isinstance(sign, (ast.Eq, ast.Is) if truth else (ast.NotEq, ast.IsNot)):
                    yield Switch(word, False, True), part.left


def _target(node: ast.AST, attribute: str) -> ast.Attribute | None:
    """Return the target of the assignment `node` that sets `attribute` on some object, or None."""
    targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
    return next((each for each in targets if isinstance(each, ast.Attribute) and each.attr == attribute), None)


def _choice(node: ast.AST | None) -> str:
    """Return the word in a string such as "flex" or an enum member such as ``Backend.FLEX``, or else ""."""
    if isinstance(node, ast.Constant):
        return node.value if isinstance(node.value, str) and node.value.isidentifier() else ""
    return node.attr if isinstance(node, ast.Attribute) and node.attr.isupper() else ""


def _picks_of(word: str, module: Module) -> list[ast.stmt | ast.expr]:
    """Return the nodes that spell the choice `word`, other than in a comparison or as the key of a dictionary."""
    nodes = module.nodes_near(word)
    only_read = {part for node in nodes if isinstance(node, ast.Compare) for part in ast.walk(node)}
    only_read |= {key for node in nodes if isinstance(node, ast.Dict) for key in node.keys if key}
    return [node for node in nodes if _choice(node) == word and node not in only_read]


def _may_be_an_answer(node: ast.expr | None) -> bool:
    """Return whether the returned value `node` may be a plain yes or no."""
    if isinstance(node, ast.Constant):
        return isinstance(node.value, bool)
    return isinstance(node, (ast.BoolOp, ast.Compare, ast.UnaryOp, ast.Call, ast.Name))


class Switches:
    def __init__(self, conditions: Conditions, reach: Reach) -> None:
        self._conditions, self._reach, self._timeline = conditions, reach, conditions.timeline
        self._resolver, self._project = conditions.world.resolver, conditions.world.resolver.project
        self._elsewhere: dict[Switch, list[_Check]] = {}

    def doubts(self, route: Route, question: Question) -> list[Doubt]:
        """Return a `Doubt` for each check that may switch off the class at the end of `route`, or an option on it."""
        options = self._of_options(route) if question.lack is Lack.TOO_OLD else ()
        return [doubt for doubt in (*self._of_class(route.scope), *options) if doubt.excused(question)]

    def _of_class(self, method: Scope) -> list[Doubt]:
        """Return a `Doubt` for each method like ``is_available`` whose answer may keep `method` from being called."""
        cls = method.parent
        if not (cls and isinstance(cls.node, ast.ClassDef)):
            return []
        if (Switches, cls) not in cls.module.cache:
            owners = reversed(self._resolver.own_ancestry(cls))
            functions = {getattr(each.node, "name", ""): each for owner in owners for each in owner.functions()}
            cls.module.cache[Switches, cls] = checks = []
            for name, function in functions.items():
                if points := self._declined(function):
                    assert isinstance(function.node, Function)
                    place = where(function.node, function)
                    reason = f"`{name}` ({place}) returns false there, so the class may never be used"
                    guarded = None if self._speaks_for_its_class(function) else self._used_after(name, cls.module)
                    checks.append((Doubt(points, Lack.REMOVED, reason), guarded))
        name = getattr(method.node, "name", "")
        return [doubt for doubt, guarded in cls.module.cache[Switches, cls] if guarded is None or name in guarded]

    def _speaks_for_its_class(self, method: Scope) -> bool:
        """Return whether `method` can be asked before an object exists, and may implement a base class's interface."""
        if not method.parent or {"staticmethod", "classmethod"}.isdisjoint(decorator_names(method.node)):
            return False
        packages = (
            each.name.split(".") for each in self._resolver.ancestry(method.parent) if isinstance(each, Foreign)
        )
        is_foreign = any(len(parts) > 1 and parts[0] not in sys.stdlib_module_names for parts in packages)
        name = getattr(method.node, "name", "")
        return is_foreign or any(name in base.binders for base in self._resolver.own_ancestry(method.parent)[1:])

    def _used_after(self, check: str, home: Module) -> set[str]:
        """Return the members that the project uses on an object once the object's method `check` has returned true.

        For ``if backend.applies(path): backend.read(path)``, the result has "read".
        """
        paths = [path for path in self._project.mentioning(check) if self._project.may_affect(path, home.path)]
        members = set()
        for module in filter(None, map(self._project.load, paths[:_MAX_FILES])):
            key = (Switches, check)
            if key not in module.cache:
                module.cache[key] = set(self._used_after_in(check, module))
            members |= module.cache[key]
        return members

    def _used_after_in(self, check: str, module: Module) -> Iterator[str]:
        calls = {
            node: node.func.value
            for node in module.nodes_near(check)
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == check
        }
        for owner in set(map(last_name, calls.values())):
            for node in module.nodes_near(owner):
                if isinstance(node, ast.Attribute) and last_name(node.value) == owner:
                    tests = self._reach.route(module, node).tests()
                    parts = (part for test, holds, _ in tests for part, truth in implied(test, holds) if truth)
                    if any(isinstance(part, ast.Call) and last_name(calls.get(part)) == owner for part in parts):
                        yield node.attr

    def _declined(self, method: Scope) -> int:
        """Return the torch versions on which `method` returns false because of torch, if it only answers yes or no."""
        node = method.node
        assert isinstance(node, Function)
        statements = list(statements_in(node.body))
        values = [each.value for each in statements if isinstance(each, ast.Return)]
        if method.is_private or len(statements) > _MAX_STATEMENTS or not all(map(_may_be_an_answer, values)):
            return 0
        # A returned call or variable may be of any type. It counts as a yes or no only if the method is annotated with
        # `bool`, or has no other statement.
        is_unclear = last_name(node.returns) != "bool" and all(
            isinstance(each, (ast.Call, ast.Name)) for each in values
        )
        if not values or (is_unclear and len(statements) > 1 + bool(ast.get_docstring(node))):
            return 0
        # A class that asks this method itself uses it to pick between its own branches.
        uses = (each for each in method.module.nodes_near(node.name) if last_name(each) == node.name)
        if any(getattr(getattr(each, "value", None), "id", "") in ("self", "cls") for each in uses):
            return 0
        if not self._conditions.world.dependence.nearby(node, method).depends_on_torch:
            return 0
        points = 0
        for value in filter(None, values):
            declined = self._running(value, method) & self._conditions.of(value, method).false
            points |= declined if self._timeline.recorded & ~declined else 0
        return points

    def _of_options(self, route: Route) -> Iterator[Doubt]:
        module, api = route.scope.module, self._conditions.world.api
        for test, holds, scope in route.tests():
            for switch, option in _switches(test, holds):
                member = getattr(option, "attr", "")
                if member and any(api.lookup((*cls, INSTANCE, member)).present for cls in _TORCH_CLASSES):
                    continue
                for doubt, path, owner in (*self._in_module(switch, module), *self._in_project(switch)):
                    reader = self._owner(option, scope) if owner else owner
                    if self._project.may_affect(path, module.path) and not (reader and reader.isdisjoint(owner)):
                        yield doubt

    def _owner(self, option: ast.expr | None, scope: Scope) -> _Family:
        """Return the class that `option` belongs to, if it is an attribute like ``self.fused``."""
        is_own = isinstance(option, ast.Attribute) and getattr(option.value, "id", None) == scope.receiver
        classes = self._resolver.own_ancestry(scope.parent) if is_own and scope.parent else []
        return frozenset((cls.module.path, getattr(cls.node, "name", "")) for cls in classes)

    def _in_project(self, switch: Switch) -> list[_Check]:
        if switch not in self._elsewhere:
            project, word = self._project, switch.word.encode()
            may_set = re.compile(
                rb"\.%b\s*(:[^=]*)?=(?!=)|\.%b\b.*\b(and|or)\b|\b(and|or)\b.*\.%b\b" % (word, word, word)
                if switch.is_attribute
                else rb"""(=|\bin|\bis|return)\s[\s(\[{]*(["']|\w+\.)%b\b""" % word
            )
            paths = [
                path
                for path in project.mentioning(switch.word)
                if any(map(may_set.search, lines_with(project.content(path), switch.word)))
            ]
            modules = filter(None, map(project.load, paths if len(paths) <= _MAX_FILES else []))
            self._elsewhere[switch] = [check for module in modules for check in self._in_module(switch, module)]
        return self._elsewhere[switch]

    def _in_module(self, switch: Switch, module: Module) -> list[_Check]:
        if switch not in module.cache:
            module.cache[switch] = []
            if releases := refused_elsewhere(switch.word, module.text.source):
                reason = f"it depends on the option `{switch.word}`, which transformers refuses on torch{releases}"
                doubt = Doubt(self._timeline.matching(releases), Lack.TOO_OLD, reason)
                module.cache[switch].append(_Check(doubt, module.path))
            for node in module.nodes_near(switch.word):
                if isinstance(node, (ast.If, ast.Assign, ast.AnnAssign, ast.Return)):
                    scope = module.scope_at(start(node))
                    points = self._switched_off(switch, node, scope)
                    # A check that switches the option off on the newest release is not there for old releases.
                    if points & self._timeline.recorded and not points & self._timeline.newest:
                        check = f"a check of torch at {where(node, scope)}"
                        reason = f"it depends on the option `{switch.word}`, which {check} may switch off"
                        tested = dict(_switches(node.test, True)) if isinstance(node, ast.If) else {}
                        owner = self._owner(_target(node, switch.word) or tested.get(switch), scope)
                        doubt = Doubt(points, Lack.TOO_OLD, reason)
                        module.cache[switch].append(_Check(doubt, module.path, owner))
        found: list[_Check] = module.cache[switch]
        return found

    def _switched_off(self, switch: Switch, node: ast.stmt, scope: Scope) -> int:
        """Return the torch versions on which the statement `node` may keep `switch` from being in the needed state."""
        if isinstance(node, ast.If):
            return self._rejected(switch, node, scope)
        value: ast.expr | None = getattr(node, "value", None)
        if value is None:
            return 0
        everything = self._timeline.everything
        if not switch.is_attribute:  # The word is chosen only on some versions: `backend = "flex" if NEW else "eager"`.
            choices = (value.body, value.orelse) if isinstance(value, ast.IfExp) else (value,)
            chosen = next((each for each in choices if _choice(each) == switch.word), None)
            skipping = everything & ~self._running(chosen, scope) if chosen else 0
            return skipping and skipping & ~self._chosen_anywhere(switch.word, scope.module)
        if not _target(node, switch.word):
            return 0
        running = self._running(node, scope)
        if not isinstance(value, ast.Constant):
            return self._conditions.of(value, scope).given(switch.is_on).false & running
        if bool(value.value) != switch.is_on:
            return running
        # `if NEW: self.fused = True` leaves the option off on old releases only if it was off before.
        around = scope.node if isinstance(scope.node, Function) else None
        earlier = (each for each in scope.module.nodes_near(switch.word, around) if each.lineno < node.lineno)
        first = next((getattr(each, "value", None) for each in earlier if _target(each, switch.word)), None)
        return everything & ~running if isinstance(first, ast.Constant) and bool(first.value) != switch.is_on else 0

    def _chosen_anywhere(self, word: str, home: Module) -> int:
        """Return the torch versions on which the package of `home` may pick `word`, such as in a default argument."""
        key = ("chosen", word)
        if key not in home.cache:
            paths = [path for path in self._project.mentioning(word) if self._project.may_affect(path, home.path)]
            is_common = len(paths) > _MAX_CHOOSERS
            points = self._timeline.everything if is_common else 0
            for module in () if is_common else filter(None, map(self._project.load, paths)):
                for node in _picks_of(word, module):
                    points |= self._running(node, module.scope_at(start(node)))
            home.cache[key] = points
        return int(home.cache[key])

    def _rejected(self, switch: Switch, node: ast.If, scope: Scope) -> int:
        """Return the old torch versions on which `node` raises for `switch`, or replaces the option's value."""
        if switch not in dict(_switches(node.test, True)):
            return 0
        compared = {last_name(part.left) for part in ast.walk(node.test) if isinstance(part, ast.Compare)} - {""}
        points = 0
        for inner in statements_in(node.body):
            if isinstance(inner, ast.Assert):
                rejected = self._conditions.of(inner.test, scope).false
            elif isinstance(inner, ast.Raise) or not compared.isdisjoint(map(last_name, getattr(inner, "targets", ()))):
                rejected = self._running(inner, scope)
            else:
                continue
            points |= 0 if rejected & self._timeline.newest else rejected
        return points

    def _running(self, node: ast.stmt | ast.expr, scope: Scope) -> int:
        """Return the torch versions that the branches around `node`, within its own function, let through."""
        points = self._timeline.everything
        for test, holds, owner in self._reach.route(scope.module, node).branches:
            answers = self._conditions.of(test, owner).given(holds) if owner is scope else Answers()
            points &= ~answers.false
        return points
