"""The layer of the interpreter that runs statements.

Where it cannot tell which branch is taken, it runs each and keeps the values that they agree on.
"""

import ast
import functools
import re
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from .._source.scopes import (
    DEFINITIONS,
    MUTATING_METHODS,
    Function,
    Scope,
    blocks,
    last_name,
    start,
    variable_name,
)
from . import operations
from .expressions import CALLED
from .machine import MAY_RAISE, RAISING, READ_VERSION, UNSURE_RAISE, USED_TORCH
from .values import (
    UNKNOWN,
    UNSURE,
    Frame,
    OwnClass,
    OwnFunction,
    Raised,
    catches,
    is_plain,
    is_probe,
    is_unsure,
    join_all,
    truth,
)
from .variables import Variables

_SOUNDS_LIKE_A_GUARD = re.compile(
    r"require|check|assert|ensure|verify|valid|version|torch|support|need|guard|skip|raise|fail|exit|quit|error|import",
    re.IGNORECASE,
)


def may_be_a_guard(call: ast.expr, scope: Scope) -> bool:
    """Whether a call whose result is unused is worth following, to see if it raises."""
    if not isinstance(call, ast.Call):
        return False
    if isinstance(call.func, ast.Name):
        binders = scope.module.scope.binders.get(call.func.id, ())
        return bool(_SOUNDS_LIKE_A_GUARD.search(call.func.id)) or any(isinstance(node, Function) for node in binders)
    return isinstance(call.func, ast.Attribute) and bool(_SOUNDS_LIKE_A_GUARD.search(call.func.attr))


