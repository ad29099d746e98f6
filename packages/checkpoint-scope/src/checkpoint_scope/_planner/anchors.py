"""Turning the rule of an outer block into rules for the blocks within it.

A rule finds its ops by counting. If a batch adds an op near the start, as a padded batch adds a mask, a count over the
whole model is off from there on, and would cut in the wrong places. So the outer block's scope only joins the inner
blocks into runs, and each of those counts its own ops. The outer rule goes on deciding for the ops between the inner
blocks, and for those of a block that is called more than once.
"""

from collections import Counter
from collections.abc import Mapping

from .rule import WHOLE, Rule
from .survey import Place, Survey


class Anchors:
    """Maps the ops of outer blocks to the inner blocks that run them.

    `survey` must come from a trial that had scopes on both the outer blocks and the inner ones.
    """

    def __init__(self, survey: Survey) -> None:
        calls = Counter(survey.calls)
        #: Both are keyed by an outer block's name. `_inner` has the names of its inner blocks. `_places` maps the name
        #: and occurrence of an op, as the outer block counts it, to the same op as an inner block counts it.
        self._inner: dict[str, set[str]] = {}
        self._places: dict[str, dict[tuple[str, int], Place]] = {}
        for outer, inner, *_ in (places for places in survey.ops if len(places) > 1):
            self._inner.setdefault(outer.block, set()).add(inner.block)
            if calls[inner.block] == calls[outer.block]:
                self._places.setdefault(outer.block, {})[outer.name, outer.occurrence] = inner

    def block_of(self, outer: str, name: str, occurrence: int) -> str:
        """The block whose rule decides about an op of the block `outer`."""
        place = self._places.get(outer, {}).get((name, occurrence))
        return outer if place is None else place.block

    def rules_for(self, rules: Mapping[str, Rule]) -> dict[str, Rule]:
        """Translate rules for outer blocks into rules for outer and inner blocks that have the same effect."""
        found: dict[str, Rule] = {}
        for outer, rule in rules.items():
            places = self._places.get(outer, {})
            digits: dict[str, dict[str, dict[int, bool]]] = {}
            for (name, occurrence), place in places.items():
                own = digits.setdefault(place.block, {}).setdefault(name, {})
                own[place.occurrence] = rule.recomputes(name, occurrence)
            found |= dict.fromkeys(self._inner.get(outer, ()), WHOLE)
            found |= {block: Rule({name: _spelled(own) for name, own in ops.items()}) for block, ops in digits.items()}
            found[outer] = rule.changed(dict.fromkeys(places, True))
        return found


def _spelled(decisions: Mapping[int, bool]) -> str:
    return "".join(str(int(decisions.get(index, False))) for index in range(max(decisions) + 1))
