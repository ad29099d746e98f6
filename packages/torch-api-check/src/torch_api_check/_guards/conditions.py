"""Evaluates a condition or a statement on every torch version, and groups the versions by the result.

A *point* is one version of torch, and a set of points is an integer with one bit for each (see `_data.releases`). A
value is *unsure* if it is not known but may depend on torch's version.
"""

import ast
import re
from pathlib import Path
from typing import Any, NamedTuple

from .._evaluation import definitions, expressions, library, statements
from .._evaluation.evaluation import (
    AS_TEXT,
    MAY_RAISE,
    READ_VERSION,
    UNSURE_EXIT,
    UNSURE_RAISE,
    USED_CHANGED,
    USED_TORCH,
    Computation,
    Evaluation,
    OutOfSteps,
    Result,
    World,
    at_every_point,
)
from .._evaluation.values import (
    UNKNOWN,
    UNSURE,
    Frame,
    OwnFunction,
    Raised,
    SkipMarker,
    Unknown,
    is_unsure,
    negated,
    truth,
)
from .._names.exceptions import catches, caught_by, is_probe, only_looks_up
from .._names.meanings import Foreign, TorchName
from .._source.scopes import Scope, last_name, start, statements_in

# Matches a decorator such as `@RunIf(min_torch="2.5")`, which may skip the test even if its code cannot be evaluated.
_NAMES_A_TORCH_VERSION = re.compile(r"""torch\w*[ =(,"']*[<>=!]* *["'(]?\d+[.,] ?\d""", re.IGNORECASE)


class Answers(NamedTuple):
    """The torch versions on which a condition is true or false, each as a bit set.

    On a version that is in none of the three sets, something other than torch's version decides the condition.
    """

    true: int = 0
    false: int = 0
    unsure: int = 0
    """The versions on which the condition depends on torch's version, in a way that could not be evaluated."""
    traits: int = 0

    @property
    def opposite(self) -> "Answers":
        return self._replace(true=self.false, false=self.true)

    def given(self, holds: bool) -> "Answers":
        return self if holds else self.opposite


