"""Which points get from the top of a file to a place in it."""

import ast
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeGuard, cast

from .._source.scopes import DEFINITIONS, Function, Module, Scope, blocks, decorator_names, index_of, last_name, start
from .conditions import Answers, Conditions, is_type_checking
from .declared import admitted
from .gated import GatedTests
from .statements import may_be_a_guard
from .values import catches

# If one of these raises, the other methods of its class never run.
_SET_UP = {"__init__", "__new__", "__post_init__", "setUp", "setUpClass", "setup_method", "setup_class"}
# Before these devices were in torch, a vendor's package added them. Any question about the device guards them.
_DEVICES = {"xpu": re.compile("(?i)xpu|ipex"), "mtia": re.compile("(?i)mtia"), "hpu": re.compile("(?i)hpu|habana")}
_CATCHING_CONTEXTS = {"suppress", "raises", "assertRaises", "assertRaisesRegex"}


class Refusal(NamedTuple):
    """An exit that some versions take under a further condition, as in ``if use_flex and OLD_TORCH: raise``.

    A later condition that shares a word with it, such as ``if use_flex``, is taken not to hold on those versions.
    """

    words: frozenset[str]
    points: int


class Exits(NamedTuple):
    """Where statements leave their block, by ``return``, ``raise``, ``continue`` or ``break``."""

    must: int = 0
    """The points that always leave, or of which that is unsure."""
    may: int = 0
    refusals: tuple[Refusal, ...] = ()

    def then(self, later: "Exits") -> "Exits":
        if not later.may and not later.must:
            return self
        refusals = (*self.refusals, *later.refusals)[-50:]
        return Exits(self.must | later.must, self.may | later.may & ~self.must, refusals)


@dataclass
class Route:
    """The way to a place."""

    points: int
    """The points that certainly can take it."""
    scope: Scope
    word: str = ""
    """The name whose absence is in question. A condition that asks for it, and cannot be worked out, guards it."""
    refusals: tuple[Refusal, ...] = ()
    handlers: list[ast.expr | None] = field(default_factory=list)
    """The exception types that are caught around the place, within its function."""
    only_for_typing: bool = False
    """Whether the place is under ``if TYPE_CHECKING``."""

    def catches(self, exception: str) -> bool:
        return any(catches(types, exception) for types in self.handlers)


def _is_text(node: ast.AST) -> TypeGuard[ast.Constant]:
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def _asks_for(test: ast.expr, word: str) -> bool:
    """Whether a condition may ask if `word` exists, as ``supports("word")`` and ``"word" in names`` do."""
    if device := _DEVICES.get(word.lower()):
        return any(map(device.search, _words(test)))
    asked: list[ast.expr] = []
    for node in ast.walk(test):
        if isinstance(node, ast.Call):
            asked += node.args
        elif isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.In, ast.NotIn)):
            asked.append(node.left)
    return any(_is_text(node) and node.value == word for node in asked)


def _patches_in(call: ast.Call, word: str) -> bool:
    """Whether a call supplies a missing name, as ``mock.patch("torch.nn.word", create=True)`` does."""
    names = [str(node.value).rpartition(".")[2] for node in call.args if _is_text(node)]
    return word in names and any(keyword.arg == "create" for keyword in call.keywords)


def _words(test: ast.expr) -> frozenset[str]:
    """The names and strings in a condition."""
    parts = (str(node.value) if _is_text(node) else last_name(node) for node in ast.walk(test))
    return frozenset(part.lstrip("_") for part in parts if part) - {"self", "cls", "torch", "isinstance", "len"}


def _path_to(target: ast.AST, node: ast.AST) -> list[ast.AST]:
    """The nodes from `node` down to `target`, without entering statements. Empty if it is not there."""
    parents: dict[ast.AST, ast.AST] = {}
    pending = [node]
    while pending and target not in parents:
        parent = pending.pop()
        for child in ast.iter_child_nodes(parent):
            if not isinstance(child, ast.stmt):
                parents[child] = parent
                pending.append(child)
    path = [target] if target in parents else []
    while path and path[-1] is not node:
        path.append(parents[path[-1]])
    return path[::-1]


