"""dead-check: a version check that is proved to have the same result on every supported release.

A `Sheet` holds what a rule may ask about the file being checked, and collects the findings.
"""

import ast
import re

from .._data.api import dotted
from .._evaluation.evaluation import READ_BUILD, READ_COMPANION, READ_INSTALL
from .._fixes import dead_checks
from .._fixes.edits import Draft, NoFix
from .._guards.proof import Proofs
from .._names.meanings import TorchName
from .._source.scopes import Scope, is_shadowed, start
from .._uses.records import Check
from .sheet import Sheet
from .wording import quoted

RULE = "dead-check"


def check(candidate: Check, scope: Scope, sheet: Sheet) -> bool:
    """Report `candidate` if it has the same result on every supported release. Returns whether it does."""
    node, decides = candidate
    if RULE not in sheet.rules or isinstance(node, ast.BoolOp):
        return False
    answers, timeline = sheet.conditions.of(node, scope), sheet.timeline
    # A check is dead only if its result is constant from the oldest supported release on, and differed on some older
    # release.
    from_now_on = timeline.from_oldest(sheet.supported)
    holds = not from_now_on & ~answers.true
    same = answers.given(holds)
    if from_now_on & ~same.true or not same.false:
        return False
    # The check is not dead if its result depends on how torch was built, or on the installed torchvision or torchaudio.
    if answers.traits & (READ_BUILD | READ_COMPANION):
        return False
    # A check such as `is_torch_available()` is not dead, because it is false where torch is not installed. But if the
    # check names a release, assume that the release is what it tests.
    if answers.traits & READ_INSTALL and not _names_a_release(node):
        return False
    if isinstance(node, ast.Call) and not decides and not sheet.conditions.is_boolean(node, scope):
        return False
    proofs = Proofs(sheet.conditions.world, sheet.supported)
    if not proofs.confirms(node, scope, holds) or _reads_an_inner_variable(node, sheet):
        return False

    def repair(draft: Draft) -> None:
        # Leave a wrong check such as `major >= 1 and minor >= 12` whole. Without its dead half, the wrong-check rule
        # would no longer recognise it.
        parent = draft.ancestors(node)[0]
        if isinstance(parent, ast.BoolOp) and sheet.conditions.mistaken(parent, scope) & from_now_on:
            raise NoFix
        draft.risks(proofs.risk(node, scope))
        dead_checks.remove(draft, node, holds, scope, proofs)

    releases = timeline.describe(sheet.supported)
    message = f"{quoted(sheet.module, node)} is {str(holds).lower()} on every supported release ({releases})"
    advice = _what_can_go(node, holds, decides)
    sheet.add(node, RULE, _subject(node, scope, sheet), sheet.supported, message, advice, repair)
    return True


def _reads_an_inner_variable(node: ast.expr, sheet: Sheet) -> bool:
    """Return whether the check `node` reads a variable of an enclosing lambda or comprehension.

    An evaluation would mistake that variable for an outer one of the same name.
    """
    statement = sheet.module.statement_at(start(node))
    assert statement is not None
    inner = (part for part in ast.walk(statement) if isinstance(part, ast.Lambda) or hasattr(part, "generators"))
    around = [part for part in inner if node in ast.walk(part)]
    return any(is_shadowed(part.id, around) for part in ast.walk(node) if isinstance(part, ast.Name))


def _names_a_release(node: ast.expr) -> bool:
    return any(isinstance(part, ast.Constant) and re.search(r"\d", str(part.value)) for part in ast.walk(node))


def _subject(node: ast.expr, scope: Scope, sheet: Sheet) -> str:
    """Return the torch name that the check `node` tests: the name in a ``hasattr``, or else ``torch.__version__``."""
    match node:
        case ast.Call(func=ast.Name(id="hasattr"), args=[owner, ast.Constant(value=str(member))]):
            if isinstance(meaning := sheet.conditions.world.resolver.expression(owner, scope), TorchName):
                return dotted((*meaning.name, member))
    return "torch.__version__"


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
    """Return the truth value of `test` given that its operand `part` is `holds`, or None if that does not decide it."""
    if isinstance(test, ast.UnaryOp):
        inner = _outcome(test.operand, part, holds)
        return None if inner is None else not inner
    if isinstance(test, ast.BoolOp):
        decisive = isinstance(test.op, ast.Or)
        return decisive if any(_outcome(operand, part, holds) is decisive for operand in test.values) else None
    return holds if test is part else None
