"""wrong-check: a version check that gives the wrong answer on a supported release.

A `Sheet` holds what a rule may ask about the file being checked, and collects the findings.
"""

import ast

from .._evaluation.evaluation import READ_COMPANION
from .._fixes.comparisons import repair
from .._source.scopes import Scope
from .._uses.records import Check
from .sheet import Sheet
from .wording import quoted

RULE = "wrong-check"


def check(candidate: Check, scope: Scope, sheet: Sheet) -> bool:
    """Report `candidate` if it gives the wrong answer on a supported release. Returns whether it does."""
    node = candidate.node
    # Skip a plain variable or a call without arguments. Its faulty comparison is reported where it is defined.
    if not (isinstance(node, (ast.Compare, ast.BoolOp)) or (isinstance(node, ast.Call) and node.args)):
        return False
    wrong = sheet.conditions.mistaken(node, scope) & sheet.supported
    for part in node.values if wrong and isinstance(node, ast.BoolOp) else ():
        wrong &= ~sheet.conditions.mistaken(part, scope)
    if not (wrong := wrong and wrong & sheet.analysis.reach.route(sheet.module, node).points):
        return False
    message = f"{quoted(sheet.module, node)} gives the wrong answer on {sheet.timeline.describe(wrong)}"
    advice = (
        "Compare the major and the minor together, as in `(major, minor) >= (2, 5)`."
        if isinstance(node, ast.BoolOp)
        else "As text or as a float, 2.10 comes before 2.5 and starts like 2.1. "
        'Compare versions, as in `torch.__version__ >= "2.5"`.'
    )
    if sheet.conditions.of(node, scope).traits & READ_COMPANION:
        advice = "As text or as a float, 0.20 comes before 0.9. Compare versions with `packaging.version.Version`."
        sheet.add(node, RULE, "__version__", wrong, message, advice)
        return True
    sheet.add(
        node,
        RULE,
        "torch.__version__",
        wrong,
        message,
        advice,
        lambda draft: repair(draft, node, scope, sheet.conditions),
    )
    return True
