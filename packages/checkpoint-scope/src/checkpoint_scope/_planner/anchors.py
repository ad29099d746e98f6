"""Translating the `Rule` of an outer module, such as the whole model, into rules for the layers within it.

A `Rule` identifies the ops to recompute by counting them, as in "the third matmul". If a batch adds an op near the
start, as a padded batch does to build its mask, a count over the whole model is off from there on, and the wrong
results would be stored. So each inner layer gets a rule of its own, which counts only that layer's ops. The outer
module's scope is still needed to recompute several layers together. Its rule also decides about the ops between the
layers, and about the ops of a layer that is called more than once.
"""

from collections import Counter
from collections.abc import Mapping

from .rule import WHOLE, Rule
from .survey import Place, Survey


class Anchors:
    """Maps each op of an outer module, such as the whole model, to the inner layer that runs the op.

    `survey` lists the ops. It must come from a run of the step with scopes on both the outer modules and the inner
    layers.
    """

    def __init__(self, survey: Survey) -> None:
        calls = Counter(survey.calls)
        #: Both dicts are keyed by the name of an outer module. `_inner` has the names of the layers within that module.
        #: `_places` translates how an op is counted: for example, the 9th matmul of the model is the 1st matmul of
        #: layer 2.
        self._inner: dict[str, set[str]] = {}
        self._places: dict[str, dict[tuple[str, int], Place]] = {}
        for outer, inner, *_ in (places for places in survey.ops if len(places) > 1):
            self._inner.setdefault(outer.block, set()).add(inner.block)
            if calls[inner.block] == calls[outer.block]:
                self._places.setdefault(outer.block, {})[outer.name, outer.occurrence] = inner

    def block_of(self, outer: str, name: str, occurrence: int) -> str:
        """Return the name of the submodule whose rule decides whether an op of the module `outer` is recomputed.

        The op is given by its `name`, and by how many ops of that name `outer` ran before it (`occurrence`).
        """
        place = self._places.get(outer, {}).get((name, occurrence))
        return outer if place is None else place.block

    def rules_for(self, rules: Mapping[str, Rule]) -> dict[str, Rule]:
        """Translate `rules` for outer modules into equivalent rules for those modules and the layers within them."""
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
