"""With no `to`, the floor is no higher than what torch's checkpoint reaches on the obvious modules."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.fit.measure import Workload, peak_of
from checkpoint_scope import fit
from tests.checkpoint_scope.planner import jobs


class Narrow(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        return x + self.second(F.gelu(self.first(x)))


def stages():
    return nn.Sequential(*(nn.Sequential(*(Narrow() for _ in range(6))) for _ in range(6)))


def check_floor(model, batch):
    """Check that the floor of `model`, an nn.Sequential, is that of torch's checkpoint on each member, or lower."""
    floor = jobs.check_budgets(Workload(model, lambda: model(batch).square().mean()), (0,))
    with_torch = functools.partial(functools.reduce, lambda x, layer: checkpoint(layer, x, use_reentrant=False), model)
    assert floor <= 1.03 * peak_of(lambda: with_torch(batch).square().mean().backward())


def test_stages_that_the_step_calls_itself():
    model, batch = stages(), torch.randn(1024, 16)

    def loss(call=lambda stage, x: stage(x)):
        x = batch
        for stage in model:
            x = call(stage, x)
        return x.square().mean()

    floor = jobs.check_budgets(Workload(model, loss), (0, 0.3))
    assert floor <= peak_of(lambda: loss(lambda stage, x: checkpoint(stage, x, use_reentrant=False)).backward())


def test_recurrent_layers_are_recomputed_and_their_flops_counted():
    model, batch = nn.ModuleList(nn.LSTM(16, 16) for _ in range(4)), torch.randn(50, 8, 16)
    workload = Workload(model, lambda: functools.reduce(lambda x, layer: layer(x)[0], model, batch).square().mean())
    jobs.check_budgets(workload, (0,), floor_below=0.5)
    plan, weights = jobs.at_floor(workload), 2 * 16 * 64
    assert plan.extra_flops == 3 * 2 * 50 * 8 * weights  # the last layer is stored, since the loss needs its output


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_layers_that_look_up_bags_of_embeddings(mode):
    class Lookup(nn.Module):
        def __init__(self):
            super().__init__()
            self.bag, self.down = nn.EmbeddingBag(8, 128, mode=mode), nn.Linear(128, 16)

        def forward(self, x):
            return x + self.down(F.gelu(self.bag(bags)))

    bags = torch.randint(8, (512, 2))
    check_floor(jobs.stack(Lookup, 6), torch.randn(512, 16))


def test_a_loss_that_saves_the_output_of_the_last_layer():
    class Filter(Narrow):
        def forward(self, x):
            return super().forward(x + torch.fft.irfft(torch.fft.rfft(F.layer_norm(x, (16,))) * self.first.bias[:9]))

    check_floor(jobs.stack(Filter, 4), torch.randn(2048, 16))


def test_layers_with_a_single_weight_matrix():
    class EdgeConvolution(nn.Module):
        def __init__(self):
            super().__init__()
            self.unit = nn.Sequential(nn.Conv2d(48, 24, 1), nn.BatchNorm2d(24), nn.LeakyReLU(0.2, inplace=True))

        def forward(self, x):
            nearest = x[torch.arange(4)[:, None, None], torch.cdist(x, x).topk(8, largest=False).indices]
            edges = torch.cat([nearest - x[:, :, None], x[:, :, None].expand_as(nearest)], -1)
            return self.unit(edges.permute(0, 3, 1, 2)).max(-1).values.mT

    check_floor(jobs.stack(EdgeConvolution, 4), torch.randn(4, 128, 24))


@pytest.fixture
def long_run():
    return jobs.job(nn.Sequential(*(Narrow() for _ in range(36))), shape=(1024, 16))


def test_a_run_of_neighbouring_blocks_is_recomputed_together(long_run):
    assert jobs.check_budgets(long_run, (0,)) < 0.6 * long_run.floor(to=Narrow)


def test_planning_for_such_a_floor_needs_no_more_than_the_floor_and_the_gradients(long_run):
    floor, gradients = long_run.floor(), sum(parameter.nbytes for parameter in long_run.model.parameters())
    assert peak_of(lambda: fit(long_run.model, long_run.step, peak=floor)) <= floor + gradients


def test_a_budget_that_single_blocks_meet_gets_a_plan_of_single_blocks(long_run):
    plan = fit(long_run.model, long_run.step, peak=0.8 * jobs.plain_run(long_run)[0])
    assert plan.names and all(name.isdecimal() for name in plan.names)


def test_a_coarse_plan_keeps_its_budget_when_a_batch_adds_ops_before_the_blocks():
    """As the mask of a padded batch does. The plan must not take those ops for the ones at which it cuts."""

    class Masking(nn.Sequential):
        extra = 0

        def forward(self, x):
            for _ in range(self.extra):
                x[:1] + 1
            return super().forward(x)

    job = jobs.job(Masking(*(Narrow() for _ in range(36))), shape=(1024, 16))
    plan = jobs.at_floor(job)
    assert "" in plan.names and "35" in plan.names
    job.model.extra = 20
    assert jobs.plain_run(job)[0] <= plan.budget


def test_blocks_that_are_used_through_another_method():
    class Coupling(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift = jobs.Layer()

        def forward(self, x):
            return x + self.shift(x)

        def inverse(self, x):
            return x - self.shift(x)

    model, batch = nn.ModuleList(Coupling() for _ in range(6)), torch.randn(4, 48, jobs.WIDTH)
    workload = Workload(model, lambda: functools.reduce(lambda x, flow: flow.inverse(x), model, batch).mean())
    jobs.check_budgets(workload, (0,), floor_below=0.4)


def test_a_coarse_plan_stays_exact_for_another_number_of_calls():
    class Looping(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = Narrow()

        def forward(self, x):
            for _ in range(len(x) // 32):
                x = self.cell(x).tanh()
            return x

    planned = jobs.job(Looping(), shape=(1024, 16))
    others = [jobs.job(planned.model, shape=(rows, 16)) for rows in (100, 1500)]
    expected = [jobs.plain_run(other)[1] for other in others]
    assert jobs.at_floor(planned).names[0] == ""
    assert all(jobs.same(other.run()[1], gradients) for other, gradients in zip(others, expected, strict=True))
