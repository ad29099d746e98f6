"""Evaluates statements.

If it is not known which branch of a statement is taken, every branch runs. A variable then keeps its value only if the
branches agree on it.
"""

import ast
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from .._names.exceptions import Caught, catches, caught_by, caught_in, is_aimed, is_probe
from .._names.meanings import Foreign, OwnClass
from .._source.scopes import (
    DEFINITIONS,
    MUTATING_METHODS,
    blocks,
    last_name,
    start,
    statements_in,
    variable_name,
)
from . import definitions, expressions, operations, strict, variables
from .evaluation import (
    ACTS,
    MAY_RAISE,
    RAISING,
    READ_INSTALL,
    READ_VERSION,
    UNSURE_EXIT,
    UNSURE_RAISE,
    USED_CHANGED,
    USED_TORCH,
    Evaluation,
)
from .values import (
    UNKNOWN,
    UNSURE,
    Frame,
    OwnFunction,
    Raised,
    Unknown,
    is_plain,
    is_unsure,
    join_all,
    truth,
)


def run(ev: Evaluation, body: Sequence[ast.stmt], frame: Frame) -> bool:
    """Run the statements in `body`. Returns False if every path through them ends in a ``return``."""
    for statement in body:
        is_wanted = not frame.only or frame.only in frame.scope.names_bound_in.get(statement, ())
        # Inside a `try`, also run the statements that do not bind the wanted variable. Any of them may raise, and so
        # keep the later ones from running.
        may_raise = frame.depth_of_try and not isinstance(statement, (ast.Return, *DEFINITIONS))
        if not (is_wanted or may_raise):
            continue
        ev.step()
        frame.position = start(statement)
        # Give each statement its own `ev.traits`. Otherwise, once one statement had read torch's version, all later
        # variables would seem to depend on the version.
        if not ev.traced(functools.partial(_statement, ev, statement, frame))[0]:
            return False
    return True


def _statement(ev: Evaluation, node: ast.stmt, frame: Frame) -> bool:
    if ev.strict and strict.statement_acts(node, frame.scope):
        ev.traits |= ACTS | MAY_RAISE
    match node:
        case ast.Assign() | ast.AnnAssign() if node.value:
            value = expressions.evaluate(ev, node.value, frame)
            if ev.strict and isinstance(value, (Unknown, Foreign)):
                ev.traits |= MAY_RAISE
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                variables.assign(ev, target, value, frame)
        case ast.AugAssign():
            variables.assign(
                ev, node.target, expressions.evaluate(ev, ast.BinOp(node.target, node.op, node.value), frame), frame
            )
        case ast.Expr(value=ast.Call(func=ast.Attribute() as method) as call) if method.attr in MUTATING_METHODS:
            arguments = (
                [UNKNOWN] if call.keywords else [expressions.evaluate(ev, argument, frame) for argument in call.args]
            )
            variables.change(ev, method.value, method.attr, arguments, frame)
        case ast.Expr(value=ast.Call() as call) if ev.dependence.may_refuse(call, frame.scope):
            if is_unsure(expressions.evaluate(ev, call, frame)):
                ev.traits |= RAISING
        case ast.Expr() if frame.depth_of_try or _calls_an_argument(node, frame):
            expressions.evaluate(ev, node.value, frame)
        case ast.Return():
            frame.returned.append(node.value and expressions.evaluate(ev, node.value, frame))
            return False
        case ast.Raise():
            raised = node.exc.func if isinstance(node.exc, ast.Call) else node.exc
            raise Raised(last_name(raised) or "Exception", on_purpose=True)
        case ast.Assert():
            test = expressions.evaluate(ev, node.test, frame)
            if truth(test) is False:
                raise Raised("AssertionError", on_purpose=True)
            if truth(test) is None:
                ev.traits |= (RAISING if is_unsure(test) else MAY_RAISE) | ACTS * ev.strict
        case ast.If():
            return _if(ev, node, frame)
        case ast.Try():
            handlers = [(caught_by(each.type, frame.scope, ev.resolver), each.body) for each in node.handlers]
            return _try(ev, node.body, handlers, node.orelse, frame) and run(ev, node.finalbody, frame)
        case ast.With() if caught := caught_in(node.items[0].context_expr, frame.scope, ev.resolver):
            return _try(ev, node.body, [(caught, [])], [], frame)
        case ast.With() | ast.AsyncWith():
            variables.bind_heading(ev, node, frame)
            return run(ev, node.body, frame)
        case ast.For() if not any(isinstance(inner, (ast.Break, ast.Continue)) for inner in statements_in(node.body)):
            if (items := operations.items(expressions.evaluate(ev, node.iter, frame))) is None:
                return _any_block(ev, node, frame)
            for item in items:
                # Bind the loop's variable even if `frame.only` limits the run to the statements that bind another
                # variable.
                variables.assign(ev, node.target, item, dataclasses.replace(frame, only=None))
                if not run(ev, node.body, frame):
                    return False
            return run(ev, node.orelse, frame)
        case ast.Import() | ast.ImportFrom():
            definitions.run_import(ev, node, frame)
        case ast.ClassDef():
            variables.store(ev, node.name, OwnClass(frame.scope.child(node)), frame)
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            variables.store(
                ev, node.name, OwnFunction(frame.scope.child(node), outer=frame if frame.is_call else None), frame
            )
        case _ if any(blocks(node)):
            return _any_block(ev, node, frame)
    return True


