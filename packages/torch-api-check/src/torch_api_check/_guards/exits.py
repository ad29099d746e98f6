"""Finds the torch versions on which a block of statements is left early.

A block is left by ``return``, ``raise``, ``continue``, ``break``, or a call that raises on purpose.

A *point* is one version of torch, and a set of points is an integer with one bit for each (see `_data.releases`). A
`Doubt` is a guard that depends on torch but could not be evaluated.
"""

import ast
from collections.abc import Sequence
from typing import NamedTuple

from .._evaluation.evaluation import UNSURE_EXIT
from .._names.exceptions import CATCH_ALL, caught_by, caught_in, is_probe
from .._names.meanings import Foreign, TorchName, Variable
from .._source.scopes import Scope, implied, statements_in
from .conditions import Answers, Conditions
from .doubts import Doubt, Lack, covered_by, doubt_at, doubts_of
from .options import Refusal, option_of, refusal

_MAX_KEPT = 30
"""Each tuple in `Exits` keeps only this many of its latest items, so that a long function takes linear time."""


class Exits(NamedTuple):
    proved: int = 0
    """The bit set of torch versions on which the block is always left early."""
    doubts: tuple[Doubt, ...] = ()
    refusals: tuple[Refusal, ...] = ()
    tests: tuple[tuple[ast.expr, Scope], ...] = ()
    """The conditions of all early exits, whether or not they depend on torch's version."""

    def then(self, later: "Exits") -> "Exits":
        if later == NEVER:
            return self
        return Exits(
            self.proved | later.proved,
            (*self.doubts, *later.doubts)[-_MAX_KEPT:],
            (*self.refusals, *later.refusals)[-_MAX_KEPT:],
            (*self.tests, *later.tests)[-_MAX_KEPT:],
        )


NEVER = Exits()


