"""A block with much that a scope cannot recompute is called a second time in backward, if that is safe."""

import copy
import pickle
import queue
from functools import partial, reduce

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from benchmarks.fit.measure import Workload, peak_of
from checkpoint_scope import Plan, RecomputeError, fit
from tests.checkpoint_scope.planner import jobs
from tests.checkpoint_scope.planner import kernel_blocks as blocks
from tests.checkpoint_scope.planner.kernel_blocks import SHAPE, Block, calls_again, job


@pytest.mark.parametrize("kind", [Block, blocks.Leaky, blocks.Sparse])
def test_the_floor_is_that_of_torchs_checkpoint(kind):
    workload, x = job(kind), torch.randn(SHAPE)
    floor = jobs.check_budgets(workload, (0, 0.1))

    def with_torch(x=x):
        for block in workload.model:
            x = checkpoint(block, x, use_reentrant=False)
        x.square().mean().backward()

    assert floor <= 1.03 * peak_of(with_torch) < workload.floor(to=kind)


def test_the_floor_of_gru_layers_whose_cells_overwrite_what_they_have_read():
    model, batch = nn.ModuleList(nn.GRU(32, 16, bidirectional=True) for _ in range(3)), torch.randn(4, 256, 32)

    def loss(call=lambda layer, x: layer(x), x=batch):
        for layer in model:
            x, _ = call(layer, x)
        return x.square().mean()

    floor = jobs.check_budgets(Workload(model, loss), (0,))
    assert floor <= 1.03 * peak_of(lambda: loss(partial(checkpoint, use_reentrant=False)).backward())


def test_planning_stays_within_that_floor_and_the_gradients():
    workload = jobs.job(jobs.stack(Block, 16), shape=SHAPE)
    floor, gradients = workload.floor(), sum(parameter.nbytes for parameter in workload.model.parameters())
    assert peak_of(lambda: fit(workload.model, workload.step, peak=floor)) <= floor + gradients


def test_a_refusal_does_not_take_the_arguments_of_second_calls_for_a_cache():
    workload = job()
    assert "cache" not in str(jobs.refusal(workload.model, workload.step))


def test_a_budget_that_scopes_meet_runs_no_python_code_twice():
    workload = job()
    plan = fit(workload.model, workload.step, peak=0.9 * jobs.plain_run(workload)[0])
    assert plan.names and not calls_again(plan)


@pytest.mark.parametrize(
    "kind",
    [
        blocks.DrawingGlobally,
        blocks.Freezing,
        blocks.Hooking,
        blocks.HookingNode,
        blocks.Numbered,
        blocks.Scaling,
        blocks.Reassigning,
        blocks.Swapping,
        blocks.WithWeightAttribute,
    ],
)
def test_buffers_attributes_hooks_and_random_numbers_are_as_without_a_plan(kind, torch_device):
    def make():
        workload = job(kind, torch_device)
        return workload.model, workload.step, lambda: [block.calls for block in workload.model]

    def prepare(model, step):
        assert calls_again(jobs.fit_at_floor(model, step))

    jobs.check_trains_as_without_a_plan(make, prepare)
    assert torch.get_default_dtype() is torch.float32


@pytest.mark.parametrize(
    "kind",
    [
        blocks.Logging,
        blocks.Counted,
        blocks.Noisy,
        blocks.Borrowing,
        blocks.Averaging,
        blocks.AveragingLater,
        blocks.Binary,
        blocks.Drawing,
        blocks.InPlace,
        blocks.LookingUp,
        blocks.Registering,
        blocks.Collecting,
        blocks.Tracking,
        blocks.Decorated,
        blocks.Numbering,
        blocks.Iterating,
        blocks.Metered,
    ],
)
def test_a_block_that_is_unsafe_to_call_twice_gets_a_scope_instead(kind):
    workload = job(kind)
    plain, plan = jobs.plain_run(workload)[0], jobs.at_floor(workload)
    assert plan.names and not calls_again(plan)
    assert peak_of(workload.step) <= plan.budget < plain


def test_a_refusal_says_why_no_block_is_called_again():
    workload = job(blocks.Iterating)
    assert "iterator of the class cycle" in str(jobs.refusal(workload.model, workload.step))


def test_a_block_that_can_reach_too_many_objects_to_watch_gets_a_scope_instead():
    tables = [[[] for _ in range(400)] for _ in range(400)]

    class Reaching(Block):
        def middle(self, x):
            return super().middle(x / len(tables))

    workload = job(Reaching)
    assert "too many objects" in str(jobs.refusal(workload.model, workload.step))


