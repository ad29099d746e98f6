"""changed-default: a call that relies on a default whose meaning differs between supported releases.

A `Sheet` holds what a rule may ask about the file being checked, and collects the findings.
"""

from .._data.api import dotted
from .._data.calls import changed_defaults, has_changed_defaults
from .._guards.doubts import Lack, Question
from .._uses.records import Use, shape_of
from .sheet import Sheet

RULE = "changed-default"


def check(use: Use, sheet: Sheet) -> None:
    if not (use.call and use.is_evaluated and RULE in sheet.rules):
        return
    name, timeline = use.callee, sheet.timeline
    if not has_changed_defaults(sheet.api, name):
        return
    for parameter, defaults in changed_defaults(sheet.api, name, shape_of(use.call)):
        if sum(bool(points & sheet.supported) for points in defaults.values()) < 2:
            continue
        reached = sheet.reaching(use, sheet.supported, Question(Lack.TOO_OLD)).reached
        seen = sorted((points & reached, default) for default, points in defaults.items() if points & reached)
        if len(seen) < 2:
            continue
        values = " and ".join(f"{default} on {timeline.describe(points)}" for points, default in seen)
        advice = f"Pass `{parameter}` explicitly."
        if rejects := sheet.api.keyword(name, parameter)[1] & reached:
            advice = f"Check that either value will do. Passing `{parameter}` fails on {timeline.describe(rejects)}."
        message = f"The default of `{parameter}` in `{dotted(name)}` is {values}"
        sheet.add(use.node, RULE, dotted(name), sum(points for points, _ in seen), message, advice)
