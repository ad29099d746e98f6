"""What `fit` promises about a budget: the peak, the cost, the refusal, and the memory that planning needs."""

import copy
import itertools
import pickle

import pytest
import torch
from torch import nn

import checkpoint_scope
from benchmarks.fit.measure import matmul_flops_of, peak_of
from checkpoint_scope import BudgetError, fit
from tests.checkpoint_scope.oracle import CountOps
from tests.checkpoint_scope.planner import jobs


@pytest.mark.parametrize("autocast", [False, True])
def test_every_budget_from_the_floor_to_plain_is_met(torch_device, autocast):
    jobs.check_budgets(jobs.job(device=torch_device, autocast=autocast), (0, 0.05, 0.3, 0.6, 0.99, 1))


def test_extra_flops_are_those_that_torch_counts_and_fall_as_the_budget_rises():
    job = jobs.job()
    (plain, _), floor, plain_flops = jobs.plain_run(job), job.floor(), matmul_flops_of(job.step)
    extra = []
    for share in (0, 0.1, 0.2, 0.9):
        with fit(job.model, job.step, peak=floor + share * (plain - floor)) as plan:
            assert plan.extra_flops == matmul_flops_of(job.step) - plain_flops
            extra.append(plan.extra_flops)
    assert extra[0] > extra[1] > extra[2] > extra[3] == 0


def test_no_mix_of_whole_blocks_is_cheaper_at_its_peak():
    job = jobs.job()
    jobs.plain_run(job)
    plain_flops = matmul_flops_of(job.step)
    for whole in range(1, 5):
        with checkpoint_scope.apply(job.model, list(map(str, range(whole)))):
            peak, flops = peak_of(job.step), matmul_flops_of(job.step)
        with fit(job.model, job.step, peak=peak) as plan:
            assert plan.extra_flops <= flops - plain_flops