class ExitFinder:
    def __init__(self, conditions: Conditions) -> None:
        self._conditions, self._resolver = conditions, conditions.world.resolver
        self._timeline = conditions.timeline
        self._always = Exits(conditions.timeline.everything)

    def before(self, body: list[ast.stmt], index: int, scope: Scope) -> Exits:
        """Return the early exits in the first `index` statements of `body`."""
        totals: list[Exits] = scope.module.cache.setdefault(("before", body[0]), [NEVER])
        while len(totals) <= index:
            exits = self._in_block(body[len(totals) - 1], body, scope)
            # In a notebook, a user can still run the cells after one that raises. A top-level exit therefore counts
            # only if it enforces a minimum version, which the newest torch passes.
            stops = exits.proved & self._timeline.newest and body is scope.module.scope.node.body
            totals.append(totals[-1].then(NEVER if stops and scope.module.text.origins else exits))
        return totals[index]

    def of_block(self, body: Sequence[ast.stmt], scope: Scope) -> Exits:
        total = NEVER
        for statement in body:
            total = total.then(self._in_block(statement, body, scope))
        return total

    def of_call(self, call: ast.Call, scope: Scope) -> Exits:
        answers = self._conditions.refuses(call, scope)
        return Exits(answers.true, (doubt_at(call, scope, answers.unsure, Lack.TOO_OLD),) if answers.unsure else ())

    def _in_block(self, node: ast.stmt, body: Sequence[ast.stmt], scope: Scope) -> Exits:
        # Code after a `with` that ends in `return` is not dead: it runs if the context manager suppresses an exception.
        # torch's context managers never do.
        if (
            isinstance(node, (ast.With, ast.AsyncWith))
            and node is not body[-1]
            and isinstance(node.body[-1], (ast.Return, ast.Raise))
        ):
            managers = (getattr(item.context_expr, "func", item.context_expr) for item in node.items)
            if not all(isinstance(self._resolver.expression(each, scope), TorchName) for each in managers):
                return NEVER
        return self._of(node, scope)

    def _of(self, node: ast.stmt, scope: Scope) -> Exits:
        key = (Exits, node)
        if key not in scope.module.cache:
            scope.module.cache[key] = self._find(node, scope)
        exits: Exits = scope.module.cache[key]
        return exits

    def _find(self, node: ast.stmt, scope: Scope) -> Exits:
        match node:
            case ast.Return() | ast.Raise() | ast.Continue() | ast.Break():
                return self._always
            case ast.Assert():
                return self._branch(node.test, False, self._always, Lack.TOO_OLD, scope)
            case ast.Expr(
                value=ast.Call(func=ast.Attribute(attr="assertTrue" | "_check" | "_assert"), args=[test, *_])
            ):
                return self._branch(test, False, self._always, Lack.TOO_OLD, scope)
            case ast.Expr(value=ast.BoolOp(op=ast.Or(), values=[test, ast.Call() as call])):  # as in `NEW or exit()`
                return self._branch(test, False, self.of_call(call, scope), Lack.TOO_OLD, scope)
            case ast.If():
                return self._if(node, scope)
            case ast.With() | ast.AsyncWith():
                if not any(caught_in(item.context_expr, scope, self._resolver) for item in node.items):
                    return self.of_block(node.body, scope)
            case ast.Try():
                return self._try(node, scope)
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name() as owner, attr="error" | "exit")) as call):
                return self._parser_error(owner, call, scope).then(self.of_call(call, scope))
            case ast.Expr(value=ast.Call() as call):
                return self.of_call(call, scope)
            case ast.Assign(
                value=ast.Call(func=ast.Attribute(attr="importorskip") | ast.Name(id="importorskip")) as call
            ):
                return self.of_call(call, scope)
        return NEVER

    def _parser_error(self, owner: ast.Name, call: ast.Call, scope: Scope) -> Exits:
        """Return the exits of ``parser.error(...)``, which ends the program if `owner` is an argparse parser.

        If `owner` is a parameter of the function, its type is not known, so the call only counts as a possible exit.
        """
        holder = scope.holder(owner.id)
        if holder and owner.id in holder.parameters and isinstance(self._resolver.name(owner.id, scope), Variable):
            return Exits(doubts=(doubt_at(call, scope, self._timeline.everything, Lack.TOO_OLD),))
        for node in holder.definitions(owner.id) if holder else ():
            if holder and isinstance(node, ast.Assign) and isinstance(node.value, ast.Call):
                maker = self._resolver.expression(node.value.func, holder)
                if isinstance(maker, Foreign) and maker.name.endswith("ArgumentParser"):
                    return self._always
        return NEVER

    def _if(self, node: ast.If, scope: Scope) -> Exits:
        body, orelse = self.of_block(node.body, scope), self.of_block(node.orelse, scope)
        total = Exits(body.proved & orelse.proved)
        for holds, exits, other, block in ((True, body, orelse, node.body), (False, orelse, body, node.orelse)):
            if exits != NEVER:
                total = total.then(self._branch(node.test, holds, exits, _what_follows(block), scope))
                total = total.then(Exits(doubts=_within(exits.doubts, other.proved)))
        return total

    def _branch(self, test: ast.expr, holds: bool, exits: Exits, covers: Lack, scope: Scope) -> Exits:
        """Return the exits of a statement whose branch, with the exits `exits`, runs if `test` evaluates to `holds`."""
        answers, recorded = self._conditions.of(test, scope).given(holds), self._timeline.recorded
        leaving = exits.proved
        for doubt in exits.doubts:
            leaving |= doubt.points
        unanswered = _within(doubts_of(test, not holds, scope, self._conditions, covers), leaving)
        doubts = _within(exits.doubts, answers.true)
        # The torch versions on which something else, such as a user's option, decides whether the branch is taken.
        optional = self._timeline.everything & ~(answers.true | answers.false)
        differs = recorded & answers.false or recorded & ~exits.proved
        if not (unanswered or exits.doubts or exits.refusals or (differs and exits.proved & optional)):
            return Exits(exits.proved & answers.true, doubts, (), ((test, scope),))
        parts = [(part, truth, self._conditions.of(part, scope)) for part, truth in implied(test, holds)]
        options = frozenset(option_of(part, truth, scope) for part, truth, said in parts if _is_an_option(said))
        refusals = [
            each._replace(
                options=each.options | options,
                points=each.points & ~answers.false,
                is_certain=each.is_certain and not answers.unsure,
            )
            for each in exits.refusals
        ]
        if not options:
            return Exits(
                exits.proved & answers.true, (*doubts, *unanswered), tuple(refusals), (*exits.tests, (test, scope))
            )
        if differs and (refused := exits.proved & optional & ~answers.unsure):
            refusals.append(refusal(options, doubt_at(test, scope, refused, Lack.TOO_OLD), is_certain=True))
        refusals += [
            refusal(options, doubt, is_certain=False) for doubt in (*unanswered, *_within(exits.doubts, optional))
        ]
        return Exits(exits.proved & answers.true, doubts, tuple(refusals), (*exits.tests, (test, scope)))

    def _try(self, node: ast.Try, scope: Scope) -> Exits:
        # A handler may catch what the body raises, but it cannot undo a return.
        ends = not node.handlers or isinstance(node.body[-1], ast.Return)
        success = self.of_block([*node.body, *node.orelse] if ends else node.orelse, scope)
        handlers = [(handler, self.of_block(handler.body, scope)) for handler in node.handlers]
        if success == NEVER and all(exits == NEVER for _, exits in handlers):
            return NEVER
        proved, doubts, failed = success.proved, list(success.doubts), 0
        for handler, exits in handlers:
            fails = self._conditions.fails_with(node.body, handler, scope)
            proved &= fails.false | exits.proved
            failed |= fails.true & exits.proved
            # If only one of the body and the handler exits, the `try` may select the releases that run the code after
            # it. But a handler that exits on any `Exception` is not a test of torch, even if the body calls torch.
            caught = caught_by(handler.type, scope, self._resolver)
            is_a_test = success.proved or fails.traits & UNSURE_EXIT or is_probe(caught - CATCH_ALL)
            if is_a_test and (unsure := fails.unsure & (exits.proved ^ success.proved)):
                most = Lack.REMOVED if success.proved else Lack.TOO_OLD
                doubts.append(
                    doubt_at(node, scope, unsure, min(most, covered_by(node, fails, scope, self._conditions)))
                )
        return Exits(proved | failed, tuple(doubts), success.refusals, success.tests)


def _is_an_option(answers: Answers) -> bool:
    return not (answers.true or answers.false or answers.unsure)


def _within(doubts: Sequence[Doubt], points: int) -> tuple[Doubt, ...]:
    return tuple(doubt._replace(points=doubt.points & points) for doubt in doubts if doubt.points & points)


def _what_follows(block: list[ast.stmt]) -> Lack:
    """Return the highest `Lack` against which an early exit in `block` may protect the code after it.

    Code after a ``return`` may be the fallback for older releases, so it may use a name that torch has removed. A
    ``raise`` is assumed to enforce a minimum version, so it protects only names that torch added later.
    """
    goes_on = any(isinstance(node, (ast.Return, ast.Continue, ast.Break)) for node in statements_in(block))
    return Lack.REMOVED if goes_on else Lack.TOO_OLD