class Statements(Variables):
    @abstractmethod
    def _import(self, node: ast.Import | ast.ImportFrom, frame: Frame) -> None: ...

    def run(self, body: Sequence[ast.stmt], frame: Frame) -> bool:
        """Run statements. Returns False if every path through them returns."""
        for statement in body:
            is_wanted = not frame.only or frame.only in frame.scope.names_bound_in.get(statement, ())
            # In a try, any statement may decide whether the ones after it run.
            may_raise = frame.depth_of_try and not isinstance(statement, (ast.Return, *DEFINITIONS))
            if not (is_wanted or may_raise):
                continue
            self.step()
            frame.position = start(statement)
            if not self._statement(statement, frame):
                return False
        return True

    def _statement(self, node: ast.stmt, frame: Frame) -> bool:
        match node:
            case ast.Assign() | ast.AnnAssign() if node.value:
                value = self.evaluate(node.value, frame)
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    self.assign(target, value, frame)
            case ast.AugAssign():
                self.assign(node.target, self.evaluate(ast.BinOp(node.target, node.op, node.value), frame), frame)
            case ast.Expr(value=ast.Call(func=ast.Attribute() as method) as call) if method.attr in MUTATING_METHODS:
                arguments = [UNKNOWN] if call.keywords else [self.evaluate(argument, frame) for argument in call.args]
                self._change(method.value, method.attr, arguments, frame)
            case ast.Expr() if frame.depth_of_try or may_be_a_guard(node.value, frame.scope):
                if is_unsure(self.evaluate(node.value, frame)):
                    self.traits |= RAISING
            case ast.Return():
                frame.returned.append(node.value and self.evaluate(node.value, frame))
                return False
            case ast.Raise():
                raised = node.exc.func if isinstance(node.exc, ast.Call) else node.exc
                raise Raised(last_name(raised) or "Exception")
            case ast.Assert():
                test = self.evaluate(node.test, frame)
                if truth(test) is False:
                    raise Raised("AssertionError")
                if truth(test) is None:
                    self.traits |= RAISING if is_unsure(test) else MAY_RAISE
            case ast.If():
                return self._if(node, frame)
            case ast.Try():
                return self._try(node.body, node.handlers, node.orelse, frame) and self.run(node.finalbody, frame)
            case ast.With(items=[ast.withitem(context_expr=ast.Call() as call)]) if "suppress" in ast.dump(call.func):
                return self._try(node.body, [ast.ExceptHandler(ast.Tuple(call.args), None, [])], [], frame)
            case ast.With() | ast.AsyncWith():
                self._bind_heading(node, frame)
                return self.run(node.body, frame)
            case ast.For() if not any(isinstance(inner, (ast.Break, ast.Continue)) for inner in ast.walk(node)):
                if (items := operations.items(self.evaluate(node.iter, frame))) is None:
                    return self._any_block(node, frame)
                for item in items:
                    self.assign(node.target, item, frame)
                    if not self.run(node.body, frame):
                        return False
                return self.run(node.orelse, frame)
            case ast.Import() | ast.ImportFrom():
                self._import(node, frame)
            case ast.ClassDef():
                self._store(node.name, OwnClass(frame.scope.child(node)), frame)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._store(
                    node.name, OwnFunction(frame.scope.child(node), outer=frame if frame.is_call else None), frame
                )
            case _ if any(blocks(node)):
                return self._any_block(node, frame)
        return True

    def _any_block(self, node: ast.stmt, frame: Frame) -> bool:
        """A loop or ``match`` that is not followed exactly: any one of its blocks runs, or none."""
        heading = getattr(node, "iter", None) or getattr(node, "test", None) or getattr(node, "subject", None)
        unsure = bool(heading and self.operands([heading], frame)[1])
        self._bind_heading(node, frame)
        return self._either([functools.partial(self.run, block, frame) for block in (*blocks(node), [])], unsure, frame)

    def _if(self, node: ast.If, frame: Frame) -> bool:
        test = self.evaluate(node.test, frame)
        if (known := truth(test)) is not None:
            return self.run(node.body if known else node.orelse, frame)
        before = frame.variables.get(frame.only or "")
        branches = [functools.partial(self.run, block, frame) for block in (node.body, node.orelse)]
        goes_on = self._either(branches, is_unsure(test), frame)
        # `if flag and not NEW_TORCH: flag = False` leaves flag false on an old torch, whichever branch ran.
        if frame.only and self.traits & READ_VERSION and frame.variables.get(frame.only) != before:
            words = {variable_name(part) for part in ast.walk(node.test)}
            if frame.only in words and self._overrides(node, frame):
                self._store(frame.only, UNSURE, frame)
        return goes_on

    def _overrides(self, node: ast.If, frame: Frame) -> bool:
        """Whether the body of an ``if`` sets the frame's variable to a constant at this point."""
        trial = Frame(frame.scope, only=frame.only)
        try:
            self.run(node.body, trial)
        except Raised:
            return False
        return frame.only in trial.variables and is_plain(trial.variables[frame.only][0])

    def _either(self, branches: Sequence[Callable[[], bool]], unsure: bool, frame: Frame) -> bool:
        """Run each branch from the same state, and keep what those that go on agree on."""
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
            self.traits |= RAISING if unsure else MAY_RAISE
            if len(raised) == len(branches) or any(error.name == CALLED for error in raised):
                raise min(raised, key=lambda error: error.name != CALLED)
        frame.returns_unsure |= unsure and len(frame.returned) > returns
        for name in {name for state in states for name in state}:
            stored = [state[name] for state in states if name in state]
            if any(item is not before.get(name) for item in stored):
                before[name] = (join_all([value for value, _ in stored], unsure), self.traits)
        return bool(states)

    def _try(
        self, body: list[ast.stmt], handlers: list[ast.ExceptHandler], orelse: list[ast.stmt], frame: Frame
    ) -> bool:
        before, earlier = dict(frame.variables), self.traits
        self.traits &= ~(RAISING | USED_TORCH)
        frame.depth_of_try += 1
        failure, goes_on = None, False
        try:
            goes_on = self.run(body, frame)
        except Raised as raised:
            failure = raised
        finally:
            frame.depth_of_try -= 1
        traits, self.traits = self.traits, self.traits & ~RAISING | earlier
        if failure:
            handler = next((handler for handler in handlers if catches(handler.type, failure.name)), None)
            if handler is None or failure.name == CALLED:
                raise failure
            return self.run(handler.body, frame)

        def succeed() -> bool:
            return goes_on and self.run(orelse, frame)

        def fail(handler: ast.ExceptHandler) -> bool:
            frame.variables = dict(before)
            return self.run(handler.body, frame)

        probes = any(map(is_probe, handlers))
        if probes and traits & USED_TORCH:
            self.traits |= READ_VERSION  # The outcome is a fact about torch, even where all recorded releases agree.
        if not traits & MAY_RAISE:
            return succeed()
        unsure = bool(traits & UNSURE_RAISE) and probes
        return self._either([succeed, *(functools.partial(fail, handler) for handler in handlers)], unsure, frame)
