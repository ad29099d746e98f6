"""Combining the rules of all blocks into the curve of peak memory against cost.

Backward visits blocks in the reverse order of forward. So while a block runs, forward or backward, the blocks before
it hold what they kept and the blocks after it hold nothing. Dynamic programming from the last block to the first then
finds the best mixes of rules. That picture is only approximate when a block is called twice or backward runs out of
order, so the peak of each mix is worked out again over the whole timeline.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import add, itemgetter
from typing import Any, NamedTuple, TypeVar

from .choices import ops_under, rules_for
from .records import Allocation, Call, Graph, Occupant, Operation, Role, Trace, levels_of
from .rule import Rule
from .simulate import Outcome, simulate

#: The approximate limit on the number of points in the curve.
_POINTS = 160
_NOTHING = Rule({})
#: A tuple that starts with a peak and a cost.
_Ranked = TypeVar("_Ranked", bound=tuple[Any, ...])


class Point(NamedTuple):
    """One plan and what it is predicted to need."""

    peak: int
    cost: int
    flops: int
    #: The rule for each block's name. Blocks that recompute nothing are left out.
    rules: Mapping[str, Rule]


@dataclass
class _Option:
    """One rule for one block, summed up for the dynamic program."""

    rule: Rule
    #: The outcome for each of the block's calls.
    outcomes: list[Outcome]
    #: The bytes that the block holds while later blocks run.
    held: int
    #: The peak while the block itself runs, not counting what earlier blocks hold.
    own_peak: int
    cost: int


class Solver:
    """Predicts the memory of plans for one traced step."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._calls: dict[str, list[Call]] = {}
        for call in trace.calls:  # blocks are ordered by their last call
            self._calls[call.block] = [*self._calls.pop(call.block, []), call]
        self._graph_ids: dict[Graph, int] = {}
        self._graph_of = {
            id(call): self._graph_ids.setdefault(call.graph, len(self._graph_ids)) for call in trace.calls
        }
        self._outcomes: dict[tuple[int, int], tuple[Rule, Outcome]] = {}
        self._rules: dict[object, list[Rule]] = {}

        # Keep only the moments that are a tick of some call. Between two of them a plan changes nothing, so only the
        # highest level of the base matters there.
        self._moments = sorted({0}.union(*(call.moments for call in trace.calls)))
        self._slot = {moment: slot for slot, moment in enumerate(self._moments)}
        self._base = levels_of(trace.base, trace.length)
        self._highs = [max(self._base[a:b]) for a, b in pairwise([*self._moments, trace.length])]
        self._slots = {id(call): [self._slot[moment] for moment in call.moments] for call in trace.calls}

    def curve(self) -> list[Point]:
        """The plans that no other beats in both peak and cost, by rising peak. The last recomputes nothing."""
        mixes: list[tuple[int, int, Any]] = [(0, 0, None)]  # a peak, a cost, and a linked list of options
        for options in reversed(self._options()):
            longer = [
                (max(option.own_peak, option.held + peak), option.cost + cost, (option, rest))
                for option in options
                for peak, cost, rest in mixes
            ]
            mixes = _thinned(_unbeaten(longer), keep_hull=True)
        points = [self._point([])]
        for _, _, linked in _thinned(mixes, keep_hull=False):
            chosen = []
            for block in self._calls:
                option, linked = linked
                if option.cost:
                    chosen.append((block, option.rule, option.outcomes))
            points.append(self._point(chosen))
        return _unbeaten(points)

    def predict(self, rules: Mapping[str, Rule]) -> Point:
        chosen = [(block, rule, self._simulate(block, rule)) for block, rule in rules.items()]
        return self._point(chosen)

    def replayed(self, block: str, rule: Rule) -> list[Operation]:
        """The ops of a block that backward runs again."""
        return [op for outcome in self._simulate(block, rule) for op in outcome.replayed]

    def largest_tensor(self, block: str) -> int:
        return max((memory.size for call in self._calls.get(block, ()) for memory in call.graph.memories), default=0)

    def occupants(self, rules: Mapping[str, Rule]) -> Iterator[Occupant]:
        """What is in memory at the peak of a plan."""
        trace, calls = self._trace, self._trace.calls
        pairs = self._pairs([(block, rule, self._simulate(block, rule)) for block, rule in rules.items()])
        levels = self._plan_levels(pairs)
        slot = levels.index(max(levels))
        moment = self._base.index(self._highs[slot], self._moments[slot])
        for call, outcome in pairs:
            tick = sum(each <= moment for each in call.moments) - 1
            if tick >= 0:
                role = Role.IN_BACKWARD if tick >= call.graph.turn else Role.SAVED
                yield Occupant(role, call.block, outcome.levels[tick], None)
        for allocation in trace.base:
            start, end, size = allocation
            if start <= moment < end:
                maker = next((call for call in calls if call.moments[0] <= start < call.returned), None)
                if maker is None:
                    role = Role.IN_BACKWARD if start >= trace.backward else Role.SAVED
                elif start in trace.stored:
                    role = Role.UNRECOMPUTABLE
                else:  # a block's output lives until the next block has returned, and no longer
                    is_kept = maker not in calls[-2:] and end > calls[-1].returned
                    role = Role.KEPT_BY_PROGRAM if is_kept else Role.SAVED
                yield Occupant(role, None if maker is None else maker.block, size, allocation)
        for allocation, until in self._shared(pairs).items():
            if allocation.end <= moment < until:
                yield Occupant(Role.SAVED, None, allocation.size, allocation)

    # ---- one block ----

    def _simulate(self, block: str, rule: Rule) -> list[Outcome]:
        outcomes = []
        for call in self._calls.get(block, ()):
            key = self._graph_of[id(call)], id(rule)
            if key not in self._outcomes:  # the entry keeps the rule alive, so its id is not reused
                self._outcomes[key] = rule, simulate(call.graph, ops_under(rule, call.graph))
            outcomes.append(self._outcomes[key][1])
        return outcomes

    def _rules_for(self, graph: Graph) -> list[Rule]:
        """Blocks with the same ops and about the same size share their rules, as layers of experts do."""
        size = round(16 * math.log2(1 + sum(op.moved + op.flops for op in graph.ops)))
        key = tuple((op.name, op.reads) for op in graph.ops), tuple(use.value for use in graph.uses), size
        if key not in self._rules:
            share = sum(memory.size for memory in graph.memories) / self._total_size
            self._rules[key] = rules_for(graph, detail=max(1, round(8 * share)))
        return self._rules[key]

    def _options(self) -> list[list[_Option]]:
        calls = self._calls
        self._total_size = 1 + sum(memory.size for own in calls.values() for memory in own[0].graph.memories)
        # Here shared memories count as held for as long as any call could need them.
        shared = {allocation: call.end for call in self._trace.calls[::-1] for allocation in call.shared.values()}
        extended = [Allocation(a.end, end, a.size) for a, end in shared.items() if a.end < end]
        base = levels_of(self._trace.base + extended, self._trace.length)
        surroundings = {}
        for number, chain in enumerate(_chains(self._trace.calls)):
            inner = (self._trace.length, 0)
            for call in reversed(chain):
                surroundings[id(call)] = number, _own_highs(call, base, inner)
                inner = (call.moments[0], max(inner[1], call.end))

        stages = []
        for block, own in calls.items():
            options = []
            turns = [call.graph.turn for call in own]
            for rule in self._rules_for(max((call.graph for call in own), key=lambda graph: len(graph.ops))):
                outcomes = self._simulate(block, rule)
                held: Counter[int] = Counter()
                own_peak = 0
                for call, turn, outcome in zip(own, turns, outcomes, strict=True):
                    number, highs = surroundings[id(call)]
                    own_peak = max(own_peak, held[number] + max(map(add, highs, outcome.levels)))
                    held[number] += outcome.levels[turn - 1]
                cost = sum(outcome.cost for outcome in outcomes)
                options.append(_Option(rule, outcomes, max(held.values()), own_peak, cost))
            stages.append(_undominated(options))
        return stages

    # ---- one plan ----

    def _pairs(self, chosen: Iterable[tuple[str, Rule, list[Outcome]]]) -> list[tuple[Call, Outcome]]:
        by_block = {block: outcomes for block, _, outcomes in chosen}
        return [
            pair
            for block, calls in self._calls.items()
            for pair in zip(calls, by_block.get(block) or self._simulate(block, _NOTHING), strict=True)
        ]

    def _point(self, chosen: Sequence[tuple[str, Rule, list[Outcome]]]) -> Point:
        pairs = self._pairs(chosen)
        cost, flops = sum(outcome.cost for _, outcome in pairs), sum(outcome.flops for _, outcome in pairs)
        return Point(max(self._plan_levels(pairs)), cost, flops, {block: rule for block, rule, _ in chosen})

    def _shared(self, pairs: Iterable[tuple[Call, Outcome]]) -> dict[Allocation, int]:
        """The moment until which each shared allocation is held."""
        until: dict[Allocation, int] = {}
        for call, outcome in pairs:
            for memory, tick in outcome.shared.items():
                allocation = call.shared[memory]
                until[allocation] = max(until.get(allocation, 0), call.moments[tick])
        return until

    def _plan_levels(self, pairs: Sequence[tuple[Call, Outcome]]) -> list[int]:
        deltas = [0] * len(self._moments)
        for call, outcome in pairs:
            slots = self._slots[id(call)]
            for tick, delta in outcome.changes:
                deltas[slots[tick]] += delta
        for allocation, until in self._shared(pairs).items():
            deltas[self._slot[allocation.end]] += allocation.size
            deltas[self._slot[until]] -= allocation.size
        return list(map(add, self._highs, accumulate(deltas)))