class Conditions:
    def __init__(self, world: World) -> None:
        self.world, self.timeline = world, world.api.timeline

    def _ask(self, node: ast.AST, scope: Scope, key: object, compute: Computation, *, meant: bool = False) -> Answers:
        cache, key = scope.module.cache, (Answers, node, key, meant)
        if key not in cache:
            try:
                results = at_every_point(self.world, compute, meant=meant)
            except (OutOfSteps, RecursionError):
                unsure = self.world.dependence.of(node, scope).version
                results = [Result(self.timeline.everything, Unknown(unsure), 0)]
            masks: dict[object, int] = {True: 0, False: 0, "unsure": 0, None: 0}
            traits = 0
            for result in results:
                value = UNKNOWN if isinstance(result.value, Raised) else result.value
                masks["unsure" if truth(value) is None and is_unsure(value) else truth(value)] |= result.points
                traits |= result.traits
            cache[key] = Answers(masks[True], masks[False], masks["unsure"], traits)
        answers: Answers = cache[key]
        return answers

    def is_type_checking(self, test: ast.AST, scope: Scope) -> bool:
        """Return whether `test` is true only for a type checker.

        Type checkers recognise ``TYPE_CHECKING`` by its name, so a project's own constant of that name counts too.
        """
        meaning = self.world.resolver.name(test.id, scope) if isinstance(test, ast.Name) else None
        name = meaning.name.rpartition(".")[2] if isinstance(meaning, Foreign) else last_name(test)
        return name in ("TYPE_CHECKING", "MYPY")

    def of(self, test: ast.expr, scope: Scope, *, meant: bool = False) -> Answers:
        """Return the torch versions on which the expression `test` is true, and those on which it is false.

        Only a literal, or an expression that reads torch's version, gets an answer. Other variables may be reassigned.
        """
        everything = self.timeline.everything
        if isinstance(test, ast.Constant):
            return Answers(true=everything) if test.value else Answers(false=everything)
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            return self.of(test.operand, scope, meant=meant).opposite
        parts = test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]
        if any(self.is_type_checking(part, scope) for part in parts):
            return Answers(false=everything)
        answers = self._ask(test, scope, "", lambda ev: _value(ev, test, scope), meant=meant)
        # An answer that is the same on all versions usually comes from a variable's initial value, and not from torch.
        # Trust it only if the expression depends on torch within a few steps.
        is_uniform = everything in (answers.true, answers.false)
        if answers.traits & READ_VERSION and (
            not is_uniform or self.world.dependence.nearby(test, scope).depends_on_torch
        ):
            return answers
        return Answers(unsure=answers.unsure)

    def is_boolean(self, node: ast.expr, scope: Scope) -> bool:
        """Return whether `node` evaluates to True or False, and not to some other value such as a parsed version."""
        return bool(self._ask(node, scope, bool, lambda ev: isinstance(_value(ev, node, scope), bool)).true)

    def mistaken(self, test: ast.expr, scope: Scope) -> int:
        """Return the torch versions on which the check `test` gives the opposite of what its author meant."""
        written = self.of(test, scope)
        if not written.traits & AS_TEXT:
            return 0
        meant = self.of(test, scope, meant=True)
        return written.true & meant.false | written.false & meant.true

    def case_matches(self, subject: ast.expr, pattern: ast.pattern, scope: Scope) -> Answers:
        """Return the torch versions on which `subject` matches `pattern` in a ``match`` statement."""

        def compute(ev: Evaluation) -> Any:
            (value,), from_version = expressions.operands(ev, [subject], Frame(scope, start(subject)))
            answer = _fits(ev, value, pattern) if from_version else UNKNOWN
            return Unknown(from_version) if truth(answer) is None else answer

        return self._ask(subject, scope, pattern, compute)

    def refuses(self, call: ast.Call, scope: Scope) -> Answers:
        """Return the torch versions on which `call` raises on purpose, like ``require_torch("2.5")`` or a skip."""
        if not self.world.dependence.may_refuse(call, scope):
            return Answers(false=self.timeline.everything)

        def compute(ev: Evaluation) -> Any:
            try:
                value = _value(ev, call, scope)
            except Raised as raised:
                # A method that always raises is not a guard: it is abstract, or a default that subclasses override.
                is_plain_function = isinstance(call.func, ast.Name) and raised.name != "NotImplementedError"
                is_exit = raised.name == "SystemExit" or is_plain_function
                return raised.on_purpose and (is_exit or bool(ev.traits & READ_VERSION))
            is_foreign = isinstance(ev.resolver.expression(call.func, scope), Foreign)
            return UNSURE if ev.traits & UNSURE_EXIT or (is_foreign and is_unsure(value)) else False

        answers = self._ask(call, scope, "refuses", compute)
        # If a helper reads the version and then seems to raise on every version, the evaluation has misread it.
        return Answers() if answers.true == self.timeline.everything and answers.traits & READ_VERSION else answers

    def fails_with(self, body: list[ast.stmt], handler: ast.ExceptHandler, scope: Scope) -> Answers:
        """Return the torch versions on which `body`, the body of a ``try``, raises an error that `handler` catches."""
        caught = caught_by(handler.type, scope, self.world.resolver)

        def compute(ev: Evaluation) -> Any:
            try:
                statements.run(ev, body, Frame(scope, depth_of_try=1))
            except Raised as raised:
                is_known = ev.traits & READ_VERSION or (ev.traits & USED_TORCH and not raised.on_purpose)
                return bool(is_known and catches(caught, raised.name)) or UNKNOWN
            # The evaluation misses many causes of exceptions. Conclude that the body does not raise only if it checks
            # torch's version or does nothing but look up torch's names. Any other name may be missing.
            uses_torch = ev.traits & USED_TORCH or any(ev.dependence.uses_torch(node, scope) for node in body)
            is_lookup = uses_torch and all(map(only_looks_up, body))
            if is_lookup and not ev.traits & USED_CHANGED and catches(caught, "AttributeError"):
                is_lookup = not self._reads_other_attributes(body, scope)
            if not ev.traits & MAY_RAISE and (ev.traits & READ_VERSION or is_lookup):
                return False if ev.traits & READ_VERSION or is_probe(caught) else UNKNOWN
            is_a_test = statements.may_test_torch(caught, body, ev.traits)
            return Unknown(bool(ev.traits & UNSURE_EXIT or (is_a_test and ev.traits & UNSURE_RAISE)))

        return self._ask(body[0], scope, handler, compute)

    def _reads_other_attributes(self, body: list[ast.stmt], scope: Scope) -> bool:
        """Return whether `body` reads an attribute of something other than torch, such as ``config.dtype``."""
        values = filter(None, (getattr(node, "value", None) for node in statements_in(body)))
        attributes = (part for value in values for part in ast.walk(value) if isinstance(part, ast.Attribute))
        return not all(isinstance(self.world.resolver.expression(each, scope), TorchName) for each in attributes)

    def import_fails(self, node: ast.stmt, scope: Scope, path: Path | None = None) -> int:
        """Return the torch versions on which the import statement `node` fails because a torch name is missing.

        If `path` is given, test the top-level imports of the module at that path instead.
        """

        def compute(ev: Evaluation) -> Any:
            try:
                if path:
                    definitions.import_torch_for(ev, path)
                else:
                    statements.run(ev, [node], Frame(scope, depth_of_try=1))
            except Raised:
                return True
            return False

        return self._ask(node, scope, path, compute).true

    def skips(self, decorator: ast.expr, scope: Scope) -> Answers:
        """Return the torch versions on which `decorator`, or a ``pytestmark``, keeps a function from running."""
        callee = self.world.resolver.expression(getattr(decorator, "func", decorator), scope)
        if isinstance(callee, TorchName):
            return Answers()
        inputs = self.world.dependence.of(decorator, scope)
        answers = Answers()
        if inputs.depends_on_torch or inputs.marks_a_test:
            answers = self._ask(decorator, scope, "skips", lambda ev: _skips(ev, decorator, scope))
        if answers.traits & READ_VERSION and (answers.true or answers.unsure):
            return answers
        if not answers.traits & READ_VERSION and _NAMES_A_TORCH_VERSION.search(scope.module.source_of(decorator)):
            return Answers(unsure=self.timeline.everything)
        # Ignore a skip that does not depend on torch's version. The test is still checked, because it shows which torch
        # features its code needs.
        return Answers(unsure=answers.unsure)


