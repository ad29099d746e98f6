"""Small training jobs for the tests of `fit`. Peaks are measured by benchmark code that is independent of `fit`."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import checkpoint_scope
from benchmarks.fit.measure import Workload, fitted

WIDTH = 32


class Layer(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def activation(self, x):
        return F.gelu(x)

    def forward(self, x):
        query, key, value = self.qkv(self.norm(x)).chunk(3, dim=-1)
        x = x + F.dropout((query @ key.mT).softmax(-1), 0.1) @ value
        return x + self.down(self.activation(self.up(x)))


def stack(layer=Layer, depth=4):
    torch.manual_seed(0)
    return nn.Sequential(*(layer() for _ in range(depth)))


def job(model=None, *, shape=(4, 48, WIDTH), device="cpu", autocast=False):
    model = (stack() if model is None else model).to(device)
    batch = torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(device)

    def loss():
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=autocast):
            return model(batch).float().square().mean()

    return Workload(model, loss)


def plain_run(workload):
    """Return the peak memory and the gradients of one step, after a warm-up step has allocated the gradients."""
    workload.step()
    return workload.run()


def check_budgets(workload, shares=(0, 0.5), *, floor_below=0.7):
    """Check `fit` on `workload` at several budgets, and return the floor: the lowest peak that `fit` can reach.

    Each of `shares` gives one budget, from 0 for the floor to 1 for the peak without recomputation.
    """
    plain, gradients = plain_run(workload)
    floor = workload.floor()
    assert floor < floor_below * plain
    for share in shares:
        result = fitted(workload, int(floor + share * (plain - floor)), gradients)
        assert result.measured <= min(result.budget, plain)
        assert abs(result.predicted - result.measured) <= 0.03 * result.measured
        assert result.is_exact
    return floor


def at_floor(workload, **options):
    return checkpoint_scope.fit(workload.model, workload.step, peak=workload.floor(**options), **options)


def same(tensors, others):
    return all(torch.equal(one, other) for one, other in zip(tensors, others, strict=True))


def hooks_of(model):
    return [(list(module._forward_pre_hooks), list(module._forward_hooks)) for module in model.modules()]


def snapshot(model):
    """Return the state of `model` and of the RNGs, which `fit` must not change, in a form that `==` can compare."""

    def described(tensor):
        local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        return None if tensor is None else (id(tensor), local.detach().tolist())

    return {
        "parameters": {name: described(parameter) for name, parameter in model.named_parameters()},
        "gradients": {name: described(parameter.grad) for name, parameter in model.named_parameters()},
        "buffers": {name: described(buffer) for name, buffer in model.named_buffers()},
        "torch": torch.get_rng_state().tolist(),
        "cuda": [state.tolist() for state in torch.cuda.get_rng_state_all()] if torch.cuda.is_initialized() else None,
        "python": random.getstate(),
        "numpy": np.random.get_state()[1].tolist() + list(np.random.get_state()[2:]),
    }


def refusal(model, step, **options):
    with pytest.raises(checkpoint_scope.BudgetError) as caught:
        checkpoint_scope.fit(model, step, peak=0, **options)
    return caught.value


def fit_at_floor(model, step, **options):
    return checkpoint_scope.fit(model, step, peak=refusal(model, step, **options).floor, **options)


def check_trains_as_without_a_plan(make, prepare=fit_at_floor, steps=3):
    """Check that training gives the same results with and without a plan from `prepare`.

    `make()` returns a model, its step function, and a function that returns any other state that training changes.
    """
    outcomes = []
    for is_planned in (False, True):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        model, step, rest = make()
        if is_planned:
            prepare(model, step)
        for _ in range(steps):
            step()
        outcomes.append((model.state_dict(), [parameter.grad for parameter in model.parameters()], rest()))
    torch.testing.assert_close(outcomes[1], outcomes[0], rtol=0, atol=0)


def training(model, rest=list, shape=(4, 48, WIDTH)):
    """Return what `check_trains_as_without_a_plan` expects from `make`, with a step that calls `model` once."""
    return model, job(model, shape=shape).step, rest
