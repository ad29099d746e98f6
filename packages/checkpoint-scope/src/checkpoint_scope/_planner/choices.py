"""Listing candidate sets of ops to recompute in one submodule, from no ops to every op that can be recomputed."""

from collections.abc import Iterator, Sequence, Set
from itertools import accumulate, pairwise
from typing import NamedTuple

from . import mincut
from .records import Graph
from .rule import Rule
from .simulate import FLOP, cost_of, needed


class _Choice(NamedTuple):
    ops: frozenset[int]
    #: The bytes that stay in memory from forward until backward if `ops` are recomputed.
    held: int
    cost: int


def rules_for(graph: Graph, detail: int) -> list[Rule]:
    """Return candidate rules (choices of ops to recompute) for the submodule call that `graph` describes.

    The first rule recomputes nothing. A higher `detail` gives more rules in between. That helps a model with only a few
    layers, which otherwise has too few combinations to come close to a budget.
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
    """Return the indices of the ops in `graph` that a checkpoint scope records for recomputation if it follows `rule`.

    A scope records an in-place op only if it has also recorded the op that made the overwritten tensor.
    """
    recorded: set[int] = set()
    for index, op in enumerate(graph.ops):
        writable = op.overwrites is None or graph.values[op.overwrites].maker in recorded
        if writable and rule.recomputes(op.name, op.occurrence):
            recorded.add(index)
    return frozenset(recorded)


def with_fewer_cheap_ops(rule: Rule, graph: Graph, price: int) -> Rule:
    """Return a rule like `rule` that stores the results of cheap ops wherever that saves much work for few bytes.

    `price` is the work, in the unit of `cost_of`, that each further stored byte must save.
    """
    chooser, ops = _Chooser(graph), ops_under(rule, graph)
    # The ops that `rule` stores stay stored, so recomputing them gets a prohibitive cost. The matmuls that it
    # recomputes stay recomputed, so they cost nothing. That leaves only the cheap ops to decide.
    never = price * sum(chooser.sizes) + sum(chooser.costs) + 1
    costs = [
        never if index not in ops else 0 if op.flops else chooser.costs[index] for index, op in enumerate(graph.ops)
    ]
    chosen = mincut.cheapest(graph, [price * size for size in chooser.sizes], costs)
    dropped = [graph.ops[index] for index in needed(graph, ops)[0] - chosen]
    return rule.keeping((op.name, op.occurrence) for op in dropped)


class _Chooser:
    def __init__(self, graph: Graph) -> None:
        self.graph, turn = graph, graph.turn
        memories = (graph.memories[value.memory] for value in graph.values)
        #: For each of `graph.values`, the extra bytes that it costs to store the value until backward. The cost is 0 if
        #: the storage stays in memory anyway.
        self.sizes = [0 if memory.shared or memory.let_go > turn else memory.size for memory in memories]
        self.costs = [cost_of(op) for op in graph.ops]

    def _choice(self, allowed: Set[int]) -> _Choice:
        ops, needs = needed(self.graph, allowed)
        values = zip(self.graph.values, self.sizes, needs, strict=True)
        held = sum(size for value, size, count in values if count and value.maker not in ops)
        return _Choice(ops, held, sum(self.costs[index] for index in ops))

    def _at_rate(self, cost: int, saving: int) -> _Choice:
        """Return the best set of ops to recompute, if `saving` bytes of memory are worth the extra work `cost`."""
        prices = [size * cost for size in self.sizes], [each * saving for each in self.costs]
        return self._choice(mincut.cheapest(self.graph, *prices))

    def best_trades(self) -> list[_Choice]:
        """Return the sets of ops that save the most memory for their work, from most bytes stored to fewest.

        On a plot of work against stored bytes, these sets are corners of the convex hull. Each set contains the
        previous set.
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
        """Yield sets of ops between `dearer` (stores more) and `leaner` (stores less), about `step` bytes apart.

        Start from the ops of `dearer`, and add those of `leaner` in the order in which forward runs them. `best_trades`
        misses these sets: matmuls of equal width all save the same bytes per FLOP, so it takes all of them or none.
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
        """Yield sets of ops that divide the submodule into `parts` pieces and recompute the first few pieces.

        The tensors that pass from one piece to the next are stored. That stores more than recomputing the submodule as
        a whole, but backward then has only one piece's tensors in memory at a time.
        """
        graph = self.graph
        last_reader = {read: index for index, op in enumerate(graph.ops) for read in op.reads}
        saved = {use.value for use in graph.uses}
        # Entry i of each list describes the boundary just before op i. After `accumulate`, `made[i]` is the bytes that
        # ops before the boundary save for backward. `crossing[i]` is the bytes that are made before the boundary and
        # read after it, which would have to be stored if the submodule were split there.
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
    """Return the op indices at which to split a submodule into `parts` pieces.

    A good split gives each piece about the same bytes saved for backward (`made`), and passes few bytes from one piece
    to the next (`crossing`).
    """
    best: dict[int, tuple[int, int]] = {}
    for place, before in enumerate(made):
        part = round(before * parts / (made[-1] or 1))
        if 0 < part < parts:
            badness = (parts * crossing[place] + abs(before * parts - part * made[-1]) // 2, place)
            best[part] = min(best.get(part, badness), badness)
    return [place for _, place in best.values()]
