"""A plan keeps its budget and its exact gradients on blocks that are compiled, before or after `fit`."""

import copy
import pickle
import random
import warnings
from functools import reduce

import pytest
import torch
from torch import nn

from benchmarks.fit.measure import peak_of
from checkpoint_scope import Plan, RecomputeError, fit
from tests.checkpoint_scope.planner import jobs
from tests.checkpoint_scope.planner.jobs import WIDTH
from tests.dynamo import require_dynamo


@pytest.fixture(autouse=True)
def _fresh_compiler():
    require_dynamo()
    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the plan of checkpoint_scope")
        yield


class Backend:
    """Counts the graphs that it compiles, and how often they run."""

    def __init__(self, name="aot_eager"):
        self.compile, self.graphs, self.runs = torch._dynamo.lookup_backend(name), 0, 0

    def __call__(self, graph, inputs):
        compiled = self.compile(graph, inputs)
        self.graphs += 1

        def counted(*args):
            self.runs += 1
            return compiled(*args)

        return counted


def in_place(model, **options):
    for block in model:
        block.compile(**options)


def wrapped(model, **options):
    for index, block in enumerate(model):
        model[index] = torch.compile(block, **options)


def forward_only(model, **options):
    for block in model:
        block.forward = torch.compile(block.forward, **options)


