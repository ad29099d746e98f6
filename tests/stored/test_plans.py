"""The plans that a release saved or pickled still train exactly, within their budgets."""

import json
import pickle

import pytest
import torch

import checkpoint_scope
from tests.stored import samples
from torch_test_utils import measure_memory


def train(model):
    """The gradients and the peak of a step that finds its gradients allocated, as the planned step did."""
    samples.step(model)
    model.zero_grad(set_to_none=False)
    torch.manual_seed(1)
    with measure_memory() as memory:
        samples.step(model)
    return [parameter.grad.clone() for parameter in model.parameters()], memory.peak


def check(model, budget):
    plain = samples.deep_network()
    plain.load_state_dict(model.state_dict())
    gradients, peak = train(model)
    torch.testing.assert_close(gradients, train(plain)[0], rtol=0, atol=0)
    assert peak <= budget


def unpickle(folder, name):
    return pickle.loads((folder / "pickles" / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", ["floor", "middle", "empty"])
def test_a_saved_plan(stored_with_plans, tmp_path, name):
    path = stored_with_plans / "plans" / f"{name}.json"
    saved, model = json.loads(path.read_bytes()), samples.deep_network()
    plan = checkpoint_scope.Plan.load(path, model)
    assert (plan.peak, plan.budget, plan.extra_flops) == (saved["peak"], saved["budget"], saved["extra_flops"])
    assert plan.names == tuple(block["name"] for block in saved["blocks"])
    assert [point._asdict() for point in plan.curve] == saved["curve"]
    check(model, plan.budget)

    plan.save(tmp_path / "again.json")
    again = checkpoint_scope.Plan.load(tmp_path / "again.json", samples.deep_network())
    assert str(again) == str(plan)


def test_a_planned_model(stored_with_plans):
    floor = json.loads((stored_with_plans / "plans/floor.json").read_bytes())["budget"]
    model = unpickle(stored_with_plans, "planned")
    check(model, floor)
    check(pickle.loads(pickle.dumps(model)), floor)
    check(torch.load(stored_with_plans / "pickles/planned.pt", weights_only=False), floor)


def test_a_new_plan_replaces_a_pickled_one(stored_with_plans):
    model = unpickle(stored_with_plans, "planned")
    assert checkpoint_scope.fit(model, lambda: samples.step(model), peak="1GiB").names == ()
    assert b"checkpoint_scope" not in pickle.dumps(model)


def test_a_pickled_plan_still_controls_its_model(stored_with_plans, tmp_path):
    model, plan, printed, curve = unpickle(stored_with_plans, "plan")
    assert (str(plan).splitlines()[0], plan.curve) == (printed.splitlines()[0], curve)
    check(model, plan.budget)
    plan.save(tmp_path / "plan.json")
    assert checkpoint_scope.Plan.load(tmp_path / "plan.json", samples.deep_network()).names == plan.names
    plan.remove()
    assert train(model)[1] > 2 * plan.budget


def test_a_budget_error(stored_with_plans):
    error, message = unpickle(stored_with_plans, "budget-error")
    assert (type(error), str(error), error.budget) == (checkpoint_scope.BudgetError, message, 0)
    assert sum(error.occupants.values()) == error.floor > 0