def test_a_block_that_fails_in_its_second_call_gets_a_scope_instead():
    class Taking(Block):
        def forward(self, x, shifts):
            return super().forward(x + next(shifts))

    model = jobs.stack(Taking, 6)

    def step():
        x, shifts = torch.ones(SHAPE), iter(range(6))
        for block in model:
            x = block(x, shifts)
        x.square().mean().backward()

    plan = jobs.fit_at_floor(model, step)
    assert plan.names and not calls_again(plan)


def test_one_module_that_the_model_calls_many_times():
    class Looping(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = Block()

        def forward(self, x):
            return reduce(lambda x, _: self.block(x), range(8), x)

    workload = jobs.job(Looping(), shape=SHAPE)
    jobs.check_budgets(workload, (0,), floor_below=0.4)
    assert jobs.at_floor(workload).names == ("block",)


def test_a_hook_that_is_added_after_planning_counts_once():
    workload, calls = job(), 0

    def count(*_):
        nonlocal calls
        calls += 1

    jobs.at_floor(workload)
    workload.model[1].up.register_forward_hook(count)
    workload.step()
    assert calls == 1


def test_a_hook_for_all_modules_that_the_step_adds_rules_out_second_calls():
    workload = job()

    def step():
        with nn.modules.module.register_module_forward_hook(lambda *_: blocks.Registry.add()):
            workload.step()

    assert not calls_again(jobs.fit_at_floor(workload.model, step))


@pytest.mark.parametrize("length", [20, 2000])
def test_a_hook_that_logs_tensors_does_not_raise_the_peak(length):
    workload, log = job(), []
    workload.model[1].up.register_forward_hook(lambda module, args, output: log.append((1, output.detach().mean(0))))
    workload.step()
    plan = jobs.at_floor(workload)
    log[:] = [(1, torch.zeros(1024)) for _ in range(length)]
    assert calls_again(plan) and peak_of(workload.step) <= plan.budget
    assert len(log) == length + 1


def test_an_object_that_the_hooks_of_all_layers_share_counts_once_towards_the_limit():
    class Recorder:
        def __init__(self):
            self.rows = [[[] for _ in range(200)] for _ in range(100)]

        def hook(self, *_):
            assert self.rows

    workload, recorder = job(), Recorder()
    for block in workload.model:
        block.up.register_forward_hook(recorder.hook)
    assert "failed with" not in str(jobs.refusal(workload.model, workload.step))


def test_a_weight_that_is_made_for_each_call_is_freed():
    """Offloading libraries make such weights."""

    class Loading(Block):
        def middle(self, x):
            weight = nn.Parameter(torch.ones(64, 64), requires_grad=False)
            loaded.put(StorageWeakRef(weight.untyped_storage()))
            return super().middle(F.linear(x, weight))

    workload, loaded = job(Loading), queue.SimpleQueue()
    plan = jobs.at_floor(workload)
    loaded = queue.SimpleQueue()
    loss = workload.loss()
    assert calls_again(plan) and loss.requires_grad and loaded.get_nowait().expired()


def test_torch_func_runs_the_blocks_as_usual():
    model = jobs.stack(blocks.Leaky, 6)
    assert calls_again(jobs.at_floor(jobs.job(model, shape=SHAPE)))
    x = torch.randn(SHAPE, requires_grad=True)
    torch.manual_seed(0)
    model.eval()(x).sum().backward()
    torch.manual_seed(0)
    assert torch.equal(torch.func.grad(lambda x: model(x).sum())(x), x.grad)


def test_a_replica_of_data_parallel_is_refused():
    workload = job()
    jobs.at_floor(workload)
    with pytest.raises(RuntimeError, match=r"does not work with nn\.DataParallel"):
        workload.model[0]._replicate_for_data_parallel()(torch.randn(SHAPE))


def test_a_setting_that_changes_before_backward_is_an_error(monkeypatch):
    workload = job()
    jobs.at_floor(workload)
    loss = workload.loss()
    monkeypatch.setitem(blocks.SETTINGS, "scale", 1.0000002)
    with pytest.raises(RecomputeError, match=r"Block by calling it again: its second call gave another result"):
        loss.backward()


@pytest.mark.parametrize("way", ["deepcopy", "pickle", "file"])
def test_the_plan_survives_copying(way, tmp_path):
    workload = job()
    gradients, plan = jobs.plain_run(workload)[1], jobs.at_floor(workload)
    if way == "file":
        plan.save(tmp_path / "plan.json")
        assert calls_again(Plan.load(tmp_path / "plan.json", model := jobs.stack(Block, 6)))
    else:
        model = copy.deepcopy(workload.model) if way == "deepcopy" else pickle.loads(pickle.dumps(workload.model))
    # The step calls the blocks and not their parent, so no hook of the parent can complete the copied plan.
    x = torch.randn(SHAPE, generator=torch.Generator().manual_seed(1))
    peak, found = jobs.plain_run(Workload(model, lambda: reduce(lambda x, block: block(x), model, x).square().mean()))
    assert peak <= plan.budget and jobs.same(found, gradients)


def test_removing_the_plan_leaves_nothing_behind():
    workload = job()
    jobs.at_floor(workload).remove()
    assert b"checkpoint_scope._" not in pickle.dumps(workload.model)
    assert not any("forward" in vars(block) for block in workload.model)


def test_a_shallow_copy_of_a_block_is_refused_with_and_without_gradients():
    workload = job()
    jobs.at_floor(workload)
    for context in (torch.enable_grad, torch.no_grad):
        with context(), pytest.raises(RuntimeError, match=r"copy\.deepcopy"):
            copy.copy(workload.model[1])(torch.randn(SHAPE))


def test_a_forward_that_the_class_gets_after_planning_is_used(monkeypatch):
    workload, x = job(), torch.randn(SHAPE)
    assert calls_again(jobs.at_floor(workload))
    monkeypatch.setattr(Block, "forward", lambda self, x: x + 1)
    assert torch.equal(workload.model(x), reduce(lambda x, _: x + 1, workload.model, x))


def test_a_metric_that_a_hook_holds_counts_once():
    class Recorder:
        def __init__(self):
            self.metric = nn.BatchNorm1d(64, affine=False)

        def hook(self, module, args, output):
            self.metric(output.detach())

    workload, recorder = job(), Recorder()
    assert calls_again(jobs.at_floor(workload))
    workload.model[1].up.register_forward_hook(recorder.hook)
    workload.step()
    assert recorder.metric.num_batches_tracked == 1


def test_the_second_call_uses_the_attention_kernel_of_the_first():
    class Attending(Block):
        def middle(self, x):
            heads = x.view(32, 2, 32, 32)
            return super().middle(F.scaled_dot_product_attention(heads, heads, heads).reshape(x.shape))

    def make():
        workload = job(Attending)

        def step():
            with sdpa_kernel(SDPBackend.MATH):
                loss = workload.loss()
            loss.backward()

        return workload.model, step, list

    def prepare(model, step):
        assert calls_again(jobs.fit_at_floor(model, step))

    jobs.check_trains_as_without_a_plan(make, prepare, steps=1)


def test_two_backward_passes_through_one_graph_need_no_more_than_torchs_checkpoint():
    model, batch = jobs.stack(Block, 6), torch.randn(SHAPE)

    def step(call=lambda block, x: block(x)):
        y = reduce(lambda x, block: call(block, x), model, batch)
        y.mean().backward(retain_graph=True)
        y.square().mean().backward()

    step()
    theirs = peak_of(lambda: step(partial(checkpoint, use_reentrant=False)))
    assert calls_again(plan := jobs.fit_at_floor(model, step))
    assert peak_of(step) <= plan.budget <= 1.03 * theirs


def test_a_retained_graph_and_a_second_derivative_after_planning():
    def make():
        workload = job(blocks.Scaling)

        def step():
            loss = workload.loss()
            (gradient,) = torch.autograd.grad(loss, workload.model[1].up.weight, create_graph=True)
            loss.backward(retain_graph=True)
            (loss + gradient.square().sum()).backward()

        return workload.model, step, list

    def prepare(model, step):
        assert calls_again(jobs.at_floor(jobs.job(model, shape=SHAPE)))

    jobs.check_trains_as_without_a_plan(make, prepare, steps=2)


def test_a_backward_pass_within_a_block_that_begins_after_planning_is_an_error():
    class Forces(Block):
        is_on = False

        def forward(self, x):
            y = super().forward(x)
            return y + torch.autograd.grad(y.sum(), self.up.bias, create_graph=True)[0].sum() if self.is_on else y

    workload = job(Forces)
    assert calls_again(jobs.at_floor(workload))
    Forces.is_on = True
    with pytest.raises(RecomputeError, match="backward pass inside its forward"):
        workload.step()