class Block(nn.Module):
    """It has few ops, so that it compiles quickly."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 8 * WIDTH, bias=False), nn.Linear(8 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return self.down(torch.dropout(self.up(x).sin(), 0.1, True))


class Normed(Block):
    def __init__(self):
        super().__init__()
        self.statistics = nn.BatchNorm1d(48, affine=False)

    def forward(self, x):
        return super().forward(self.statistics(x))


def new_job(block=Block, depth=4, **options):
    return jobs.job(jobs.stack(block, depth), **options)


def outcome(job, steps=3):
    torch.manual_seed(1)
    job.model.zero_grad(set_to_none=False)
    peak = max(peak_of(job.step, next(job.model.parameters()).device) for _ in range(steps))
    return peak, [parameter.grad.clone() for parameter in job.model.parameters()] + list(job.model.buffers())


@pytest.mark.parametrize("when", ["before fit", "after fit"])
@pytest.mark.parametrize("compile_blocks", [in_place, wrapped, forward_only])
def test_the_blocks_run_compiled_exactly_and_within_the_budget(compile_blocks, when):
    plain, planned = (new_job(Normed) for _ in "ab")
    backend = Backend()
    options = {"backend": backend, "fullgraph": True}
    compile_blocks(plain.model, **options)
    outcome(plain, steps=1)
    peak, expected = outcome(plain)
    torch.compiler.reset()

    if when == "after fit":
        plan = fit(planned.model, planned.step, peak=0.7 * peak)
    compile_blocks(planned.model, **options)
    if when == "before fit":
        plan = fit(planned.model, planned.step, peak=0.7 * peak)
    outcome(planned, steps=1)
    backend.runs = 0
    peak, actual = outcome(planned)
    assert peak <= plan.budget and jobs.same(actual, expected)
    assert backend.runs == 3 * (4 + len(plan.names))
    plan.remove()
    backend.runs = 0
    assert peak_of(planned.step) > plan.budget and backend.runs == 4


@pytest.mark.torch_skip("<2.5", reason="torch compiles each module object by itself")
def test_like_blocks_share_their_graph():
    job, backend = new_job(depth=12), Backend()
    plan = fit(job.model, job.step, peak=0.5 * jobs.plain_run(job)[0])
    in_place(job.model, backend=backend, fullgraph=True)
    job.step()
    # The first block's input needs no gradient, and the last blocks have no hooks.
    assert len(plan.names) > 4 and backend.graphs <= 3


@pytest.mark.requires_cuda
@pytest.mark.parametrize("autocast", [False, True])
def test_with_inductor_on_a_gpu(autocast):
    plain, planned = (jobs.job(jobs.stack(depth=6), device="cuda", autocast=autocast) for _ in "ab")
    for job in (plain, planned):
        in_place(job.model, fullgraph=True)
        job.step()
    peak, expected = outcome(plain)
    plan = fit(planned.model, planned.step, peak=0.7 * peak)
    peak, actual = outcome(planned)
    assert plan.names and peak <= plan.budget and jobs.same(actual, expected)


def test_every_budget_is_met_with_as_few_blocks_as_it_needs(torch_device):
    job = new_job(device=torch_device, autocast=True)
    in_place(job.model, backend="aot_eager")
    floor = jobs.check_budgets(job, (0, 0.5, 1), floor_below=0.6)
    plain, _ = job.run()
    counts = [len(fit(job.model, job.step, peak=peak).names) for peak in (floor, plain - 1, plain)]
    assert counts[0] > counts[1] == 1 and counts[2] == 0


def test_a_plan_that_needs_parts_of_blocks_says_so_and_runs_them_uncompiled():
    job, backend = jobs.job(), Backend()
    _, gradients = jobs.plain_run(job)
    plan = jobs.at_floor(job)
    in_place(job.model, backend=backend, fullgraph=True)
    with pytest.warns(RuntimeWarning, match="its blocks run uncompiled. Call fit after compiling them"):
        peak, planned_gradients = job.run()
    assert peak <= plan.budget and jobs.same(planned_gradients, gradients) and backend.runs == 0


def test_under_one_graph_for_the_whole_model_the_first_step_says_so(tmp_path):
    job = new_job(depth=2)
    jobs.at_floor(job).save(tmp_path / "plan.json")
    job.model.compile(backend="aot_eager", fullgraph=True)
    with pytest.warns(RuntimeWarning, match="cannot act inside this compiled code.*Compile each block"):
        job.step()
    with pytest.warns(RuntimeWarning, match="cannot act inside this compiled code"):
        Plan.load(tmp_path / "plan.json", job.model)


@pytest.mark.parametrize("passed", ["the model", "the wrapper"])
def test_a_refusal_names_compiled_code(passed):
    model = jobs.stack(Block, 2)
    job = jobs.job(torch.compile(model, backend="aot_eager"))
    error = jobs.refusal(model if passed == "the model" else job.model, job.step)
    assert "compiled code" in next(iter(error.occupants)) and "Compile each block" in str(error)


def test_side_effects_happen_once():
    class Caching(Block):
        def forward(self, x, cache):
            cache.append(x.detach().mean())
            return super().forward(x) * len(cache) * random.random()

    def make():
        model, batch, cache = nn.ModuleList(jobs.stack(Caching, 3)), torch.randn(4, 48, WIDTH), []
        in_place(model, backend="aot_eager")

        def step():
            cache.clear()
            model[2](model[1](model[0](batch, cache), cache), cache).square().mean().backward()

        state = random.getstate()
        step()  # compiling draws random numbers
        model.zero_grad(), random.setstate(state)
        return model, step, lambda: cache

    jobs.check_trains_as_without_a_plan(make, lambda model, step: jobs.fit_at_floor(model, step).names[0])


def test_hooks_plain_tensors_and_frozen_parameters_are_as_in_the_first_call():
    class Averaging(Block):
        def __init__(self):
            super().__init__()
            self.mean = torch.zeros(WIDTH)

        def forward(self, x):
            self.mean.lerp_(x.detach().mean((0, 1)), 0.1)
            return super().forward(x + self.mean)

    def make():
        job, statistics = new_job(Averaging, 3), nn.BatchNorm1d(48, affine=False)
        job.model[0].register_forward_hook(lambda module, args, output: [statistics(output.detach()), None][1])
        in_place(job.model, backend="aot_eager")

        def step():
            job.model[1].requires_grad_(False)
            loss = job.loss()
            job.model[1].requires_grad_(True)
            loss.backward()

        return job.model, step, lambda: (statistics.state_dict(), [block.mean for block in job.model])

    jobs.check_trains_as_without_a_plan(make, lambda model, step: jobs.fit_at_floor(model, step).names[1])


@pytest.mark.parametrize("unseen", [False, True])
def test_a_weight_that_changes_before_backward_is_an_error(unseen):
    job = new_job(depth=2)
    in_place(job.model, backend="aot_eager")
    jobs.at_floor(job)
    job.step(), job.step(), job.step()
    loss, weight = job.loss(), job.model[0].up.weight
    (weight.data if unseen else weight.detach()).add_(1)
    with pytest.raises(RecomputeError, match="cannot recompute the compiled Block.*block uncompiled"):
        loss.backward()


def test_a_copy_loses_the_compilation_and_keeps_the_plan():
    job = new_job(depth=2)
    in_place(job.model, backend="aot_eager")
    plain, _ = jobs.plain_run(job)
    jobs.at_floor(job)
    job.step()
    for copied in (copy.deepcopy(job.model), pickle.loads(pickle.dumps(job.model))):
        assert jobs.plain_run(jobs.job(copied))[0] < 0.8 * plain


def test_a_module_that_is_passed_to_the_blocks_is_updated_once():
    class Borrowing(Block):
        def forward(self, x, norm):
            return super().forward(norm(x))

    def make():
        model, norm, batch = jobs.stack(Borrowing), nn.BatchNorm1d(WIDTH), torch.randn(512, WIDTH)
        in_place(model, backend="aot_eager")
        return model, lambda: reduce(lambda x, block: block(x, norm), model, batch).sum().backward(), norm.state_dict

    def prepare(model, step):
        assert jobs.fit_at_floor(model, step).names

    jobs.check_trains_as_without_a_plan(make, prepare, steps=1)
