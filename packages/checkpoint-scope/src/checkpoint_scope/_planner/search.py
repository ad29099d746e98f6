"""Picking the cheapest plan that is predicted to meet the budget, and checking the prediction by running the step."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from .anchors import Anchors
from .layouts import Layout
from .records import Trace
from .rule import WHOLE, Rule, called_again
from .solve import Point, Solver
from .trial import Peak, Trials

#: The maximum number of plans that one search measures by running the step.
_ATTEMPTS = 3
#: The step is also measured with nothing recomputed, if its predicted peak is at most the budget times this factor. The
#: prediction may be slightly too high, and then no plan is needed.
_NEARLY = 1.005
#: Replaces `_NEARLY` if backward calls submodules a second time, as it does compiled ones. The prediction is too high
#: then, because it includes the temporaries and arguments of those calls.
_NEARLY_WITH_SECOND_CALLS = 1.1
#: Replaces `_NEARLY` for a step that takes second derivatives. The prediction for such a step is rough, and the step
#: may need less memory with nothing recomputed than under any plan.
_ROUGHLY = 1.3


class Measured(NamedTuple):
    point: Point
    peak: Peak


@dataclass
class Search:
    """The search for a plan, given one way of dividing the model into recomputed segments (a `Layout`).

    All peaks and budgets in this class cover only forward and backward, without the optimizer.
    """

    trials: Trials
    trace: Trace
    anchors: Anchors
    solver: Solver
    #: The best plans by rising peak. The last plan recomputes nothing.
    curve: list[Point]
    #: The plan that reproduces the run in which `trace` was recorded. Its peak has been measured, so it is the fallback
    #: if the predictions for other plans prove too low.
    traced: Point
    #: The memory that recording `trace` needed, less the spare bytes that `fit` may use beyond the budget. No plan is
    #: accepted for a budget below this, because `fit` itself would have exceeded that budget.
    least: Peak
    measured: list[Measured]

    @classmethod
    def begin(cls, trials: Trials, layout: Layout, spare: int) -> "Search":
        """Record one run of the step, and predict from it the peak and cost of the candidate plans.

        `spare` is the number of bytes by which that run may exceed the budget.
        """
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
        """Measure a few candidate plans, and return the first whose peak is within `budget`, or None if none is."""
        found = None
        for point in islice(self._worth_measuring(budget), _ATTEMPTS):
            self.measured.append(Measured(point, self.trials.measure(self.installed(point))))
            if self.measured[-1].peak.bytes <= budget and (self.least.bytes <= budget or not point.rules):
                found = self.measured[-1]
                break
        for _ in range(_ATTEMPTS - len(self.measured) if self.trials.in_lockstep else 0):
            self.trials.measure(self.installed(min(self.measured, key=lambda each: each.peak).point))
        return found

    def _candidates(self) -> list[Point]:
        """Return the plans of `curve` that may be chosen.

        Each rank of a distributed job chooses its own plan. So if a second call runs a collective, every plan must make
        that call, or the ranks would get out of step. The plan `traced` always qualifies: it recomputes everything.
        """
        needed = self.trials.facts.communicating
        return [point for point in self.curve if needed <= point.rules.keys()] or [self.traced]

    def installed(self, point: Point) -> dict[str, Rule]:
        """Return the rule to install on each submodule, by name, to put the candidate plan `point` into effect."""
        return self.trials.allowed(self.anchors.rules_for(point.rules))

    def floor(self) -> tuple[int, Mapping[str, Rule]]:
        """Return the lowest budget for which `find` is sure to succeed, and its plan.

        Call this after `find` has failed.
        """
        # Users pass this budget to a second `fit`, which must succeed. So consider only the plans that every search
        # falls back on: the lowest predicted peak, the recorded run's plan, and recomputing nothing.
        certain = [self._candidates()[0].rules, self.traced.rules, {}]
        point, peak = min((each for each in self.measured if each.point.rules in certain), key=lambda each: each.peak)
        return max(peak.at_most, self.least.at_most if point.rules else 0), point.rules

    def _worth_measuring(self, budget: int) -> Iterator[Point]:
        """Yield the plans to try, in order. The caller must add each to `self.measured` before it asks for the next."""
        candidates = self._candidates()
        lowest, plain = candidates[0], candidates[-1]
        is_rough = self.trials.facts.differentiates_backward
        has_second_calls = WHOLE in self.traced.rules.values() or called_again(self.traced.rules)
        nearly = _NEARLY_WITH_SECOND_CALLS if has_second_calls else _NEARLY
        if plain.peak <= (max(budget, lowest.peak) * _ROUGHLY if is_rough else budget * nearly):
            yield plain
        # Try the cheapest plan that should fit, allowing for the largest error of the predictions so far. Leave one
        # attempt for the fallbacks below.
        while len(self.measured) < _ATTEMPTS - 1 and budget >= self.least.bytes:
            error = max((peak.bytes - point.peak for point, peak in self.measured), default=0)
            fitting = [point for point in candidates if point.peak + error <= budget and self._is_new(point)]
            if not fitting:
                break
            # Storing more brings a plan closer to the budget, so risk that only in the first attempt. It could also
            # drop a second call that every rank must make.
            is_first = not self.measured and fitting[-1] is not self.traced and not self.trials.facts.communicating
            yield self.solver.with_cheap_results_stored(fitting[-1], budget) if is_first else fitting[-1]
        is_last_attempt = len(self.measured) == _ATTEMPTS - 1
        if self._is_new(lowest) and not (is_last_attempt and self.traced.peak <= budget):
            yield lowest
        if self._is_new(self.traced) and all(self.traced.peak < peak.bytes for _, peak in self.measured):
            yield self.traced

    def _is_new(self, point: Point) -> bool:
        return all(point.rules != each.point.rules for each in self.measured)
