"""Picking a plan from the curve of one layout, and checking it by measurement."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from .anchors import Anchors
from .records import Trace
from .rule import WHOLE, Rule
from .segments import Layout
from .solve import Point, Solver
from .trial import Peak, Trials

#: The most plans that are measured.
_ATTEMPTS = 3
#: The step is also measured without a plan, if its predicted peak is at most the budget times this factor.
_NEARLY = 1.005
#: That factor for a model with compiled blocks. Their prediction is too high, since it includes each second call's
#: temporaries and arguments.
_NEARLY_IF_COMPILED = 1.1
#: The factor that replaces `_NEARLY` for a step with second derivatives. Its prediction is rough, and it may need less
#: memory without a plan than with any.
_ROUGHLY = 1.3


class Measured(NamedTuple):
    point: Point
    peak: Peak


@dataclass
class Search:
    """The search for a plan in one layout. Its peaks and budgets cover the step alone, not a whole iteration."""

    trials: Trials
    trace: Trace
    anchors: Anchors
    solver: Solver
    #: The best plans by rising peak. The last recomputes nothing.
    curve: list[Point]
    #: The plan that the trace ran under. Its peak is known, so it is the last resort.
    traced: Point
    #: The memory that planning itself has needed, beyond one set of gradients. No plan may promise a lower peak.
    least: Peak
    measured: list[Measured]

    @classmethod
    def begin(cls, trials: Trials, layout: Layout, spare: int) -> "Search":
        """Trace the step. Planning may use `spare` bytes beyond the budget."""
        trace, peak, rules, anchors = trials.trace(layout)
        solver = Solver(trace)
        curve, traced = solver.curve(), solver.predict(rules)._replace(peak=peak.bytes)
        plain = curve[-1].peak
        least = Peak(*(min(each - spare, plain + each - peak.bytes) for each in peak))
        if traced.peak < curve[0].peak and traced.peak < plain:
            curve.insert(0, traced)
        while len(curve) > 1 and curve[1].peak <= least.bytes:
            del curve[0]
        return cls(trials, trace, anchors, solver, curve, traced, least, [])

    def find(self, budget: int) -> Measured | None:
        """The cheapest plan that was measured within the budget. None if there is none."""
        found = None
        for point in islice(self._worth_measuring(budget), _ATTEMPTS):
            self.measured.append(Measured(point, self.trials.measure(self.installed(point))))
            if self.measured[-1].peak.bytes <= budget and (self.least.bytes <= budget or not point.rules):
                found = self.measured[-1]
                break
        for _ in range(_ATTEMPTS - len(self.measured) if self.trials.in_lockstep else 0):
            self.trials.measure(self.installed(min(self.measured, key=lambda each: each.peak).point))
        return found

    def installed(self, point: Point) -> dict[str, Rule]:
        """The rules that put a point of the curve into effect."""
        return self.trials.allowed(self.anchors.rules_for(point.rules))

    def floor(self) -> tuple[int, Mapping[str, Rule]]:
        """After `find` has failed: a budget for which it would succeed, and the plan that it would find."""
        # The floor must succeed as a budget, so take it only from the plans that a new search is sure to try.
        certain = [self.curve[0].rules, self.traced.rules, {}]
        point, peak = min((each for each in self.measured if each.point.rules in certain), key=lambda each: each.peak)
        return max(peak.at_most, self.least.at_most if point.rules else 0), point.rules

    def _worth_measuring(self, budget: int) -> Iterator[Point]:
        """Yield the plans to try, in order. The caller must add each to `measured` before it asks for the next."""
        lowest, plain = self.curve[0], self.curve[-1]
        is_rough = self.trials.facts.differentiates_backward
        nearly = _NEARLY_IF_COMPILED if WHOLE in self.traced.rules.values() else _NEARLY
        if plain.peak <= (max(budget, lowest.peak) * _ROUGHLY if is_rough else budget * nearly):
            yield plain
        # Try the cheapest plan that should fit, given how far off the predictions were so far. Leave one attempt for
        # the fallbacks below.
        while len(self.measured) < _ATTEMPTS - 1 and budget >= self.least.bytes:
            error = max((peak.bytes - point.peak for point, peak in self.measured), default=0)
            fitting = [point for point in self.curve if point.peak + error <= budget and self._is_new(point)]
            if not fitting:
                break
            yield fitting[-1]
        is_last_attempt = len(self.measured) == _ATTEMPTS - 1
        if self._is_new(lowest) and not (is_last_attempt and self.traced.peak <= budget):
            yield lowest
        if self._is_new(self.traced) and all(self.traced.peak < peak.bytes for _, peak in self.measured):
            yield self.traced

    def _is_new(self, point: Point) -> bool:
        return all(point.rules != each.point.rules for each in self.measured)
