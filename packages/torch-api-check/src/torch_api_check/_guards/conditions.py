"""Evaluating an expression or a statement for every point, which gives sets of points."""

import ast
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from .._data.api import Api
from .._source.project import Project
from .._source.scopes import Scope, last_name, start
from . import library
from .expressions import CALLED, DECORATED
from .interpreter import Interpreter
from .machine import AS_TEXT, MAY_RAISE, READ_VERSION, UNSURE_EXIT, UNSURE_RAISE, OutOfSteps
from .values import (
    UNKNOWN,
    UNSURE,
    Frame,
    OwnFunction,
    Raised,
    SkipMarker,
    Unknown,
    catches,
    is_probe,
    is_unsure,
    negated,
    truth,
)

# As in `@RunIf(min_torch="2.5")`, which is a guard however its author implemented it.
_NAMES_A_TORCH_VERSION = re.compile(r"""torch\w*[ =(,"']*[<>=!]* *["'(]?\d+[.,] ?\d""", re.IGNORECASE)


class Answers(NamedTuple):
    """Where a condition holds. At the remaining points it may go either way, for reasons other than the version."""

    true: int = 0
    false: int = 0
    unsure: int = 0
    """The version decides, in a way that could not be worked out."""
    traits: int = 0

    @property
    def opposite(self) -> "Answers":
        return self._replace(true=self.false, false=self.true)


