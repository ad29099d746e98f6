"""A step that changes weights or buffers, and that plain torch runs, is planned and trains exactly."""

import ctypes

import pytest
import torch
from torch import nn

from benchmarks.fit.measure import peak_of
from checkpoint_scope import Plan, fit
from tests.checkpoint_scope.planner import jobs
from tests.checkpoint_scope.planner.jobs import WIDTH, check_trains_as_without_a_plan, training


def clamp_through_data(layer, x):
    layer.up.weight.data.clamp_(-0.1, 0.1)


def shrink_without_gradients(layer, x):
    with torch.no_grad():
        layer.up.weight.mul_(0.9)


def assign_to_data(layer, x):
    layer.up.weight.data = torch.renorm(layer.up.weight.data * 1.1, 2, 0, 0.5)


def initialise_from_the_first_batch(layer, x):
    if not getattr(layer, "is_initialised", False):
        with torch.no_grad():
            layer.down.bias.copy_(-x.mean((0, 1)))
        layer.is_initialised = True


def clamp_in_every_second_step(layer, x):
    layer.calls = getattr(layer, "calls", 0) + 1
    if layer.calls % 2 == 0:
        layer.up.weight.data.clamp_(-0.1, 0.1)


def at_floor_within_budget(model, step):
    plan = jobs.fit_at_floor(model, step)
    assert plan.names
    return plan


@pytest.mark.parametrize("prepare", [at_floor_within_budget, lambda model, step: fit(model, step, peak="1GiB")])
@pytest.mark.parametrize(
    "change",
    [
        clamp_through_data,
        shrink_without_gradients,
        assign_to_data,
        initialise_from_the_first_batch,
        clamp_in_every_second_step,
    ],
)
def test_a_forward_that_changes_its_weight(change, prepare):
    class Layer(jobs.Layer):
        def forward(self, x):
            change(self, x)
            return super().forward(x)

    check_trains_as_without_a_plan(lambda: training(jobs.stack(Layer, 2)), prepare)


def test_an_embedding_with_a_maximum_norm():
    def make():
        model, tokens = jobs.stack(depth=2).insert(0, nn.Embedding(50, WIDTH, max_norm=1)), torch.randint(50, (4, 48))
        return model, lambda: model(tokens).sum().backward(), list

    check_trains_as_without_a_plan(make)


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("queue", torch.randn(WIDTH, 512))

    def forward(self, x):
        return (self.project(x) @ self.queue.clone()).tanh()


def with_queue():
    model, batch = jobs.stack(depth=2).append(Scorer()), torch.randn(4, 48, WIDTH)

    def step():
        scores = model(batch)
        model[-1].queue[:, 0] += batch[0, 0]
        scores.square().mean().backward()

    return model, step, list


def with_spectral_norm_and_two_passes():
    model, batch = jobs.stack(depth=2), torch.randn(4, 48, WIDTH)
    nn.utils.spectral_norm(model[0].up)
    nn.utils.parametrizations.spectral_norm(model[1].up)
    return model, lambda: (model(batch) - model(batch.flip(0))).square().mean().backward(), list


class FillsByPointer(jobs.Layer):
    def activation(self, x):
        gate, values = torch.zeros_like(x), x.detach().sigmoid()
        ctypes.memmove(gate.data_ptr(), values.data_ptr(), values.nbytes)
        return x * gate


def with_a_kernel():
    return training(jobs.stack(FillsByPointer, 3))


@pytest.mark.parametrize("make", [with_queue, with_spectral_norm_and_two_passes, with_a_kernel])
def test_what_changes_before_backward_is_exact_and_within_the_budget_in_every_step(make, tmp_path):
    check_trains_as_without_a_plan(make, at_floor_within_budget, steps=4)

    model, step, _ = make()
    at_floor_within_budget(model, step).save(tmp_path / "plan.json")
    model, step, _ = make()
    step()
    plan = Plan.load(tmp_path / "plan.json", model)
    assert max(peak_of(step) for _ in range(4)) <= plan.budget