def test_the_curve_runs_from_the_floor_to_plain_and_each_point_can_be_had():
    job = jobs.job()
    plain, _ = jobs.plain_run(job)
    with jobs.at_floor(job) as plan:
        curve = plan.curve
    assert curve[0] == (plan.peak, plan.extra_flops) and curve[-1] == (plain, 0)
    assert all(a.peak < b.peak and a.extra_flops >= b.extra_flops for a, b in itertools.pairwise(curve))
    for point in curve[1 :: len(curve) // 3]:
        with fit(job.model, job.step, peak=point.peak) as plan:
            assert (plan.peak, plan.extra_flops) == point


def test_a_budget_that_plain_training_meets_installs_nothing():
    job = jobs.job()
    plain, _ = jobs.plain_run(job)
    hooks = jobs.hooks_of(job.model)
    for budget in (plain, "1 GiB"):
        plan = fit(job.model, job.step, peak=budget)
        assert (plan.names, plan.peak, plan.extra_flops, jobs.hooks_of(job.model)) == ((), plain, 0, hooks)
        assert "nothing is recomputed" in str(plan)
    assert fit(job.model, job.step, peak=plain - 1).names


def test_a_budget_under_the_floor_is_refused_with_what_occupies_it():
    job = jobs.job()
    floor, hooks = job.floor(), jobs.hooks_of(job.model)
    with pytest.raises(BudgetError, match=f"lowest budget that fit can meet .*peak={floor}") as caught:
        fit(job.model, job.step, peak=floor - 1)
    assert jobs.hooks_of(job.model) == hooks
    for error in (caught.value, copy.copy(caught.value), pickle.loads(pickle.dumps(caught.value))):
        assert (error.budget, error.floor, sum(error.occupants.values())) == (floor - 1, floor, floor)
        assert all(description in str(error) for description in error.occupants)


@pytest.mark.parametrize("share", [None, 0, 0.4])
@pytest.mark.parametrize("flat", [False, True])
def test_planning_needs_at_most_the_budget_or_floor_and_one_set_of_gradients(share, flat):
    pairs = (module for _ in range(24) for module in (nn.Linear(jobs.WIDTH, jobs.WIDTH), nn.GELU()))
    job = jobs.job(nn.Sequential(*pairs) if flat else jobs.stack(depth=6))
    (plain, _), floor = jobs.plain_run(job), job.floor()
    budget = 1 if share is None else int(floor + share * (plain - floor))
    job.model.zero_grad()

    def plan():
        with pytest.raises(BudgetError) if share is None else torch.enable_grad():
            fit(job.model, job.step, peak=budget)

    gradients = sum(parameter.nbytes for parameter in job.model.parameters())
    assert peak_of(plan) <= max(budget, floor) + gradients < plain


def test_a_step_that_frees_its_gradients_has_them_counted():
    job = jobs.job(shape=(2, 32, jobs.WIDTH))

    def step():
        job.model.zero_grad()
        job.step()

    with pytest.raises(BudgetError) as caught:
        fit(job.model, step, peak=0)
    with fit(job.model, step, peak=caught.value.floor) as plan:
        assert sum(parameter.nbytes for parameter in job.model.parameters()) < peak_of(step) == plan.peak
    assert plan.peak > job.floor()


def test_to_limits_the_blocks():
    job = jobs.job()
    with jobs.at_floor(job, to=["0", "1"]) as plan:
        assert plan.names == ("0", "1")
    assert plan.peak > job.floor()
    with pytest.raises(ValueError, match="matches no submodule"):
        fit(job.model, job.step, peak="1GiB", to="layers.*")


def test_the_same_step_gives_the_same_plan():
    first, second = (str(fit((job := jobs.job()).model, job.step, peak="700KiB")) for _ in range(2))
    assert first == second
    assert all(words in first for words in ("Plan for Sequential: peak", "budget 700.0 KiB", "Extra work:", "matmul"))


def test_cheap_ops_have_a_cost_so_few_blocks_get_a_scope():
    job = jobs.job(jobs.stack(depth=8))
    plain, _ = jobs.plain_run(job)
    plan = fit(job.model, job.step, peak=0.97 * plain)
    assert (plan.extra_flops, len(plan.names)) == (0, 1)
    assert "KiB moved" in str(plan) and "0 FLOP" not in str(plan)


def test_a_little_spare_memory_goes_to_the_small_result_of_a_reduction():
    class Normed(jobs.Layer):
        def activation(self, x):
            return x * x.square().mean(-1, keepdim=True).rsqrt()

    job = jobs.job(jobs.stack(Normed), shape=(8, 64, jobs.WIDTH))
    _, gradients = jobs.plain_run(job)
    plan = fit(job.model, job.step, peak=job.floor() + 16 * 1024)  # too little to store another activation
    with CountOps() as ops:
        job.step()
    assert plan.extra_flops > 0 and ops.counts["rsqrt"] == len(job.model)
    peak, again = job.run()
    assert peak <= plan.budget and jobs.same(again, gradients)


def test_a_second_plan_replaces_the_first_and_a_refusal_keeps_it():
    job = jobs.job()
    plain, _ = jobs.plain_run(job)
    first = jobs.at_floor(job)
    job.floor()
    assert peak_of(job.step) == first.peak
    second = fit(job.model, job.step, peak=0.9 * plain)
    first.remove()
    assert peak_of(job.step) == second.peak > first.peak
    second.remove()
    second.remove()
    assert peak_of(job.step) == plain


@pytest.mark.parametrize(
    ("peak", "size"),
    [
        ("6GiB", 6 << 30),
        (" 1.5 gib ", 3 << 29),
        ("500MB", 5 * 10**8),
        ("4096", 4096),
        ("8 KiB", 8192),
        (6e9, 6 * 10**9),
    ],
)
def test_ways_to_write_a_budget(peak, size):
    job = jobs.job(nn.Linear(2, 2), shape=(2,))
    assert fit(job.model, job.step, peak=peak).budget == size


@pytest.mark.parametrize("peak", ["", "lots", "6G", "-1MB", "50%", "1,5GiB", -1, 0.5, float("nan"), None, True])
def test_what_is_no_size_is_refused_before_the_step_runs(peak):
    with pytest.raises((TypeError, ValueError), match='peak=.* such as "6GiB"'):
        fit(nn.Linear(2, 2), pytest.fail, peak=peak)


def test_swapped_arguments_are_named():
    model = nn.Linear(2, 2)
    with pytest.raises(TypeError, match="model first"):
        fit(print, model, peak="1GiB")
    with pytest.raises(TypeError, match="step must be a function .* not a Tensor"):
        fit(model, torch.ones(1), peak="1GiB")
