"""The rules worth considering for one block, from recomputing nothing to recomputing all that can be."""

from collections.abc import Iterator, Sequence, Set
from itertools import accumulate, pairwise
from typing import NamedTuple

from . import mincut
from .records import Graph
from .rule import Rule
from .simulate import FLOP, cost_of, needed


class _Choice(NamedTuple):
    ops: frozenset[int]
    #: The bytes held from forward until backward.
    held: int
    cost: int


def rules_for(graph: Graph, detail: int) -> list[Rule]:
    """The candidate rules for one block. The first recomputes nothing.

    A higher `detail` gives more rules, which helps a model that has only a few blocks to combine.
    """
    chooser = _Chooser(graph)
    best = chooser.best_trades()
    found = [choice.ops for choice in best]
    step = (best[0].held - best[-1].held) // (12 * detail)
    for dearer, leaner in pairwise(best):
        found += chooser.between(dearer, leaner, step)
    for parts in (2, 3, 4, 6, 8, 12, 16, 24, 32)[: 1 + detail]:
        found += chooser.in_parts(parts, best[-1].ops)
    return [
        Rule.of((op.name, op.occurrence, index in ops) for index, op in enumerate(graph.ops))
        for ops in dict.fromkeys(found)
    ]


def ops_under(rule: Rule, graph: Graph) -> frozenset[int]:
    """The ops that the engine records under a rule. It records a write only to a result that it has recorded."""
    recorded: set[int] = set()
    for index, op in enumerate(graph.ops):
        writable = op.overwrites is None or graph.values[op.overwrites].maker in recorded
        if writable and rule.recomputes(op.name, op.occurrence):
            recorded.add(index)
    return frozenset(recorded)


class _Chooser:
    def __init__(self, graph: Graph) -> None:
        self.graph, turn = graph, graph.turn
        memories = (graph.memories[value.memory] for value in graph.values)
        #: For each value, the extra bytes that holding it until backward takes: 0 if it stays in memory anyway.
        self.sizes = [0 if memory.shared or memory.let_go > turn else memory.size for memory in memories]
        self.costs = [cost_of(op) for op in graph.ops]

    def _choice(self, allowed: Set[int]) -> _Choice:
        ops, needs = needed(self.graph, allowed)
        values = zip(self.graph.values, self.sizes, needs, strict=True)
        held = sum(size for value, size, count in values if count and value.maker not in ops)
        return _Choice(ops, held, sum(self.costs[index] for index in ops))

    def _at_rate(self, cost: int, saving: int) -> _Choice:
        """The best choice of ops to recompute, if holding `saving` bytes less is worth the extra work `cost`."""
        prices = [size * cost for size in self.sizes], [each * saving for each in self.costs]
        return self._choice(mincut.cheapest(self.graph, *prices))

    def best_trades(self) -> list[_Choice]:
        """The choices that trade work for memory best, from the one that holds most bytes to the one that holds least.

        They are corners of the convex hull of cost against held bytes. Each recomputes all the ops of the one before
        it.
        """
        size = sum(self.sizes) + 1
        corners = [self._choice(set()), self._at_rate(FLOP, size), self._at_rate(sum(self.costs) + 1, 1)]
        tried: set[tuple[int, int]] = set()
        for _ in range(3):
            for dearer, leaner in list(pairwise(corners)):
                if dearer.held > leaner.held and (dearer.held, leaner.held) not in tried:
                    tried.add((dearer.held, leaner.held))
                    corners.append(self._at_rate(leaner.cost - dearer.cost, dearer.held - leaner.held))
            corners = sorted(dict.fromkeys(corners), key=lambda choice: (-choice.held, choice.cost))
        return corners

    def between(self, dearer: _Choice, leaner: _Choice, step: int) -> Iterator[frozenset[int]]:
        """Go from one choice to the next, adding ops in the order of forward, and stop each `step` bytes on the way.

        The hull skips these choices, since equally wide matmuls all trade work for bytes at the same rate.
        """
        added, last = sorted(leaner.ops - dearer.ops), dearer.held
        if dearer.held - leaner.held <= step:
            return
        for count in range(1, len(added), len(added) // 48 + 1):
            choice = self._choice(dearer.ops.union(added[:count]))
            if leaner.held < choice.held < last - step:
                last = choice.held
                yield choice.ops

    def in_parts(self, parts: int, leanest: frozenset[int]) -> Iterator[frozenset[int]]:
        """Split the block by keeping what passes from one part to the next, and recompute the first few parts.

        That holds more than recomputing the block whole, but backward then has only one part in memory at a time.
        """
        graph = self.graph
        last_reader = {read: index for index, op in enumerate(graph.ops) for read in op.reads}
        saved = {use.value for use in graph.uses}
        # Entry i of each list is about the boundary before op i. Once accumulated, `made` gives the saved bytes that
        # were made before it, and `crossing` the bytes that were made before it and are read after it.
        made, crossing = [0] * (len(graph.ops) + 1), [0] * (len(graph.ops) + 1)
        for index, value in enumerate(graph.values):
            if value.maker is not None:
                made[value.maker + 1] += self.sizes[index] * (index in saved)
                size = self.sizes[index] if value.keepable else sum(self.sizes)
                crossing[value.maker + 1] += size
                crossing[last_reader.get(index, value.maker) + 1] -= size
        boundaries = _boundaries(list(accumulate(made)), list(accumulate(crossing)), parts)
        kept = {
            value.maker
            for index, value in enumerate(graph.values)
            if value.maker is not None and any(value.maker < at <= last_reader.get(index, 0) for at in boundaries)
        }
        for end in [len(graph.ops), *reversed(boundaries)][:: parts // 8 + 1]:
            yield self._choice({index for index in leanest if index < end and index not in kept}).ops


def _boundaries(made: Sequence[int], crossing: Sequence[int], parts: int) -> list[int]:
    """Places that split the saved bytes about evenly, and that few bytes cross."""
    best: dict[int, tuple[int, int]] = {}
    for place, before in enumerate(made):
        part = round(before * parts / (made[-1] or 1))
        if 0 < part < parts:
            badness = (parts * crossing[place] + abs(before * parts - part * made[-1]) // 2, place)
            best[part] = min(best.get(part, badness), badness)
    return [place for _, place in best.values()]
