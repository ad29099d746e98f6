"""`fit`: the trials in their order, and the choice of a plan from the curve."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import nn

from .._options import caller_location
from .._select import Selector
from . import wording
from .blocks import find_blocks, reshard, skipped_layers, unwrapped
from .budget import BudgetError, bytes_in
from .contents import BlockPlan, Contents, CurvePoint, ModelSummary
from .flops import EXPENSIVE
from .hooks import EarlierPlan, uninstall
from .plan import Plan
from .rule import Rule
from .solve import Point, Solver
from .trial import Trials

#: The most plans that are measured.
_ATTEMPTS = 3
#: Running without a plan is tried if its predicted peak is within this factor of the budget.
_NEARLY = 1.005


def fit(
    model: nn.Module,
    step: Callable[[], object],
    *,
    peak: int | float | str,
    to: Selector | Iterable[Selector] | None = None,
) -> Plan:
    """Install the cheapest plan of recomputation that keeps a training step within a memory budget.

        plan = checkpoint_scope.fit(model, lambda: model(**batch).loss.backward(), peak="6GiB")
        print(plan)

    Gradients stay the same, bit for bit. Planning runs `step` three to six times, each within the budget (or the floor)
    and one set of gradients. It leaves parameters, gradients, buffers and random generators as they were. In a
    distributed job, call it on every rank.

    Args:
        model: It is changed in place, as by `apply`. A plan that it already has is replaced.
        step: Runs one forward and backward pass on your largest batch, and does not update the parameters.
        peak: Bytes, or text such as `"6GiB"`. It bounds what a step allocates above what was alive before it, on the
            accelerator if the step uses one. Gradients count only if the step itself sets them to None.
        to: The submodules in which something may be recomputed, as for `apply`. By default they are found.

    Returns:
        The plan. It is empty, and nothing is installed, if the step already meets the budget.

    Raises:
        BudgetError: If no plan meets the budget. Its `floor` is a budget that would succeed.
        ValueError: If the step runs no backward pass or changes the parameters.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fit takes the model first, an nn.Module, not {model!r}")
    if not callable(step) or isinstance(step, nn.Module):
        raise TypeError(f"step must be a function that runs forward and backward, not a {type(step).__name__}")
    budget, location = bytes_in(peak), caller_location()
    blocks = find_blocks(model, to)
    has_bucket_views = getattr(model, "gradient_as_bucket_view", False) is True
    model = unwrapped(model)
    if not model.training and any(map(_has_dropout, model.modules())):
        advice = "If you train with dropout, call model.train() before fit, or the step may exceed the budget"
        warnings.warn(f"fit is planning for a model in eval mode. {advice}", stacklevel=2)
    reshard(model)
    earlier = EarlierPlan(model)
    trials = Trials(model, step, blocks, location)
    try:
        try:
            uninstall(model)
            trials.state.lend_gradients(has_bucket_views)
            contents = _Search(model, trials, budget).run()
        finally:
            trials.close()
        if skipped := skipped_layers(blocks, trials.called):
            advice = "A step that runs more layers may exceed the budget, so plan with a step that runs them all"
            warnings.warn(f"the step did not run {', '.join(skipped)}. {advice}", stacklevel=2)
        return Plan(contents, model, location)
    except BaseException:
        trials.close()  # again, in case Ctrl-C came during the first call
        earlier.put_back()
        raise


def _has_dropout(module: nn.Module) -> bool:
    """Modules that call the functional dropout keep its probability in an attribute."""
    chances = (value for name, value in vars(module).items() if "drop" in f"{type(module).__name__}{name}".lower())
    return any(isinstance(chance, float) and chance > 0 for chance in chances)