def _chains(calls: Iterable[Call]) -> list[list[Call]]:
    """The calls of each forward and backward pass. A step that accumulates gradients has several passes."""
    chains: list[list[Call]] = []
    end = -1
    for call in calls:
        if call.moments[0] > end:
            chains.append([])
        chains[-1].append(call)
        end = max(end, call.end)
    return chains


def _own_highs(call: Call, base: Sequence[int], inner: tuple[int, int]) -> list[int]:
    """For each tick of a call, the most bytes that the base has in use.

    The span of moments `inner`, in which later calls run, is left out.
    """
    return [
        max([0, *base[start : min(stop, inner[0])], *base[max(start, *inner) : stop]])
        for start, stop in pairwise(call.moments[: call.graph.uses[-1].tick + 1])
    ]


def _undominated(options: list[_Option]) -> list[_Option]:
    kept: list[_Option] = []
    for option in sorted(options, key=lambda option: (option.cost, option.held, option.own_peak)):
        if not any(other.held <= option.held and other.own_peak <= option.own_peak for other in kept):
            kept.append(option)
    return kept


def _unbeaten(points: list[_Ranked]) -> list[_Ranked]:
    """The points that no other beats in both peak and cost, by rising peak and falling cost."""
    kept: list[_Ranked] = []
    for point in sorted(points, key=itemgetter(0, 1)):
        if not kept or point[1] < kept[-1][1]:
            kept.append(point)
    return kept


def _thinned(points: list[_Ranked], *, keep_hull: bool) -> list[_Ranked]:
    """Reduce the points to about `_POINTS`: the lowest peak, and the cheapest point in each narrow range of peaks.

    With `keep_hull` the corners of the convex hull stay too, so that the losses of thinning do not add up over blocks.
    """
    if len(points) <= _POINTS:
        return points
    lowest = max(points[0][0], 1)
    width = math.log(points[-1][0] / lowest) / _POINTS
    bands = {int(math.log(max(point[0], 1) / lowest) / width): index for index, point in enumerate(points)}
    hull: list[int] = []
    for index, (peak, cost, *_) in enumerate(points if keep_hull else ()):
        while len(hull) > 1:
            first, second = points[hull[-2]], points[hull[-1]]
            if (second[1] - first[1]) * (peak - first[0]) < (cost - first[1]) * (second[0] - first[0]):
                break
            hull.pop()
        hull.append(index)
    return [points[index] for index in sorted({0, *bands.values(), *hull})]