def _calls_an_argument(node: ast.Expr, frame: Frame) -> bool:
    """Return whether `node` calls a function that was passed as an argument, as a decorator's wrapper does."""
    name = last_name(getattr(node.value, "func", None))
    holder = frame.scope.holder(name)
    return holder is not None and name in holder.parameters


def _any_block(ev: Evaluation, node: ast.stmt, frame: Frame) -> bool:
    """Run a loop or ``match`` whose path is not known, assuming that any one of its blocks runs, or none."""
    heading = getattr(node, "iter", None) or getattr(node, "test", None) or getattr(node, "subject", None)
    unsure = bool(heading and expressions.operands(ev, [heading], frame)[1])
    variables.bind_heading(ev, node, frame)
    return _either(ev, [functools.partial(run, ev, block, frame) for block in (*blocks(node), [])], unsure, frame)


def _if(ev: Evaluation, node: ast.If, frame: Frame) -> bool:
    test = expressions.evaluate(ev, node.test, frame)
    if (known := truth(test)) is not None:
        return run(ev, node.body if known else node.orelse, frame)
    before = frame.variables.get(frame.only or "")
    branches = [functools.partial(run, ev, block, frame) for block in (node.body, node.orelse)]
    goes_on = _either(ev, branches, is_unsure(test), frame)
    # After `if flag and not NEW_TORCH: flag = False`, `flag` is false on an old torch whichever branch ran. The
    # variable therefore depends on torch's version.
    if frame.only and ev.traits & READ_VERSION and frame.variables.get(frame.only) != before:
        words = {variable_name(part) for part in ast.walk(node.test)}
        if frame.only in words and _overrides(ev, node, frame):
            variables.store(ev, frame.only, UNSURE, frame)
    return goes_on


def _overrides(ev: Evaluation, node: ast.If, frame: Frame) -> bool:
    """Return whether the body of `node` sets the variable `frame.only` to a constant on the assumed torch version."""
    trial = Frame(frame.scope, only=frame.only)
    try:
        run(ev, node.body, trial)
    except Raised:
        return False
    return frame.only in trial.variables and is_plain(trial.variables[frame.only][0])


def _either(ev: Evaluation, branches: Sequence[Callable[[], bool]], unsure: bool, frame: Frame) -> bool:
    """Run each of `branches` from the same state, and merge the variables of those that do not return or raise.

    Returns whether any branch goes on to the next statement. `unsure` says that torch's version picks the branch.
    """
    before, returns = frame.variables, len(frame.returned)
    states: list[dict[str, tuple[Any, int]]] = []
    raised: list[Raised] = []
    for branch in branches:
        frame.variables = dict(before)
        try:
            if branch():
                states.append(frame.variables)
        except Raised as error:
            raised.append(error)
    frame.variables = before
    if raised:
        ev.traits |= (RAISING if unsure else MAY_RAISE) | ACTS * ev.strict
        if len(raised) == len(branches) or any(error.name == expressions.CALLED for error in raised):
            raise min(raised, key=lambda error: error.name != expressions.CALLED)
    frame.returns_unsure |= unsure and len(frame.returned) > returns
    for name in {name for state in states for name in state}:
        stored = [state[name] for state in states if name in state]
        if any(item is not before.get(name) for item in stored):
            before[name] = (join_all([value for value, _ in stored], unsure), ev.traits)
    return bool(states)


def may_test_torch(caught: Caught, body: list[ast.stmt], traits: int) -> bool:
    """Return whether a ``try`` that catches `caught` may be a test of torch. `traits` come from evaluating `body`."""
    return is_aimed(caught, body) or bool(is_probe(caught) and traits & USED_CHANGED)


def _try(
    ev: Evaluation,
    body: list[ast.stmt],
    handlers: list[tuple[Caught, list[ast.stmt]]],
    orelse: list[ast.stmt],
    frame: Frame,
) -> bool:
    before, earlier = dict(frame.variables), ev.traits
    ev.traits &= ~(RAISING | USED_TORCH | USED_CHANGED)
    frame.depth_of_try += 1
    failure, goes_on = None, False
    try:
        goes_on = run(ev, body, frame)
    except Raised as raised:
        failure = raised
    finally:
        frame.depth_of_try -= 1
    traits, ev.traits = ev.traits, ev.traits & ~RAISING | earlier
    probes = any(is_probe(caught) for caught, _ in handlers)
    is_a_test = any(may_test_torch(caught, body, traits) for caught, _ in handlers)
    if is_a_test and traits & USED_TORCH:
        # A `try` that catches a missing torch name is a version check, even if all known releases have the name.
        ev.traits |= READ_VERSION
    if ev.strict and probes and any(strict.needs_torch(node) for node in statements_in(body)):
        ev.traits |= READ_INSTALL
    if failure:
        handler = next((block for caught, block in handlers if catches(caught, failure.name)), None)
        if handler is None or failure.name == expressions.CALLED:
            raise failure
        return run(ev, handler, frame)

    def succeed() -> bool:
        return goes_on and run(ev, orelse, frame)

    def fail(handler: list[ast.stmt]) -> bool:
        frame.variables = dict(before)
        return run(ev, handler, frame)

    if not traits & MAY_RAISE:
        return succeed()
    unsure = bool(traits & UNSURE_RAISE and is_a_test) or bool(traits & UNSURE_EXIT and probes)
    return _either(ev, [succeed, *(functools.partial(fail, block) for _, block in handlers)], unsure, frame)