class _Search:
    def __init__(self, model: nn.Module, trials: Trials, budget: int) -> None:
        self.model, self.trials, self.budget = model, trials, budget
        # Each step takes part in collectives, so all ranks must run the same number, whatever each one finds.
        self.in_lockstep = torch.distributed.is_available() and torch.distributed.is_initialized()
        for _ in range(2 if self.in_lockstep else 1):  # DDP allocates its buckets anew in its second step
            trials.warm_up()
        trace, traced_peak, rules = trials.trace()
        self.solver = Solver(trace)
        self.curve = self.solver.curve()
        #: The plan that the trace ran under. Its peak is known, so it is the last resort.
        self.traced = self.solver.predict(rules)._replace(peak=traced_peak)
        self.plain = self.curve[-1]
        #: Planning has needed this much beyond one set of gradients, so it promises nothing lower.
        self.least = min(traced_peak - trials.state.spare, self.plain.peak)
        #: The plans that were run, each with its measured peak.
        self.measured: list[tuple[Point, int]] = []
        if traced_peak < self.curve[0].peak and traced_peak < self.plain.peak:
            self.curve.insert(0, self.traced)
        while len(self.curve) > 1 and self.curve[1].peak <= self.least:
            del self.curve[0]

    def run(self) -> Contents:
        while len(self.measured) < _ATTEMPTS and not self._has_fitted() and (point := self._next()) is not None:
            self.measured.append((point, self.trials.measure(point.rules)))
        for _ in range(_ATTEMPTS - len(self.measured) if self.in_lockstep else 0):
            self.trials.measure(min(self.measured, key=lambda pair: pair[1])[0].rules)
        if not self._has_fitted():
            raise self._refusal()
        return self._contents(*self.measured[-1])

    def _has_fitted(self) -> bool:
        if not self.measured:
            return False
        point, peak = self.measured[-1]
        return peak <= self.budget and (self.least <= self.budget or not point.rules)

    def _next(self) -> Point | None:
        """The cheapest plan that should fit, given how far off the predictions were so far."""
        untried = [point for point in self.curve if all(point is not other for other, _ in self.measured)]
        if not self.measured and self.plain.peak <= self.budget * _NEARLY:
            return self.plain
        if len(self.measured) < _ATTEMPTS - 1 and self.budget >= self.least:
            error = max((peak - point.peak for point, peak in self.measured), default=0)
            if fitting := [point for point in untried if point.peak + error <= self.budget]:
                return fitting[-1]
        lowest = self.curve[0]
        is_last = len(self.measured) == _ATTEMPTS - 1
        if any(point is lowest for point in untried) and not (is_last and self.traced.peak <= self.budget):
            return lowest
        is_promising = all(self.traced is not point and self.traced.peak < peak for point, peak in self.measured)
        return self.traced if is_promising else None

    def _contents(self, point: Point, peak: int) -> Contents:
        blocks = []
        for name in (name for name, _ in self.model.named_modules(remove_duplicate=False) if name in point.rules):
            counts, flops = self.solver.replayed(name, point.rules[name])
            blocks.append(BlockPlan(name, point.rules[name], wording.ops(counts, EXPENSIVE), flops))
        peaks = {id(tried): measured for tried, measured in self.measured}
        curve: list[CurvePoint] = []
        for each in sorted([*self.curve, point], key=lambda each: (peaks.get(id(each), each.peak), each.cost)):
            at = peaks.get(id(each), each.peak)
            if not curve or (at > curve[-1].peak and each.flops <= curve[-1].extra_flops):
                curve.append(CurvePoint(at, each.flops))
        return Contents(
            ModelSummary.of(self.model),
            self.budget,
            peak,
            point.flops,
            self.trials.forward_flops,
            self.trials.sees_workspace,
            tuple(blocks),
            tuple(curve),
        )

    def _refusal(self) -> BudgetError:
        # Only these plans are sure to be tried again by a fit that is given their peak.
        final = [pair for pair in self.measured if any(pair[0] is p for p in (self.curve[0], self.traced, self.plain))]
        point, peak = min(final, key=lambda pair: pair[1])
        floor = max(peak, self.least) if point.rules else peak
        if self.in_lockstep:
            floor += self._collective_margin(point.rules)
        occupants = self._occupants(point.rules, floor)
        message = wording.refusal(self.budget, floor, occupants, self.trials.idle, bool(self.trials.called))
        return BudgetError(message, self.budget, floor, occupants)

    def _collective_margin(self, blocks: Iterable[str]) -> int:
        """How much higher the same step may measure next time.

        Now and then a collective's own thread frees what was sent, and the profiler does not see that free. DDP sends
        a copy of the buffers. FSDP2 sends a block's parameters in forward and their gradients in backward.
        """
        sharded = (
            sum(p.nbytes for p in self.model.get_submodule(name).parameters() if hasattr(p, "device_mesh"))
            for name in blocks
        )
        return sum(buffer.nbytes for buffer in self.model.buffers()) + 2 * max(sharded, default=0)

    def _occupants(self, rules: Mapping[str, Rule], floor: int) -> dict[str, int]:
        found: Counter[str] = Counter()
        for kind, block, size in self.solver.occupants(rules):
            if kind == "backward":
                found["gradients of activations, and other temporaries of backward"] += size
            elif block is None:
                found["tensors made outside the blocks, such as masks and those of the loss"] += size
            elif kind == "recomputed":
                found[f"tensors for the backward of {f'the block {block!r}' if block else 'the model'}"] += size
            else:
                family = re.sub(r"\b\d+\b", "*", block)
                found[f"tensors from the forward of {f'the blocks {family!r}' if block else 'the model'}"] += size
        rest = floor - found.total()
        if rest > 0:
            found["what planning itself needs, and small allocations"] = rest
        else:
            found[found.most_common(1)[0][0] if found else ""] += rest
        return {description: size for description, size in found.most_common() if size > 0}
