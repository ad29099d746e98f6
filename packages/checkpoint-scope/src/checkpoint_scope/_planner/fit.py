"""The function `fit`. It measures the user's training step, and then returns a `Plan` or raises `BudgetError`."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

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
from .layouts import Layout, layouts_to_try
from .meter import storages_in
from .plan import Plan
from .records import Operation
from .refusal import describe_step, refusal
from .rule import WHOLE, Rule
from .search import Measured, Search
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
    """Make `model` recompute enough ops in backward that a training step stays within a memory budget.

        plan = checkpoint_scope.fit(model, lambda: model(**batch).loss.backward(), peak="6GiB", optimizer=optimizer)
        print(plan)

    `fit` picks the plan with the least extra work that it finds. Gradients stay the same, bit for bit.

    To measure memory, `fit` runs `step` a few times. Each run needs at most the budget plus one set of gradients. If
    the budget cannot be met, a run may need the lowest budget that can, plus the gradients. Afterwards, modules,
    optimizers, gradients and random generators are restored. In a distributed job, call `fit` on every rank.

    Args:
        model: The model. It gets hooks in place, as with `apply`. If it already has a plan, that plan is replaced.
        step: A function that runs one forward and backward pass on your largest batch. It must not update the
            parameters.
        peak: The budget, in bytes or as text such as `"6GiB"`. It applies to the accelerator if the step uses one. With
            `optimizer` or `micro_batches`, it covers all that an iteration needs besides the model: activations,
            gradients, and the optimizer's state and temporaries. Without them, it covers what `step` allocates on top
            of the memory in use before it, so gradients count only if `step` itself sets them to None.
        to: The submodules in which ops may be recomputed, written as for `apply`. By default `fit` finds the layers.
        optimizer: The optimizer, or a list of optimizers.
        micro_batches: How many times `step` runs for each optimizer update. The default is 1.

    Returns:
        The plan. It is empty, and nothing is installed, if the step already meets the budget.

    Raises:
        BudgetError: If no plan meets the budget. Its attribute `floor` is a budget that would succeed.
        ValueError: If the step runs no backward pass, or updates the parameters after it.
        RuntimeError: If the device's allocator does not report to torch's profiler, so that it cannot be measured.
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
    """Find and install a plan. This is the part that `fit` and `fit_trainer` share.

    `wrapper` is the model, or DDP around the model. `roots` are further objects whose attributes are restored after the
    step has been measured, such as the Trainer.
    """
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
        failed: list[Search] = []
        around = None
        while layouts:
            layout = layouts.pop(0)
            try:
                # Second calls always need a warm-up, because that run counts the FLOPs of each call.
                if not failed or layout.called_again:
                    self._warm_up(layout)
                search = Search.begin(trials, layout, spare)
                around = around or measure_surroundings(trials, self.model, self.iteration)
                # Recomputation cannot lower the memory needed between two steps, as by the optimizer's update. If that
                # is more than the budget, there is no point in making the step any smaller than that.
                budget = max(self.budget, around.between_steps.total()) - around.during_step.total()
                if layout.fallbacks and search.curve[0].peak + layout.saving <= budget:
                    layouts += [*layout.fallbacks, replace(layout, fallbacks=())]  # second calls may not be needed
                    continue
                found = search.find(budget)
            except Exception as error:
                # A second call can fail in any way, for example on an iterator that the first call has used up. If the
                # error has another cause, the layouts without second calls raise it too.
                if not layout.called_again:
                    raise
                trials.state.check_parameters()  # a write that cannot be undone must be reported in any case
                trials.no_second_calls = f"{type(error).__name__}: {error}"
                layouts += layout.fallbacks
                continue
            if found is None:
                failed.append(search)
            elif around.between_steps.total() <= self.budget:
                return self._contents(search, found, around)
            else:
                raise self._refusal_between_steps(search, found, around)
        assert around is not None
        raise self._refusal(min(failed, key=lambda search: search.floor()[0]), around)

    def _warm_up(self, layout: Layout) -> None:
        trials = self.trials
        # warm up twice if distributed: DDP reallocates its buckets in its second step
        for _ in range(2 if trials.in_lockstep else 1):
            trials.warm_up(layout)
        # A layer that has just set itself up, such as a codebook, may have side effects only from its next call on.
        if layout.called_again and trials.state.is_changed():
            trials.warm_up(layout)
        if self.iteration is not None and _has_sparse_gradients(self.iteration.parameters(self.model)):
            # A sparse gradient grows with each micro-batch, so each measurement has to run all the micro-batches.
            trials.steps_per_trial = self.iteration.micro_batches
            trials.without_gradients = self.iteration.parameters(self.model)

    def _prepare_gradients(self, has_bucket_views: bool) -> int:
        """Set up the `.grad` tensors for measuring the step, and return the spare bytes that measuring may use.

        `fit` promises to need at most the budget plus one set of gradients. The part of that allowance which these
        `.grad` tensors do not use is spare.
        """
        if self.iteration is not None:
            parameters = self.iteration.parameters(self.model)
            self.trials.gradients.free(parameters)
            self.trials.without_gradients = parameters if self.iteration.micro_batches == 1 else ()
            return sum(parameter.nbytes for parameter in parameters if parameter.requires_grad)
        saving = self.trials.gradients.lend(self.model)
        copies = sum(each.nbytes() for each in storages_in(list(self.model.buffers())) if each.device.type == "cpu")
        # With DDP's `gradient_as_bucket_view`, the user's gradients have to be copied once the buckets exist, which
        # uses up the saving. Count no saving even before they exist, or the lowest budget that `fit` can meet would
        # change after DDP's first step.
        return 0 if has_bucket_views else max(0, saving - copies)

    def _layouts(self, blocks: Sequence[Block]) -> list[Layout]:
        """Return the ways of dividing the model into recomputed segments, in the order in which to try them.

        They are chosen from a list of the step's ops, which `Trials.survey` gets by aborting the step when backward
        begins. DDP and FSDP cannot be aborted like that, and the ops of compiled code cannot be listed. In those cases,
        the only division is one segment for each of `blocks`.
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
        """Return whether the budget would still hold if the user compiled the plan's submodules after `fit`.

        A compiled submodule can only be recomputed entirely. Its backward also frees the gradients of its output and
        parameters later than eager autograd does, so the estimate adds their size (`late`).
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
        """Return the bytes by which the measured peak of a distributed step can vary from run to run.

        Sometimes the background thread of a collective frees the tensor that was sent, and the profiler does not see
        that free. So the margin is the size of what is sent. DDP sends a copy of the buffers. FSDP2 sends a layer's
        parameters in forward and their gradients in backward.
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
    """Build `Plan.curve` from the plans that `search` considered. Use a plan's measured peak if it has one."""
    points = [point._replace(peak=peak.bytes) for point, peak in search.measured]
    points += [point for point in search.curve if all(point.rules != each.point.rules for each in search.measured)]
    curve: list[CurvePoint] = []
    steps = search.trials.steps_per_trial
    for peak, _, flops in sorted((around.whole(point.peak), point.cost, point.flops // steps) for point in points):
        if not curve or (peak > curve[-1].peak and flops <= curve[-1].extra_flops):
            curve.append(CurvePoint(peak, flops))
    return tuple(curve)