class Conditions:
    def __init__(self, api: Api, project: Project) -> None:
        self.timeline = api.timeline
        self.interpreter = Interpreter(api, project)

    def once(self, compute: Callable[[], Any], point: int | None = None, *, meant: bool = False) -> Any:
        """One evaluation, by default for the newest release."""
        self.interpreter.start(self.timeline.shipped.bit_length() - 1 if point is None else point, meant=meant)
        try:
            return compute()
        except Raised:
            return UNKNOWN
        except (OutOfSteps, RecursionError):
            self.interpreter.traits, self.interpreter.alike = 0, self.timeline.everything
            return UNSURE

    def _ask(self, scope: Scope, key: object, compute: Callable[[], Any], *, meant: bool = False) -> Answers:
        cache, key = scope.module.cache, (Answers, key, meant)
        if key not in cache:
            masks: dict[object, int] = {True: 0, False: 0, "unsure": 0, None: 0}
            traits, remaining = 0, self.timeline.everything
            while remaining:
                value = self.once(compute, remaining.bit_length() - 1, meant=meant)
                traits |= self.interpreter.traits
                points = remaining & self.interpreter.alike
                masks["unsure" if truth(value) is None and is_unsure(value) else truth(value)] |= points
                remaining &= ~points
            cache[key] = Answers(masks[True], masks[False], masks["unsure"], traits)
        answers: Answers = cache[key]
        return answers

    def value(self, node: ast.expr, scope: Scope) -> Any:
        return self.once(lambda: self.interpreter.evaluate(node, Frame(scope, start(node))))

    def of(self, test: ast.expr, scope: Scope, *, meant: bool = False) -> Answers:
        """Where an expression is true. Only the version and literal constants decide: any variable may be changed."""
        everything = self.timeline.everything
        if isinstance(test, ast.Constant):
            return Answers(true=everything) if test.value else Answers(false=everything)
        if is_type_checking(test):
            return Answers(false=everything)
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            return self.of(test.operand, scope, meant=meant).opposite
        answers = self._ask(
            scope, test, lambda: self.interpreter.evaluate(test, Frame(scope, start(test))), meant=meant
        )
        if not answers.traits & READ_VERSION:
            answers = Answers(unsure=answers.unsure)
        if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) and any(map(is_type_checking, test.values)):
            return Answers(false=everything)
        return answers

    def mistaken(self, test: ast.expr, scope: Scope) -> int:
        """The points at which a check gives the opposite of the answer that its author meant."""
        written = self.of(test, scope)
        if not written.traits & AS_TEXT:
            return 0
        meant = self.of(test, scope, meant=True)
        return written.true & meant.false | written.false & meant.true

    def case_matches(self, subject: ast.expr, pattern: ast.pattern, scope: Scope) -> Answers:
        """Where a pattern of a ``match`` statement fits."""

        def fits(value: Any, pattern: ast.pattern) -> Any:
            match pattern:
                case ast.MatchAs(pattern=None):
                    return True
                case ast.MatchValue(value=ast.Constant(value=wanted)) | ast.MatchSingleton(value=wanted):
                    return self.interpreter.compare("eq", value, wanted)
                case ast.MatchOr():
                    return library.any_of([fits(value, choice) for choice in pattern.patterns])
                case ast.MatchSequence() if isinstance(value, (tuple, list)) and len(value) == len(pattern.patterns):
                    return negated(library.any_of([negated(answer) for answer in map(fits, value, pattern.patterns)]))
            return UNKNOWN

        def compute() -> Any:
            (value,), from_version = self.interpreter.operands([subject], Frame(scope, start(subject)))
            answer = fits(value, pattern) if from_version else UNKNOWN
            return Unknown(from_version) if truth(answer) is None else answer

        return self._ask(scope, pattern, compute)

    def raises(self, statement: ast.stmt, scope: Scope) -> Answers:
        """Where a statement raises on purpose, as ``require_torch("2.5")`` or ``pytest.skip()`` do."""

        def compute() -> Any:
            try:
                self.interpreter.run([statement], Frame(scope))
            except Raised as raised:
                # A method that always raises is abstract, and overridden.
                abstract = raised.name == "NotImplementedError" and not self.interpreter.traits & READ_VERSION
                return not abstract
            return UNSURE if self.interpreter.traits & UNSURE_EXIT else False

        return self._ask(scope, ("raises", statement), compute)

    def fails_with(self, body: list[ast.stmt], handler: ast.ExceptHandler, scope: Scope) -> Answers:
        """Where the body of a ``try`` raises something that a handler catches."""
        probes = is_probe(handler)

        def compute() -> Any:
            try:
                self.interpreter.run(body, Frame(scope, depth_of_try=1))
            except Raised as raised:
                return catches(handler.type, raised.name) or UNKNOWN
            traits = self.interpreter.traits
            if not traits & MAY_RAISE:
                return False
            return Unknown(bool(traits & UNSURE_EXIT or (probes and traits & UNSURE_RAISE)))

        answers = self._ask(scope, handler, compute)
        # The interpreter knows few of the reasons for which code raises, so trust it only on the version.
        return answers if answers.traits & READ_VERSION or probes else Answers(unsure=answers.unsure)

    def import_fails(self, path: Path, scope: Scope) -> Answers:
        """Where a module of the project imports a torch name that is not there."""

        def compute() -> Any:
            try:
                self.interpreter.import_torch_for(path)
            except Raised:
                return True
            return False

        return self._ask(scope, path, compute)

    def skips(self, decorator: ast.expr, scope: Scope) -> Answers:
        """Where a decorator, or a ``pytestmark``, keeps the function under it from running."""

        def compute() -> Any:
            machine = self.interpreter
            try:
                result = machine.evaluate(decorator, Frame(scope, start(decorator)))
                if isinstance(result, OwnFunction):
                    result = machine.call(result, [DECORATED], {})
                if isinstance(result, OwnFunction):
                    machine.call(result, [], {})  # a wrapper, which should call the function
                    return Unknown(bool(machine.traits & (READ_VERSION | UNSURE_EXIT)))
            except Raised as raised:
                if raised.name in ("AttributeError", CALLED):
                    return Unknown(bool(machine.traits & UNSURE_EXIT))
                return bool(machine.traits & READ_VERSION)
            if isinstance(result, (SkipMarker, list, tuple)):
                return library.skip_condition(result)
            return Unknown(is_unsure(result))

        answers = self._ask(scope, ("skips", decorator), compute)
        if not answers.traits & READ_VERSION and _NAMES_A_TORCH_VERSION.search(scope.module.source_of(decorator)):
            return Answers(unsure=self.timeline.everything)
        return answers


def is_type_checking(test: ast.AST) -> bool:
    name = last_name(test)
    return bool(re.fullmatch("_?TYPE_CHECKING|MYPY", name))
