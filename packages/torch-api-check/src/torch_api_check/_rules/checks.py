"""The rules for version checks: wrong-check and dead-check."""

import ast
import re
from collections.abc import Sequence

from .._data.api import dotted
from .._guards.conditions import Conditions
from .._guards.reach import Reach
from .._guards.values import TorchName
from .._source.scopes import Scope, start
from .._uses.records import Check
from .sheet import Sheet

_NAME = "torch.__version__"
# These ask about more than the version: `is_torch_available()` is false with no torch, and builds differ in what
# torch._C, torch.distributed and torch.version hold.
_ABOUT_THE_INSTALL = re.compile(
    r"(?i:available|installed)\w*(\(\))?$|\b_C\b|\b(distributed|dist|torch\.version), |[\"']distributed"
)


def _contains(outer: ast.expr, inner: ast.expr) -> bool:
    return start(outer) <= start(inner) and (inner.end_lineno, inner.end_col_offset) <= (
        outer.end_lineno,
        outer.end_col_offset,
    )


def _quoted(node: ast.expr, sheet: Sheet) -> str:
    text = sheet.module.source_of(node)
    return f"`{text}`" if len(text) <= 80 else "This check"


class CheckRules:
    def __init__(self, conditions: Conditions, reach: Reach) -> None:
        self._conditions, self._reach, self._timeline = conditions, reach, conditions.timeline

    def apply(self, checks: Sequence[Check], sheet: Sheet) -> None:
        """The walk lists a check after those inside it. Each rule reports only the innermost check that breaks it."""
        deciding = {check.node: check.decides for check in checks if check.decides}
        wrong: ast.expr | None = None
        dead: ast.expr | None = None
        for node in dict.fromkeys(check.node for check in checks):
            if wrong and _contains(node, wrong):
                continue
            scope = sheet.module.scope_at(start(node))
            if self._wrong(node, scope, sheet):
                wrong = node
            elif not (dead and _contains(node, dead)) and self._dead(node, deciding.get(node), scope, sheet):
                dead = node

    def _wrong(self, node: ast.expr, scope: Scope, sheet: Sheet) -> bool:
        # A flag, or a function without arguments, is reported where it is defined.
        if not (isinstance(node, (ast.Compare, ast.BoolOp)) or (isinstance(node, ast.Call) and node.args)):
            return False
        wrong = self._conditions.mistaken(node, scope)
        for part in (node.values if isinstance(node, ast.BoolOp) else ()) if wrong else ():
            wrong &= ~self._conditions.mistaken(part, scope)
        wrong &= sheet.supported
        if wrong:
            wrong &= self._reach.route(sheet.module, node).points
        if not wrong:
            return False
        message = f"{_quoted(node, sheet)} gives the wrong answer on {self._timeline.describe(wrong)}"
        advice = (
            "Compare the major and the minor together, as in `(major, minor) >= (2, 5)`."
            if isinstance(node, ast.BoolOp)
            else (
                "As text or as a float, 2.10 comes before 2.5 and starts like 2.1. "
                'Compare versions, as in `torch.__version__ >= "2.5"`.'
            )
        )
        sheet.add(node, "wrong-check", _NAME, wrong, message, advice)
        return True

    def _dead(self, node: ast.expr, decides: ast.AST | None, scope: Scope, sheet: Sheet) -> bool:
        if "dead-check" not in sheet.rules or isinstance(node, ast.BoolOp):
            return False
        if isinstance(node, ast.Call) and not decides and not isinstance(self._conditions.value(node, scope), bool):
            return False
        answers, timeline = self._conditions.of(node, scope), self._timeline
        # The answer must have changed in the past, and must stay as it is from the oldest supported release on.
        from_now_on = timeline.everything & -(sheet.supported & -sheet.supported)
        for holds, same, opposite in ((True, answers.true, answers.false), (False, answers.false, answers.true)):
            if opposite and not from_now_on & ~same and not _ABOUT_THE_INSTALL.search(sheet.module.source_of(node)):
                releases = timeline.describe(sheet.supported)
                message = f"{_quoted(node, sheet)} is {str(holds).lower()} on every supported release ({releases})"
                advice = _what_can_go(node, holds, decides)
                sheet.add(node, "dead-check", self._subject(node, scope), sheet.supported, message, advice)
                return True
        return False

    def _subject(self, node: ast.expr, scope: Scope) -> str:
        """The torch name that a check asks about."""
        match node:
            case ast.Call(func=ast.Name(id="hasattr"), args=[owner, ast.Constant(value=str(member))]):
                if isinstance(value := self._conditions.value(owner, scope), TorchName):
                    return dotted((*value.name, member))
        return _NAME


def _what_can_go(node: ast.expr, holds: bool, decides: ast.AST | None) -> str:
    outcome = _outcome(decides.test, node, holds) if isinstance(decides, (ast.If, ast.IfExp, ast.Assert)) else None
    if outcome is None:
        return f"Replace it with {holds}, and simplify."
    if isinstance(decides, ast.Assert):
        return "The assertion can go." if outcome else "The assertion always fails."
    if not outcome:
        return "The `if` branch never runs, and can go."
    return (
        "The `else` branch never runs, and can go."
        if getattr(decides, "orelse", None)
        else "The `if` can go: its body always runs."
    )


def _outcome(test: ast.expr, part: ast.expr, holds: bool) -> bool | None:
    """The truth of a whole test, if that of one part settles it."""
    if isinstance(test, ast.UnaryOp):
        inner = _outcome(test.operand, part, holds)
        return None if inner is None else not inner
    if isinstance(test, ast.BoolOp):
        decisive = isinstance(test.op, ast.Or)
        return decisive if any(_outcome(operand, part, holds) is decisive for operand in test.values) else None
    return holds if test is part else None