def _value(ev: Evaluation, node: ast.expr, scope: Scope) -> Any:
    return expressions.evaluate(ev, node, Frame(scope, start(node)))


def _fits(ev: Evaluation, value: Any, pattern: ast.pattern) -> Any:
    match pattern:
        case ast.MatchAs(pattern=None):
            return True
        case ast.MatchValue(value=ast.Constant(value=wanted)) | ast.MatchSingleton(value=wanted):
            return ev.compare("eq", value, wanted)
        case ast.MatchOr():
            return library.any_of([_fits(ev, value, choice) for choice in pattern.patterns])
        case ast.MatchSequence() if isinstance(value, (tuple, list)) and len(value) == len(pattern.patterns):
            pairs = zip(value, pattern.patterns, strict=True)
            return negated(library.any_of([negated(_fits(ev, item, part)) for item, part in pairs]))
    return UNKNOWN


def _skips(ev: Evaluation, decorator: ast.expr, scope: Scope) -> Any:
    try:
        result = _value(ev, decorator, scope)
        if isinstance(result, OwnFunction):
            result = expressions.call(ev, result, [expressions.DECORATED], {})
        if isinstance(result, OwnFunction):
            # The decorator returned a wrapper. Call it to see whether it calls the decorated function.
            expressions.call(ev, result, [], {})
            return Unknown(bool(ev.traits & (READ_VERSION | UNSURE_EXIT)))
    except Raised as raised:
        return bool(ev.traits & READ_VERSION) if raised.on_purpose else Unknown(bool(ev.traits & UNSURE_EXIT))
    if isinstance(result, (SkipMarker, list, tuple)):
        return library.skip_condition(result)
    return Unknown(is_unsure(result))
