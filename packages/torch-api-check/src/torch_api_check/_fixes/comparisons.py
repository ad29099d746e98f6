"""Rewrites a version check that compares strings into the comparison of versions that its author meant.

The edits go into a `Draft`, which collects the edits of one fix.
"""

import ast
import itertools

from .._data.releases import bits, numbers
from .._guards.conditions import Conditions
from .._source.scopes import Scope
from .edits import Draft, NoFix
from .names import need_torch

_NEEDS_NO_PARENTHESES = (ast.stmt, ast.BoolOp, ast.IfExp, ast.keyword, ast.Call, ast.comprehension)


def repair(draft: Draft, node: ast.expr, scope: Scope, conditions: Conditions) -> None:
    timeline, meant = conditions.timeline, conditions.of(node, scope, meant=True)
    if meant.true | meant.false != timeline.everything or any(isinstance(n, ast.NamedExpr) for n in ast.walk(node)):
        raise NoFix
    answers = [(point.version, bool(meant.true >> index & 1)) for index, point in enumerate(timeline.points)]
    changes = [version for (_, before), (version, now) in itertools.pairwise(answers) if before != now]
    # The checker tries only a few sample versions beyond the next minor release. If the answer changes there, the exact
    # release to compare with is unknown.
    major, minor = numbers(timeline.points[next(bits(timeline.newest))].version)[:2]
    if any(numbers(version)[:2] > (major, minor + 1) for version in changes):
        raise NoFix
    limits = [".".join(map(str, numbers(version))).removesuffix(".0") for version in changes]
    match limits, answers[0][1]:
        case [limit], on_oldest:
            text = f'torch.__version__ {"<" if on_oldest else ">="} "{limit}"'
        case [first, last], on_oldest:
            text = f'{"not " if on_oldest else ""}"{first}" <= torch.__version__ < "{last}"'
        case _:
            raise NoFix
    imports = (each for each in draft.module.scope.node.body if isinstance(each, (ast.Import, ast.ImportFrom)))
    from_torch = next((each for each in imports if getattr(each, "module", "") == "torch"), None)
    need_torch(draft, node, scope, conditions.world.resolver, from_torch)
    parent = draft.ancestors(node)[0]
    is_negated = isinstance(parent, ast.UnaryOp) and isinstance(parent.op, ast.Not)
    is_bare = is_negated or isinstance(parent, _NEEDS_NO_PARENTHESES) or not isinstance(node, ast.Call)
    draft.rewrite(draft.start(node), draft.end(node), text if is_bare else f"({text})")
    draft.risks("it changes the answer on the releases where that is wrong, so another branch runs there")
