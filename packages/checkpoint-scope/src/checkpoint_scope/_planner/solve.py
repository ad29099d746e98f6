"""Combining the candidate rules of all submodules into whole plans, and finding the cheapest plan for each peak.

Backward visits the submodules in the reverse order of forward. So while one submodule runs, in forward or in backward,
the earlier submodules hold their stored tensors and the later ones hold nothing. That allows dynamic programming from
the last submodule to the first. The assumption is only approximate if a submodule is called twice or backward runs out
of order, so the peak of each resulting plan is computed again over the whole timeline.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import add, attrgetter, itemgetter
from typing import Any, NamedTuple, TypeVar

from .choices import ops_under, rules_for, with_fewer_cheap_ops
from .records import Allocation, Call, Graph, Occupant, Operation, Role, Trace, levels_of
from .rule import Rule
from .simulate import Outcome, simulate

#: The approximate maximum number of plans that `Solver.curve` returns.
_POINTS = 160
_NOTHING = Rule({})
#: `Solver.with_cheap_results_stored` tries these prices in turn. Each is the bytes of reading and writing that one more
#: stored byte must save.
_PRICES = (256, 32, 8)
#: `BudgetError` does not blame the user's code for keeping a tensor under this many bytes.
_SMALLEST_CACHE = 1 << 8
#: Any tuple whose first two items are a peak and a cost.
_Ranked = TypeVar("_Ranked", bound=tuple[Any, ...])


class Point(NamedTuple):
    """One candidate plan, with its predicted peak memory and extra work."""

    peak: int
    cost: int
    flops: int
    #: Maps a submodule's name to the ops that it recomputes. Submodules that recompute nothing are left out.
    rules: Mapping[str, Rule]


@dataclass
class _Option:
    """One candidate `Rule` for one submodule, with the numbers that `Solver.curve` needs to combine it with others."""

    rule: Rule
    #: The simulated memory and work under `rule`, for each call of the submodule.
    outcomes: list[Outcome]
    #: The bytes that the submodule keeps for backward while later submodules run.
    held: int
    #: The peak while the submodule itself runs, not counting what earlier submodules keep for backward.
    own_peak: int
    cost: int


class Solver:
    """Predicts the peak memory of plans from a `Trace` of the training step, without running the step again."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._calls: dict[str, list[Call]] = {}
        for call in trace.calls:  # pop and reinsert, so that the dict is ordered by each submodule's last call
            self._calls[call.block] = [*self._calls.pop(call.block, []), call]
        self._graph_ids: dict[Graph, int] = {}
        self._graph_of = {
            id(call): self._graph_ids.setdefault(call.graph, len(self._graph_ids)) for call in trace.calls
        }
        self._outcomes: dict[tuple[int, int], tuple[Rule, Outcome]] = {}
        self._rules: dict[object, list[Rule]] = {}

        # A plan changes the memory in use only at the times listed in some `Call.moments`. So keep only those times,
        # and for each interval between two of them keep only the highest level of `trace.base`.
        self._moments = sorted({0}.union(*(call.moments for call in trace.calls)))
        self._slot = {moment: slot for slot, moment in enumerate(self._moments)}
        self._base = levels_of(trace.base, trace.length)
        self._highs = [max(self._base[a:b]) for a, b in pairwise([*self._moments, trace.length])]
        self._slots = {id(call): [self._slot[moment] for moment in call.moments] for call in trace.calls}

    def curve(self) -> list[Point]:
        """Return the plans that no other plan beats in both peak and cost, by rising peak.

        The last recomputes nothing.
        """
        # Each entry is a partial plan: its peak, its cost, and a linked list of one `_Option` for each submodule so
        # far.
        mixes: list[tuple[int, int, Any]] = [(0, 0, None)]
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

    def with_cheap_results_stored(self, point: Point, budget: int) -> Point:
        """Return a plan like `point` that uses the rest of `budget` to store the results of some cheap ops.

        `curve` ranks plans by FLOPs first, so a plan that recomputes a matmul also recomputes every cheap op. It then
        repeats a whole reduction, for example, although the few bytes of its result would fit into the budget.
        """
        best = point
        for price in _PRICES:
            found: dict[tuple[int, int], Rule] = {}
            rules = {}
            for block, rule in point.rules.items():
                call = self._longest_call(block)
                if (key := (self._graph_of[id(call)], id(rule))) not in found:
                    found[key] = with_fewer_cheap_ops(rule, call.graph, price)
                if self.replayed(block, found[key]):
                    rules[block] = found[key]
            other = self.predict(rules)
            if other.peak > budget:
                break
            best = min(best, other, key=attrgetter("cost"))
        return best

    def replayed(self, block: str, rule: Rule) -> list[Operation]:
        """Return the ops that backward recomputes in the submodule named `block` if it follows `rule`."""
        return [op for outcome in self._simulate(block, rule) for op in outcome.replayed]

    def largest_tensor(self, block: str) -> int:
        return max((memory.size for call in self._calls.get(block, ()) for memory in call.graph.memories), default=0)

    def occupants(self, rules: Mapping[str, Rule]) -> Iterator[Occupant]:
        """Yield the portions of memory that are in use at the predicted peak of the plan `rules`."""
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
        last_start = max(allocation.start for allocation in trace.base)
        for allocation in trace.base:
            start, end, size = allocation
            if start <= moment < end:
                maker = next((call for call in calls if call.moments[0] <= start < call.returned), None)
                if maker is None:
                    role = Role.IN_BACKWARD if start >= trace.backward else Role.SAVED
                elif start in trace.stored:
                    role = Role.UNRECOMPUTABLE
                else:
                    # A layer's output normally lives only until the next layer returns. If it outlives the last layer,
                    # the user's code is keeping it, unless it is freed while backward is still at work.
                    is_for_backward = trace.backward <= end <= last_start or size < _SMALLEST_CACHE
                    is_kept = maker not in calls[-2:] and end > calls[-1].returned and not is_for_backward
                    role = Role.KEPT_BY_PROGRAM if is_kept else Role.SAVED
                yield Occupant(role, None if maker is None else maker.block, size, allocation)
        for allocation, until in self._shared(pairs).items():
            if allocation.end <= moment < until:
                yield Occupant(Role.SAVED, None, allocation.size, allocation)

    # ---- the candidate rules for one submodule ----

    def _longest_call(self, block: str) -> Call:
        return max(self._calls[block], key=lambda call: len(call.graph.ops))

    def _simulate(self, block: str, rule: Rule) -> list[Outcome]:
        outcomes = []
        for call in self._calls.get(block, ()):
            key = self._graph_of[id(call)], id(rule)
            if key not in self._outcomes:  # the cache entry keeps `rule` alive, so its id cannot be reused
                self._outcomes[key] = rule, simulate(call.graph, ops_under(rule, call.graph))
            outcomes.append(self._outcomes[key][1])
        return outcomes

    def _rules_for(self, graph: Graph) -> list[Rule]:
        """Return the candidate rules for the submodule call `graph`.

        The result is cached, and is shared by calls with the same ops and about the same size, such as layers of
        experts.
        """
        size = round(16 * math.log2(1 + sum(op.moved + op.flops for op in graph.ops)))
        key = tuple((op.name, op.reads) for op in graph.ops), tuple(use.value for use in graph.uses), size
        if key not in self._rules:
            share = sum(memory.size for memory in graph.memories) / self._total_size
            self._rules[key] = rules_for(graph, detail=max(1, round(8 * share)))
        return self._rules[key]

    def _options(self) -> list[list[_Option]]:
        calls = self._calls
        self._total_size = 1 + sum(memory.size for own in calls.values() for memory in own[0].graph.memories)
        # To keep the submodules independent, assume here that a storage which several calls share, such as an attention
        # mask, stays alive for as long as any call could need it.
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
            for rule in self._rules_for(self._longest_call(block).graph):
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

    # ---- the prediction for a whole plan ----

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
        """For each allocation that several submodule calls keep for backward, return when the last releases it."""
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
    """Group `calls` by the forward and backward pass that they belong to.

    Gradient accumulation makes several passes.
    """
    chains: list[list[Call]] = []
    end = -1
    for call in calls:
        if call.moments[0] > end:
            chains.append([])
        chains[-1].append(call)
        end = max(end, call.end)
    return chains


def _own_highs(call: Call, base: Sequence[int], inner: tuple[int, int]) -> list[int]:
    """For each time interval of `call`, return the highest value of `base`, the bytes that are in use under every plan.

    The span of time `inner` is skipped. Later submodules run during that span, and it counts towards their peaks.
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
    """Return the `points` that no other point beats in both peak and cost, by rising peak and falling cost."""
    kept: list[_Ranked] = []
    for point in sorted(points, key=itemgetter(0, 1)):
        if not kept or point[1] < kept[-1][1]:
            kept.append(point)
    return kept


def _thinned(points: list[_Ranked], *, keep_hull: bool) -> list[_Ranked]:
    """Reduce `points` to about `_POINTS`: keep the lowest peak, and the cheapest point in each narrow range of peaks.

    With `keep_hull`, also keep the corners of the convex hull. `Solver.curve` thins its list after each submodule, and
    without those corners the small losses would add up.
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
