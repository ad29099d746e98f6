"""deprecated: a name that a supported release has deprecated.

A `Sheet` holds what a rule may ask about the file being checked, and collects the findings.
"""

import functools

from .._data.api import INSTANCE, Api, Name, dotted
from .._guards.doubts import Lack, Question
from .._uses.records import Use
from .sheet import Sheet
from .wording import first_label, known_part, release_of

RULE = "deprecated"


@functools.lru_cache(maxsize=2**16)
def _deprecated_part(api: Api, written: Name, known: int) -> Name | None:
    name = known_part(api, written)
    parts = (name[:length] for length in range(len(name), known, -1) if name[length - 1] != INSTANCE)
    # Skip a prefix that only serves as a module path. `from torch.nn.utils.weight_norm import WeightNorm` does not use
    # the deprecated function `weight_norm`.
    used = (part for part in parts if part == name or api.lookup(part).namespaces(api.timeline.recorded))
    return next((part for part in used if api.deprecation(part)[0]), None)


def check(use: Use, sheet: Sheet) -> None:
    api, timeline = sheet.api, sheet.timeline
    if not ((name := _deprecated_part(api, use.name, use.known)) and use.is_evaluated and RULE in sheet.rules):
        return
    points, replacement = api.deprecation(name)
    if reached := sheet.reaching(use, points & sheet.supported, Question(Lack.REMOVED)).reached:
        since = first_label(timeline, points)
        when = release_of(api, name[0], since) + " or earlier" * (since == first_label(timeline, timeline.shipped))
        advice = f"Use `{replacement}`." if replacement else "See its documentation for the replacement."
        if replacement and (lacking := api.missing(tuple(replacement.split("."))) & sheet.supported):
            advice = f"Use `{replacement}`, except on {timeline.describe(lacking)}, where it is missing."
        sheet.add(
            use.node,
            RULE,
            dotted(name),
            reached,
            f"`{dotted(name)}` was deprecated in {when}",
            advice,
            sheet.replacement(use),
        )
