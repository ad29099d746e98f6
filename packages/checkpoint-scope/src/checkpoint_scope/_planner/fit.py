"""`fit`: runs the trials in order, and then returns a plan or raises `BudgetError`."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from .._compiled import is_compiled
from .._options import caller_location
from .._select import Selector
from . import libraries, wording
from .blocks import Block, as_called, enclosing, find_blocks, parts_of, skipped_layers
from .budget import BudgetError, bytes_in
from .contents import BlockPlan, Contents, CurvePoint, ModelSummary
from .hooks import EarlierPlan, uninstall
from .iteration import Iteration, Surroundings, measure_surroundings
from .meter import storages_in
from .plan import Plan
from .records import Operation
from .refusal import describe_step, refusal
from .rule import WHOLE, Rule
from .search import Measured, Search
from .segments import Layout, layouts_to_try
from .trial import Trials

To = Selector | Iterable[Selector] | None


def fit(
    model: nn.Module,
    step: Callable[[], object],
    *,
    peak: int | float | str,
    to: To = None,
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    micro_batches: int | None = None,
) -> Plan:
    """Install the cheapest plan of recomputation that keeps a training step within a memory budget.

        plan = checkpoint_scope.fit(model, lambda: model(**batch).loss.backward(), peak="6GiB", optimizer=optimizer)
        print(plan)

    Gradients stay the same, bit for bit. Planning runs `step` a few times, each within the budget (or the floor) and
    one set of gradients. It leaves modules, optimizers, gradients and random generators as they were. In a
    distributed job, call it on every rank.

    Args:
        model: It is changed in place, as by `apply`. A plan that it already has is replaced.
        step: Runs one forward and backward pass on your largest batch, and does not update the parameters.
        peak: Bytes, or text such as `"6GiB"`, on the accelerator if the step uses one. With `optimizer` or
            `micro_batches`, it bounds all that an iteration needs beside the model: activations, gradients, and the
            optimizer's state and temporaries. Without them, it bounds what a step allocates above what was alive
            before it, so gradients count only if the step itself sets them to None.
        to: The submodules in which something may be recomputed, as for `apply`. By default they are found.
        optimizer: The optimizer, or a list of them.
        micro_batches: How many times `step` runs for each update. The default is 1.

    Returns:
        The plan. It is empty, and nothing is installed, if the step already meets the budget.

    Raises:
        BudgetError: If no plan meets the budget. Its `floor` is a budget that would succeed.
        ValueError: If the step runs no backward pass, or updates the parameters after it.
        RuntimeError: If the device's allocator cannot be measured.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fit takes the model first, an nn.Module, not {model!r}")
    if not callable(step) or isinstance(step, nn.Module):
        raise TypeError(f"step must be a function that runs forward and backward, not a {type(step).__name__}")
    if not libraries.unwrapped(model).training and any(map(libraries.has_dropout, model.modules())):
        advice = "If you train with dropout, call model.train() before fit, or the step may exceed the budget"
        warnings.warn(f"fit is planning for a model in eval mode. {advice}", stacklevel=2)
    return make_plan(model, step, bytes_in(peak), to, Iteration.of(optimizer, micro_batches))


def make_plan(
    wrapper: nn.Module,
    step: Callable[[], object],
    budget: int,
    to: To,
    iteration: Iteration | None,
    roots: Iterable[object] = (),
) -> Plan:
    """Plan for the model in `wrapper`, which may be the model itself. For `roots`, see `State`."""
    location, blocks, model = caller_location(), find_blocks(wrapper, to), libraries.unwrapped(wrapper)
    libraries.reshard(model)
    earlier, trials = EarlierPlan(model), None
    try:
        uninstall(model)
        trials = Trials(model, step, location, roots)
        trials.begin()
        planner = _Planner(model, trials, budget, iteration)
        contents = planner.plan(blocks, may_survey=to is None, has_bucket_views=libraries.has_bucket_views(wrapper))
        trials.close()
        if skipped := skipped_layers(blocks, trials.called):
            advice = "A step that runs more layers may exceed the budget, so plan with a step that runs them all"
            warnings.warn(f"the step did not run {', '.join(skipped)}. {advice}", stacklevel=3)
        return Plan(contents, model, location)
    except BaseException:
        if trials is not None:
            trials.close()
        earlier.put_back()
        raise


