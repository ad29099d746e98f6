"""Listeners that learn about the model while `fit` runs the training step: unsafe ops, and the work of whole calls."""

from collections import defaultdict

from .._engine.observer import Observer
from .._errors import Site
from .._rerun import Watcher
from .guard import Facts


class Lessons(Observer):
    """Collects the ops that are unsafe to recompute, because their input or result is modified before backward."""

    def __init__(self) -> None:
        #: The collected ops, by the name of their scope. An op is given by its name and the number of earlier ops with
        #: that name.
        self.kept: dict[str | None, set[tuple[str, int]]] = defaultdict(set)

    def must_store(self, site: Site, name: str, occurrence: int) -> bool:
        self.kept[site.name].add((name, occurrence))
        return True

    def count(self) -> int:
        return sum(map(len, self.kept.values()))


class CallFollower(Watcher):
    """Follows one call of a submodule that is recomputed as a whole.

    It records the call's forward FLOPs in `flops[block]`, and notes in `facts` if the second call runs a collective.
    """

    waits = True

    def __init__(self, facts: Facts, flops: dict[str, int], block: str) -> None:
        self._facts, self._before, self._flops, self._block = facts, facts.forward_flops, flops, block

    def returned(self) -> None:
        self._flops[self._block] = self._facts.forward_flops - self._before

    def rerun_began(self) -> None:
        self._facts.repeats_a_write = self._facts.repeats_a_collective = False

    def rerun_ended(self) -> None:
        if self._facts.repeats_a_collective:
            self._facts.communicating.add(self._block)
