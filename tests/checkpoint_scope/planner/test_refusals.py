"""A refusal names what really fills the memory, and its remedy lowers the floor."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.checkpoint_scope.planner import jobs
from tests.checkpoint_scope.planner.jobs import WIDTH


def check(error, largest, remedy, share=0.5):
    description, size = next(iter(error.occupants.items()))
    assert largest in description and size > share * error.floor, error
    assert sum(error.occupants.values()) == error.floor
    assert remedy in str(error).split("\n- ")[1], error


@pytest.mark.parametrize("frees", [False, True])
def test_gradients_of_parameters(frees):
    model = nn.Sequential(nn.Embedding(20_000, WIDTH), nn.Linear(WIDTH, WIDTH))

    def step():
        if frees:
            model.zero_grad()
        model(torch.tensor([1, 2])).sum().backward()

    error = jobs.refusal(model, step)
    check(error, "gradients of parameters", "Train fewer parameters", 0.99)
    assert "smaller batch" not in str(error)
    model[0].requires_grad_(False)
    assert jobs.refusal(model, step).floor < 0.01 * error.floor


def test_the_optimizer():
    job = jobs.job(shape=(1, 2, WIDTH))
    error = jobs.refusal(job.model, job.step, optimizer=torch.optim.Adam(job.model.parameters(), foreach=True))
    check(error, "optimizer's state", "less state", 0.45)
    assert "foreach=False" in str(error)
    assert job.floor(optimizer=torch.optim.Adam(job.model.parameters(), foreach=False)) < 0.85 * error.floor


def test_logits():
    model, batch = jobs.stack(depth=2).append(nn.Linear(WIDTH, 2000)), torch.randn(16, 48, WIDTH)
    labels = torch.randint(2000, (16, 48))

    def loss(hidden, labels):
        return F.cross_entropy(model[2](hidden).flatten(0, -2), labels.flatten(), reduction="sum")

    def in_chunks():
        chunks = zip(model[:2](batch), labels, strict=True)
        sum(checkpoint(loss, *chunk, use_reentrant=False) for chunk in chunks).backward()

    error = jobs.refusal(model, lambda: loss(model[:2](batch), labels).backward())
    check(error, "logits", "loss in chunks", 0.9)
    assert jobs.refusal(model, in_chunks).floor < 0.2 * error.floor


def test_a_cache():
    cache = []

    class Caching(jobs.Layer):
        def activation(self, x):
            cache.append(x)
            return super().activation(x)

    job = jobs.job(jobs.stack(Caching, 12))
    error = jobs.refusal(job.model, lambda: (job.step(), cache.clear()))
    check(error, "key-value cache", "use_cache=False")


def test_results_that_cannot_be_recomputed():
    class Random(jobs.Layer):
        def activation(self, x):
            return F.rrelu(x, training=True)

    class Checkpointed(jobs.Layer):
        def forward(self, x):
            return checkpoint(Random.forward, self, x, use_reentrant=False)

        activation = Random.activation

    error = jobs.refusal((job := jobs.job(jobs.stack(Random, 8))).model, job.step, to=Random)
    assert "a scope cannot recompute" in str(error) and "under torch.utils.checkpoint" in str(error)
    assert jobs.job(jobs.stack(Checkpointed, 8)).floor() < 0.6 * error.floor


def test_a_step_that_goes_past_the_models_forward():
    model, batch = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(8)), torch.randn(512, WIDTH)

    def step():
        functools.reduce(lambda x, layer: layer(x).tanh().sigmoid(), model, batch).sum().backward()

    check(jobs.refusal(model, step), "not in the model's forward", "model(...)")


def test_activations():
    job = jobs.job()
    error = jobs.refusal(job.model, job.step)
    check(error, "for the backward of the blocks '*'", "smaller batch", 0.3)
    assert str(error).count("\n- ") == 1
