"""With an optimizer and micro-batches, the budget covers all of training but the model."""

import copy
import functools

import pytest
import torch
from torch import nn

from benchmarks.fit.measure import peak_of
from checkpoint_scope import BudgetError, fit
from tests.checkpoint_scope.planner import jobs

OPTIMIZERS = {
    "SGD": functools.partial(torch.optim.SGD, lr=0.1),
    "momentum": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1, foreach=False),
    "AdamW": functools.partial(torch.optim.AdamW, foreach=False),
    "AdamW foreach": functools.partial(torch.optim.AdamW, foreach=True, amsgrad=True),
    "Adagrad": functools.partial(torch.optim.Adagrad, foreach=False),  # it has state before its first step
}


def train(job, optimizer, micro_batches, iterations=3):
    torch.manual_seed(1)
    for _ in range(iterations):
        for _ in range(micro_batches):
            job.step()
        nn.utils.clip_grad_norm_(job.model.parameters(), 1, foreach=False)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize("tokens", [2, 48], ids=["the update is the peak", "the step is the peak"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_stays_within_the_floor_and_gives_the_same_weights(torch_device, name, tokens, micro_batches):
    plain, planned = (jobs.job(jobs.stack(depth=3), shape=(4, tokens, jobs.WIDTH), device=torch_device) for _ in "ab")
    train(plain, OPTIMIZERS[name](plain.model.parameters()), micro_batches)
    options = {"optimizer": OPTIMIZERS[name](planned.model.parameters()), "micro_batches": micro_batches}
    plan = jobs.fit_at_floor(planned.model, planned.step, **options)
    peak = peak_of(lambda: train(planned, OPTIMIZERS[name](planned.model.parameters()), micro_batches), torch_device)
    assert 0.95 * plan.peak <= peak <= plan.budget
    assert jobs.same(planned.model.parameters(), plain.model.parameters())


@pytest.mark.parametrize("has_state", [False, True])
def test_the_optimizer_and_its_scheduler_are_left_as_they_were(has_state):
    job = jobs.job()
    optimizer = torch.optim.AdamW(job.model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    fresh_floor = job.floor(optimizer=optimizer)
    if has_state:
        train(job, optimizer, 1, iterations=1)

    def state():
        plain = {key: value for key, value in vars(optimizer).items() if key not in ("state", "param_groups")}
        return jobs.snapshot(job.model), plain, scheduler.state_dict(), optimizer.state_dict()["param_groups"]

    before, tensors = state(), copy.deepcopy(optimizer.state_dict()["state"])
    assert jobs.at_floor(job, optimizer=optimizer).budget == fresh_floor
    assert state() == before
    torch.testing.assert_close(optimizer.state_dict()["state"], tensors, rtol=0, atol=0)


@pytest.mark.parametrize("micro_batches", [1, 6])
def test_several_optimizers_sparse_gradients_and_parameters_outside_the_model(micro_batches):
    model, head = jobs.stack(depth=2).insert(0, nn.Embedding(500, jobs.WIDTH, sparse=True)), nn.Linear(jobs.WIDTH, 900)
    tokens = torch.randint(500, (4, 48))
    optimizers = [
        torch.optim.SparseAdam(model[0].parameters()),
        torch.optim.Adam([*model[1:].parameters(), *head.parameters()]),
    ]

    def step():
        head(model(tokens).mean(1)).sum().backward()

    def run():
        for _ in range(2):
            for _ in range(micro_batches):
                step()
            for optimizer in optimizers:
                optimizer.step()
            for optimizer in optimizers:
                optimizer.zero_grad()

    before = jobs.snapshot(head)
    plan = jobs.fit_at_floor(model, step, optimizer=optimizers, micro_batches=micro_batches)
    assert jobs.snapshot(head) == before
    assert 0.9 * plan.peak <= peak_of(run) <= plan.budget


def test_micro_batches_alone_count_the_gradients():
    job = jobs.job()
    gradients = sum(parameter.nbytes for parameter in job.model.parameters())
    assert job.floor() <= job.floor(micro_batches=1) < job.floor(micro_batches=2) == job.floor() + gradients
    assert "whole iteration" in str(jobs.at_floor(job, micro_batches=2))


def test_a_budget_under_the_floor_is_refused_whichever_part_is_highest():
    for tokens in (2, 48):
        job = jobs.job(shape=(4, tokens, jobs.WIDTH))
        options = {"optimizer": OPTIMIZERS["AdamW foreach"](job.model.parameters())}
        floor = job.floor(**options)
        with pytest.raises(BudgetError, match=f"peak={floor}"):
            fit(job.model, job.step, peak=floor - 1, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"micro_batches": 0}, "whole number, 1 or more"),
        ({"micro_batches": 2.0}, "whole number, 1 or more"),
        ({"optimizer": torch.optim.Adam}, "takes a torch.optim.Optimizer"),
        ({"optimizer": torch.optim.LBFGS([torch.ones(1, requires_grad=True)])}, "LBFGS, whose step"),
    ],
)
def test_wrong_arguments_are_refused_before_the_step_runs(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(nn.Linear(2, 2), pytest.fail, peak="1GiB", **options)