class Reach:
    def __init__(self, conditions: Conditions) -> None:
        self._conditions = conditions
        self._timeline = conditions.timeline
        self._everything = conditions.timeline.everything
        self._gated = GatedTests(conditions.interpreter.project.root, conditions.timeline)

    def route(self, module: Module, target: ast.stmt | ast.expr, word: str = "") -> Route:
        route = Route(self._everything, module.scope, word)
        position, body = start(target), module.scope.node.body
        while route.points and (index := index_of(body, position)) is not None:
            self._pass(route, self._exits_before(body, index, route.scope))
            if word:
                self._pass_mentions(route, body[max(index - 20, 0) : index])
            statement = body[index]
            block = next((block for block in blocks(statement) if index_of(block, position) is not None), None)
            if block is None:
                self._enter_expression(route, statement, target)
                break
            self._enter_block(route, statement, block, position)
            body = block
        route.points &= ~self._gated.at(route.scope)
        return route

    @staticmethod
    def _pass(route: Route, exits: Exits) -> None:
        route.points &= ~exits.must
        route.refusals += exits.refusals

    def _pass_mentions(self, route: Route, earlier: Sequence[ast.stmt]) -> None:
        for node in earlier:
            if isinstance(node, ast.Assert) or (isinstance(node, ast.If) and self._exits(node, route.scope).may):
                self._narrow_by_word(route, node.test)

    def _narrow_by_word(self, route: Route, test: ast.expr) -> None:
        if _asks_for(test, route.word):
            answers = self._conditions.of(test, route.scope)
            route.points &= answers.true | answers.false

    def _narrow(self, route: Route, test: ast.expr, holds: bool) -> None:
        answers = self._conditions.of(test, route.scope)
        self._keep(route, answers if holds else answers.opposite)
        if route.word:
            self._narrow_by_word(route, test)
        for refusal in route.refusals:
            if refusal.words & _words(test):
                route.points &= ~refusal.points

    @staticmethod
    def _keep(route: Route, answers: Answers) -> None:
        route.points &= ~(answers.false | answers.unsure)

    def _enter_block(self, route: Route, node: ast.stmt, block: list[ast.stmt], position: tuple[int, int]) -> None:
        if isinstance(node, (ast.If, ast.While)):
            route.only_for_typing |= block is node.body and any(map(is_type_checking, ast.walk(node.test)))
            self._narrow(route, node.test, block is node.body)
        elif isinstance(node, DEFINITIONS):
            self._enter_definition(route, node)
        elif isinstance(node, (ast.For, ast.AsyncFor)) and block is node.body:
            self._keep(route, self._conditions.of(node.iter, route.scope))
        elif isinstance(node, (ast.With, ast.AsyncWith)):
            for call in (item.context_expr for item in node.items if isinstance(item.context_expr, ast.Call)):
                if last_name(call.func) in _CATCHING_CONTEXTS:
                    route.handlers += call.args
                elif last_name(call.func) in ("patch", "object") and _patches_in(call, route.word):
                    route.points = 0
                elif may_be_a_guard(call, route.scope):
                    statement = ast.copy_location(ast.Expr(call), call)
                    self._keep(route, self._conditions.raises(statement, route.scope).opposite)
        elif isinstance(node, ast.Match):
            for case in node.cases:
                fits = self._conditions.case_matches(node.subject, case.pattern, route.scope)
                if case.body is block:
                    self._keep(route, fits)
                    if case.guard:
                        self._narrow(route, case.guard, True)
                    break
                guard = self._conditions.of(case.guard, route.scope) if case.guard else Answers(true=self._everything)
                route.points &= ~((fits.true | fits.unsure) & guard.true | guard.unsure)
        elif hasattr(node, "handlers"):  # `try`, with or without `except*`
            self._enter_try(route, cast(ast.Try, node), block, position)

    def _enter_try(self, route: Route, node: ast.Try, block: list[ast.stmt], position: tuple[int, int]) -> None:
        for handler in node.handlers:
            if block is node.body:
                last = handler.body[-1]
                if not (isinstance(last, ast.Raise) and last.exc is None):
                    route.handlers.append(handler.type)
                # What follows a failed import in the body does not run.
                for earlier in (
                    block[: index_of(block, position)] if catches(handler.type, "ModuleNotFoundError") else ()
                ):
                    if isinstance(earlier, (ast.Import, ast.ImportFrom)):
                        route.points &= ~self._conditions.raises(earlier, route.scope).true
            elif block is handler.body:
                self._keep(route, self._conditions.fails_with(node.body, handler, route.scope))
            elif block is node.orelse:
                self._keep(route, self._conditions.fails_with(node.body, handler, route.scope).opposite)

    def _enter_definition(self, route: Route, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> None:
        outer = route.scope
        for decorator in node.decorator_list:
            self._keep(route, self._conditions.skips(decorator, outer).opposite)
        for marks in outer.binders.get("pytestmark", ()):
            if isinstance(marks, ast.Assign):
                self._keep(route, self._conditions.skips(marks.value, outer).opposite)
        route.scope = outer.child(node)
        if isinstance(node, ast.ClassDef):
            return
        route.handlers = []
        # By the time that a function is called, its whole module has run.
        top = outer.module.scope
        self._pass(route, self._exits_before(top.node.body, len(top.node.body), top))
        if isinstance(outer.node, ast.ClassDef):
            route.points &= self._admitted(outer)
        elif outer is top and node.decorator_list and node.name.startswith("_"):
            route.points &= self._admitted_by_module(top)  # Its decorator may register it for those classes to call.
        earlier = _fixtures(route.scope)
        is_static = decorator_names(node) & {"staticmethod", "classmethod"}
        if isinstance(outer.node, ast.ClassDef) and node.name not in _SET_UP and not is_static:
            earlier += self._set_up_methods(outer)
        for function in earlier:
            raising = [s for s in function.node.body if not any(isinstance(n, ast.Return) for n in _statements(s))]
            # One that always raises is abstract, and subclasses replace it.
            if not any(isinstance(statement, ast.Raise) for statement in raising):
                self._pass(route, self._exits_of(raising, function))

    def _own_ancestry(self, cls: Scope) -> list[Scope]:
        """A class, and those of its ancestors that the project defines."""
        ancestry = self._conditions.once(lambda: list(self._conditions.interpreter.ancestry(cls)))
        return [scope for scope in ancestry if isinstance(scope, Scope)] if isinstance(ancestry, list) else [cls]

    def _admitted(self, cls: Scope) -> int:
        if (admitted, cls) not in cls.module.cache:
            cls.module.cache[admitted, cls] = admitted(self._own_ancestry(cls), self._timeline)
        points: int = cls.module.cache[admitted, cls]
        return points

    def _admitted_by_module(self, top: Scope) -> int:
        """The points that any public class of a module admits."""
        points = 0
        for node in top.node.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                points |= self._admitted(top.child(node))
        return points or self._everything

    def _set_up_methods(self, cls: Scope) -> list[Scope]:
        if ("set up", cls) not in cls.module.cache:
            methods = [
                scope.child(node)
                for scope in self._own_ancestry(cls)
                for node in scope.node.body
                if isinstance(node, Function) and node.name in _SET_UP
            ]
            cls.module.cache["set up", cls] = methods
        found: list[Scope] = cls.module.cache["set up", cls]
        return found

    def _enter_expression(self, route: Route, statement: ast.stmt, target: ast.AST) -> None:
        path = _path_to(target, statement)
        for parent, child in itertools.pairwise(path):
            if isinstance(parent, ast.BoolOp):
                for operand in parent.values[: parent.values.index(child)]:  # type: ignore[arg-type]
                    self._narrow(route, operand, isinstance(parent.op, ast.And))
            elif isinstance(parent, ast.IfExp) and child is not parent.test:
                self._narrow(route, parent.test, child is parent.body)
            elif isinstance(parent, ast.Call):
                for marks in (keyword.value for keyword in parent.keywords if keyword.arg == "marks"):
                    if isinstance(child, ast.Lambda):  # a case of `pytest.param`, which only its test calls
                        self._keep(route, self._conditions.skips(marks, route.scope).opposite)
            elif isinstance(parent, ast.Lambda):
                route.handlers = []
            elif isinstance(parent, ast.comprehension) and child in parent.ifs:
                for test in parent.ifs[: parent.ifs.index(child)]:
                    self._narrow(route, test, True)
            elif not isinstance(child, ast.comprehension):
                for test in (test for loop in getattr(parent, "generators", ()) for test in loop.ifs):
                    self._narrow(route, test, True)

    def _exits_before(self, body: list[ast.stmt], index: int, scope: Scope) -> Exits:
        totals: list[Exits] = scope.module.cache.setdefault(("before", body[0]), [Exits()])
        while len(totals) <= index:
            totals.append(totals[-1].then(self._exits(body[len(totals) - 1], scope)))
        return totals[index]

    def _exits_of(self, body: Sequence[ast.stmt], scope: Scope) -> Exits:
        total = Exits()
        for statement in body:
            total = total.then(self._exits(statement, scope))
        return total

    def _exits(self, node: ast.stmt, scope: Scope) -> Exits:
        key = (Exits, node)
        if key not in scope.module.cache:
            scope.module.cache[key] = self._find_exits(node, scope)
        exits: Exits = scope.module.cache[key]
        return exits

    def _find_exits(self, node: ast.stmt, scope: Scope) -> Exits:
        always = Exits(self._everything, self._everything)
        match node:
            case ast.Return() | ast.Raise() | ast.Continue() | ast.Break():
                return always
            case ast.Assert():
                return self._branches(self._conditions.of(node.test, scope), Exits(), always, node.test)
            case ast.If():
                body, orelse = self._exits_of(node.body, scope), self._exits_of(node.orelse, scope)
                if body.may or orelse.may:
                    return self._branches(self._conditions.of(node.test, scope), body, orelse, node.test)
            case ast.With() | ast.AsyncWith() if not any(w in ast.dump(node.items[0]) for w in _CATCHING_CONTEXTS):
                return self._exits_of(node.body, scope)
            case ast.Try():
                total = self._exits_of([*node.body, *node.orelse], scope)
                if node.handlers and not isinstance(node.body[-1], ast.Return):
                    total = self._exits_of(node.orelse, scope)
                for handler in node.handlers:
                    if total.may or (self._exits_of(handler.body, scope)).may:
                        fails = self._conditions.fails_with(node.body, handler, scope)
                        total = self._branches(fails, self._exits_of(handler.body, scope), total, None)
                return total
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner, attr="error" | "exit"))) if (
                last_name(owner).lower().endswith("parser")
            ):
                return always
            case ast.Expr() if may_be_a_guard(node.value, scope):
                return self._branches(self._conditions.raises(node, scope), always, Exits(), None)
            case ast.Assign(value=ast.Call(func=ast.Attribute(attr="importorskip"))):
                return self._branches(self._conditions.raises(node, scope), always, Exits(), None)
        return Exits()

    def _branches(self, answers: Answers, body: Exits, orelse: Exits, test: ast.expr | None) -> Exits:
        can_enter, can_skip = self._everything & ~answers.false, self._everything & ~answers.true
        may = can_enter & body.may | can_skip & orelse.may
        must = (answers.false | body.must) & (answers.true | orelse.must) | answers.unsure & may
        refusals = (*body.refusals, *orelse.refusals)
        if test is not None:
            refusals = tuple(Refusal(refusal.words | _words(test), refusal.points) for refusal in refusals)
            if may & ~must and self._timeline.recorded & ~may:
                refusals += (Refusal(_words(test), may & ~must),)
        return Exits(must, may, refusals)


def _fixtures(test: Scope) -> list[Scope]:
    """The pytest fixtures of its own module that run before a test."""
    if not getattr(test.node, "name", "").startswith("test"):
        return []
    marks = [mark for mark in getattr(test.node, "decorator_list", ()) if isinstance(mark, ast.Call)]
    used = [name for mark in marks if last_name(mark.func) == "usefixtures" for name in mark.args]
    wanted = {*test.parameters, *(name.value for name in used if _is_text(name))}
    return [
        function
        for function in test.module.scope.functions()
        for text in map(test.module.source_of, getattr(function.node, "decorator_list", ()))
        if "fixture" in text and ("autouse=True" in text or getattr(function.node, "name", "") in wanted)
    ]


def _statements(node: ast.stmt) -> Iterator[ast.stmt]:
    """A statement and those inside it, within the same scope."""
    yield node
    for block in () if isinstance(node, DEFINITIONS) else blocks(node):
        for inner in block:
            yield from _statements(inner)
