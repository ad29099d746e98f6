"""Replaces a dead check with its result, and simplifies the code around it.

A *dead check* is a version check that gives the same result on every supported torch release. The edits go into a
`Draft`, which collects the edits of one fix.
"""

import ast
import itertools
from collections.abc import Sequence

from .._guards.proof import Proofs
from .._names.meanings import Foreign
from .._names.other_packages import RUNS_IF
from .._source.scopes import Function, Scope, last_name
from . import branches
from .edits import Draft, Located, NoFix


def remove(draft: Draft, node: ast.expr, holds: bool, scope: Scope, proofs: Proofs) -> None:
    _Simplifier(draft, scope, proofs).settle(node, holds, proofs.is_boolean(node, scope), draft.ancestors(node))


class _Simplifier:
    def __init__(self, draft: Draft, scope: Scope, proofs: Proofs) -> None:
        self.draft, self.scope, self.proofs = draft, scope, proofs

    def settle(self, node: ast.expr, holds: bool, is_bool: bool, around: Sequence[ast.AST]) -> None:
        """Simplify the code around the condition `node`, whose truth value is always `holds`.

        `is_bool` says that its value is exactly True or False. `around` lists its ancestors, starting with the parent.
        """
        draft, parent = self.draft, around[0]
        if any(isinstance(part, (ast.NamedExpr, ast.Await, ast.Yield, ast.YieldFrom)) for part in ast.walk(node)):
            raise NoFix
        draft.claim(node.lineno, node.end_lineno)
        is_test = getattr(parent, "test", None) is node
        if isinstance(parent, ast.UnaryOp) and isinstance(parent.op, ast.Not):
            self.settle(parent, not holds, True, around[1:])
        elif isinstance(parent, ast.BoolOp):
            self._operand(parent, node, holds, is_bool, around[1:])
        elif isinstance(parent, ast.If):
            branches.settle_if(draft, parent, holds)
        elif isinstance(parent, ast.IfExp) and is_test:
            self._choose(parent, holds, around[1:])
        elif isinstance(parent, ast.Expr) or (isinstance(parent, ast.Assert) and is_test):
            if isinstance(parent, ast.Assert) and not holds:
                # The assertion always fails. The user must decide whether to delete it or the code after it.
                raise NoFix
            branches.forget(draft, parent, [parent])
            branches.remove_statement(draft, parent)
        elif marker := self._marker(node, around):
            self._drop_marker(marker, node, holds, around[around.index(marker) + 1 :])
        elif (isinstance(parent, ast.While) and not holds) or not (is_bool or self._only_truth_matters(node, around)):
            raise NoFix
        elif isinstance(parent, ast.Assign) and self._is_unread_local(parent):
            branches.remove_statement(draft, parent)
        else:
            self._write(node, str(holds), around)

    def _write(self, node: ast.expr, text: str, around: Sequence[ast.AST]) -> None:
        self.draft.rewrite(self.draft.start(node), self.draft.end(node), text)
        self._drop_parentheses(node, around[0])
        self._note_flag(around)

    def _note_flag(self, around: Sequence[ast.AST]) -> None:
        statement = next(each for each in around if isinstance(each, ast.stmt))
        if isinstance(statement, (ast.Assign, ast.AnnAssign, ast.Return)) and not isinstance(around[0], ast.keyword):
            branches.note_flag(self.draft, statement)
        # The empty name marks a constant that may flow somewhere without a name, such as into a call's argument.
        self.draft.settles.add("")

    def _operand(
        self, whole: ast.BoolOp, node: ast.expr, holds: bool, is_bool: bool, around: Sequence[ast.AST]
    ) -> None:
        draft, values, index = self.draft, whole.values, whole.values.index(node)
        is_or = isinstance(whole.op, ast.Or)
        gaps = [
            draft.around("or" if is_or else "and", draft.end(left), draft.start(right))
            for left, right in itertools.pairwise(values)
        ]
        starts = [draft.start(whole), *(gap[1] for gap in gaps)]
        only_truth = self._only_truth_matters(whole, around)
        draft.claim(whole.lineno, whole.end_lineno)
        if holds == is_or:  # This operand short-circuits the `and` or `or`, so the operands after it never run.
            earlier = values[:index]
            branches.forget(draft, whole, values[index:])
            # In `(x and False) or y`, the left side is always falsy and is discarded, so its exact value is irrelevant.
            outer = around[0]
            is_passed_over = isinstance(outer, ast.BoolOp) and type(outer.op) is not type(whole.op)
            only_truth |= is_passed_over and whole is not getattr(outer, "values", [whole])[-1]
            all_bool = is_bool and all(self.proofs.is_boolean(each, self.scope) for each in earlier)
            if only_truth or all_bool or not earlier:
                for each in earlier:
                    if self.proofs.may_act(each, self.scope):
                        draft.risks(f"`{draft.module.source_of(each)}` would no longer be evaluated")
                self.settle(whole, holds, all_bool, around)
            elif is_bool:
                draft.rewrite(starts[index], draft.end(whole), str(holds))
                self._note_flag(around)
            else:
                raise NoFix
            return
        if node is not values[-1]:
            draft.rewrite(starts[index], starts[index + 1])
        elif only_truth or (is_bool and self.proofs.is_boolean(values[-2], self.scope)):
            draft.rewrite(gaps[-1][0], draft.end(whole))
        elif is_bool:  # `x and True` equals `x` only if `x` is exactly True or False.
            draft.rewrite(starts[index], draft.end(whole), str(holds))
            return
        else:
            raise NoFix
        if len(values) == 2 and _binds_tightly(values[1 - index], around[0]):
            self._drop_parentheses(whole, around[0])

    def _choose(self, node: ast.IfExp, holds: bool, around: Sequence[ast.AST]) -> None:
        draft = self.draft
        kept, gone = (node.body, node.orelse) if holds else (node.orelse, node.body)
        branches.forget(draft, node, [gone])
        draft.claim(node.lineno, node.end_lineno)
        if isinstance(kept, ast.Constant) and isinstance(kept.value, bool):
            self.settle(node, kept.value, True, around)
            return
        if isinstance(around[0], ast.Expr) and isinstance(kept, ast.Constant):
            raise NoFix  # The remaining constant could become a docstring.
        if holds:
            draft.rewrite(draft.around("if", draft.end(node.body), draft.start(node.test))[0], draft.end(node))
        else:
            draft.rewrite(draft.start(node), draft.around("else", draft.end(node.test), draft.start(node.orelse))[1])
        if _binds_tightly(kept, around[0]):
            self._drop_parentheses(node, around[0])

    def _drop_parentheses(self, node: ast.expr, parent: ast.AST) -> None:
        """Remove the parentheses around `node`, which is being replaced by something simpler, if it is on one line."""
        (line, first), (last_line, last) = self.draft.start(node), self.draft.end(node)
        text = self.draft.lines[line - 1]
        is_grouping = isinstance(parent, (ast.If, ast.BoolOp, ast.UnaryOp, ast.Assign, ast.Return, ast.IfExp))
        if is_grouping and line == last_line and text[:first].endswith(" (") and text[last:].startswith(")"):
            self.draft.replace((line, first - 1), (line, first))
            self.draft.replace((line, last), (line, last + 1))

    def _only_truth_matters(self, node: ast.AST, around: Sequence[ast.AST]) -> bool:
        parent = around[0]
        if isinstance(parent, ast.BoolOp):
            return self._only_truth_matters(parent, around[1:])
        if isinstance(parent, ast.UnaryOp):
            return isinstance(parent.op, ast.Not)
        tests = [getattr(parent, "test", None), getattr(parent, "guard", None), *getattr(parent, "ifs", ())]
        return node in tests or self._marker(node, around) is not None

    def _is_unread_local(self, node: ast.Assign) -> bool:
        function = self.scope.node
        if not isinstance(function, Function) or len(node.targets) > 1 or not isinstance(node.targets[0], ast.Name):
            return False
        words = {node.targets[0].id, "locals", "vars", "eval", "exec"}
        others = (part for part in ast.walk(function) if part is not node.targets[0])
        return not any(isinstance(part, (ast.Global, ast.Nonlocal)) or last_name(part) in words for part in others)

    def _marker(self, node: ast.AST, around: Sequence[ast.AST]) -> ast.Call | None:
        """Return the call such as ``pytest.mark.skipif(...)`` whose condition is `node`, or None."""
        by_keyword = isinstance(around[0], ast.keyword) and around[0].arg == "condition"
        call = around[by_keyword]
        if isinstance(call, ast.Call) and (by_keyword or call.args[:1] == [node]) and self._callee(call) in RUNS_IF:
            return call
        return None

    def _callee(self, call: ast.Call) -> str:
        meaning = self.proofs.resolver.expression(call.func, self.scope)
        return meaning.name if isinstance(meaning, Foreign) else ""

    def _drop_marker(self, marker: ast.Call, node: ast.expr, holds: bool, around: Sequence[ast.AST]) -> None:
        draft, parent, name = self.draft, around[0], self._callee(marker)
        if holds != RUNS_IF[name]:
            raise NoFix  # The marker always applies, so the user must decide whether to delete the test.
        is_alone = name == "unittest.skipIf" or name == "unittest.skipUnless" or len(marker.args) <= 1
        line = draft.lines[marker.lineno - 1]
        if (
            is_alone
            and marker in getattr(parent, "decorator_list", ())
            and line[: draft.start(marker)[1]].strip() == "@"
        ):
            draft.delete_lines(marker.lineno, draft.end(marker)[0])
        elif is_alone and isinstance(parent, ast.Assign) and self._is_the_only_pytestmark(parent):
            branches.remove_statement(draft, parent)
        elif (
            is_alone and isinstance(parent, ast.keyword) and parent.arg == "marks" and getattr(around[1], "args", None)
        ):
            assert isinstance(around[1], ast.Call)
            items: list[Located] = [*around[1].args, *around[1].keywords]
            draft.remove_item(parent, sorted(items, key=draft.start))
            draft.claim(around[1].lineno, around[1].end_lineno)
        elif is_alone and isinstance(parent, ast.List) and len(parent.elts) > 1 and _holds_marks(around[1]):
            draft.remove_item(marker, list(parent.elts))
            draft.claim(parent.lineno, parent.end_lineno)
        # Keep the marker and make its condition constant. A marker stored in a variable may be imported elsewhere.
        else:
            draft.rewrite(draft.start(node), draft.end(node), str(holds))

    def _is_the_only_pytestmark(self, node: ast.Assign) -> bool:
        names = [part for part in self.draft.module.nodes_near("pytestmark") if last_name(part) == "pytestmark"]
        return names == node.targets


def _holds_marks(node: ast.AST) -> bool:
    return getattr(node, "arg", "") == "marks" or list(map(last_name, getattr(node, "targets", ()))) == ["pytestmark"]


def _binds_tightly(node: ast.expr, parent: ast.AST) -> bool:
    """Return whether the expression `node` needs no parentheses as a child of `parent`."""
    is_arithmetic = isinstance(parent, ast.UnaryOp) and not isinstance(parent.op, ast.Not)
    atoms = (ast.Name, ast.Attribute, ast.Call, ast.Constant, ast.Subscript)
    return isinstance(node, atoms) or (isinstance(node, (ast.Compare, ast.UnaryOp)) and not is_arithmetic)