class _Planner:
    def __init__(self, model: nn.Module, trials: Trials, budget: int, iteration: Iteration | None) -> None:
        self.model, self.trials, self.budget, self.iteration = model, trials, budget, iteration

    def plan(self, blocks: Sequence[Block], *, may_survey: bool, has_bucket_views: bool) -> Contents:
        trials, spare = self.trials, self._prepare_gradients(has_bucket_views)
        layouts = self._layouts(blocks) if may_survey else [Layout(blocks)]
        for _ in range(2 if trials.in_lockstep else 1):  # DDP allocates its buckets anew in its second step
            trials.warm_up(layouts[0])
        if self.iteration is not None and _has_sparse_gradients(self.iteration.parameters(self.model)):
            # A sparse gradient grows with each micro-batch, so a trial has to run them all.
            trials.steps_per_trial = self.iteration.micro_batches
            trials.without_gradients = self.iteration.parameters(self.model)
        failed: list[Search] = []
        around = None
        for layout in layouts:
            search = Search.begin(trials, layout, spare)
            around = around or measure_surroundings(trials, self.model, self.iteration)
            # No plan can lower the peak between two steps, so the search never aims below it.
            found = search.find(max(self.budget, around.between_steps.total()) - around.during_step.total())
            if found is None:
                failed.append(search)
            elif around.between_steps.total() <= self.budget:
                return self._contents(search, found, around)
            else:
                raise self._refusal_between_steps(search, found, around)
        assert around is not None
        raise self._refusal(min(failed, key=lambda search: search.floor()[0]), around)

    def _prepare_gradients(self, has_bucket_views: bool) -> int:
        """Set up the gradients that the trials use, and return the bytes that this saves.

        Planning may allocate one set of gradients beyond the budget, so the trials may use the saved bytes otherwise.
        """
        if self.iteration is not None:
            parameters = self.iteration.parameters(self.model)
            self.trials.gradients.free(parameters)
            self.trials.without_gradients = parameters if self.iteration.micro_batches == 1 else ()
            return sum(parameter.nbytes for parameter in parameters if parameter.requires_grad)
        saving = self.trials.gradients.lend(self.model)
        copies = sum(each.nbytes() for each in storages_in(list(self.model.buffers())) if each.device.type == "cpu")
        # Gradients that are views of DDP's buckets must be copied once the buckets exist. So count no saving for them,
        # or the floor would differ before and after DDP's first step.
        return 0 if has_bucket_views else max(0, saving - copies)

    def _layouts(self, blocks: Sequence[Block]) -> list[Layout]:
        """The layouts to try, in order. They are chosen from a survey where one is possible.

        A survey breaks off the step, which DDP and FSDP do not allow. Nor can it see into compiled code.
        """
        if self.trials.in_lockstep or any(map(is_compiled, self.model.modules())):
            return [Layout(blocks)]
        outer = enclosing(self.model, blocks)
        by_module = {block.module: block for block in (*parts_of(blocks), *outer, *blocks)}
        survey = self.trials.survey(list(by_module.values()))
        return layouts_to_try(survey, as_called(blocks, self.trials.called), outer, self.budget)

    def _contents(self, search: Search, found: Measured, around: Surroundings) -> Contents:
        rules, blocks, steps = search.installed(found.point), [], self.trials.steps_per_trial
        replayed: dict[str, list[Operation]] = {name: [] for name in rules}
        for block, rule in found.point.rules.items():
            for op in search.solver.replayed(block, rule):
                replayed[search.anchors.block_of(block, op.name, op.occurrence)].append(op)
        for name in (name for name, _ in self.model.named_modules(remove_duplicate=False) if name in rules):
            ops = replayed[name][: len(replayed[name]) // steps]
            flops, moved = sum(op.flops for op in ops), sum(op.moved for op in ops)
            blocks.append(BlockPlan(name, rules[name], wording.ops(op.name for op in ops), flops, moved))
        return Contents(
            ModelSummary.of(self.model),
            self.budget,
            around.whole(found.peak.bytes),
            found.point.flops // steps,
            self.trials.facts.forward_flops,
            self.trials.sees_workspace,
            tuple(blocks),
            _curve(search, around),
            self._fits_whole(search, found, around),
            self.iteration is not None,
        )

    def _fits_whole(self, search: Search, found: Measured, around: Surroundings) -> bool:
        """Whether the budget would hold if the blocks were compiled later, and so could only be recomputed whole.

        Compiled backward frees the gradients of a block's output and parameters later than autograd does.
        """
        rules, solver = found.point.rules, search.solver
        if WHOLE in rules.values():
            return True
        late = (solver.largest_tensor(name) + _trained_bytes(self.model.get_submodule(name)) for name in rules)
        error = max(0, found.peak.bytes - found.point.peak)
        whole = solver.predict(dict.fromkeys(rules, WHOLE)).peak + error + max(late, default=0)
        return around.whole(whole) <= self.budget

    def _refusal(self, search: Search, around: Surroundings) -> BudgetError:
        floor, rules = search.floor()
        found = describe_step(self.model, self.trials, search.trace, search.solver.occupants(rules))
        found += Counter({part.value: size for part, size in around.during_step.items()})
        return refusal(self.budget, around.whole(floor) + self._collective_margin(rules), found, self.trials)

    def _refusal_between_steps(self, search: Search, found: Measured, around: Surroundings) -> BudgetError:
        floor = around.whole(found.peak.at_most) + self._collective_margin(found.point.rules)
        return refusal(
            self.budget, floor, {part.value: size for part, size in around.between_steps.items()}, self.trials
        )

    def _collective_margin(self, rules: Mapping[str, Rule]) -> int:
        """The bytes by which the same distributed step may measure higher next time.

        Now and then a collective's own thread frees what was sent, and the profiler does not see that free. DDP sends
        a copy of the buffers. FSDP2 sends a block's parameters in forward and their gradients in backward.
        """
        if not self.trials.in_lockstep:
            return 0
        sharded = (libraries.sharded_bytes(self.model.get_submodule(name)) for name in rules)
        return sum(buffer.nbytes for buffer in self.model.buffers()) + 2 * max(sharded, default=0)


def _has_sparse_gradients(parameters: Iterable[Tensor]) -> bool:
    return any(parameter.grad is not None and parameter.grad.is_sparse for parameter in parameters)


def _trained_bytes(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters() if parameter.requires_grad)


def _curve(search: Search, around: Surroundings) -> tuple[CurvePoint, ...]:
    """The search's curve, with the measured peaks in place of the predicted ones."""
    points = [point._replace(peak=peak.bytes) for point, peak in search.measured]
    points += [point for point in search.curve if all(point.rules != each.point.rules for each in search.measured)]
    curve: list[CurvePoint] = []
    steps = search.trials.steps_per_trial
    for peak, _, flops in sorted((around.whole(point.peak), point.cost, point.flops // steps) for point in points):
        if not curve or (peak > curve[-1].peak and flops <= curve[-1].extra_flops):
            curve.append(CurvePoint(peak, flops))
    return tuple(curve)
