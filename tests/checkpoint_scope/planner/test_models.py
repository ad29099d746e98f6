"""Ways to write a model and a step that the planner has to understand."""

import ctypes
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import checkpoint_scope
from benchmarks.fit import plain_models
from benchmarks.fit.measure import Workload
from tests.checkpoint_scope.planner import jobs


@pytest.mark.parametrize("name", plain_models.MODELS)
def test_architectures_in_plain_torch(name):
    torch.manual_seed(0)
    workload = plain_models.MODELS[name]()
    floor = jobs.check_budgets(workload, (0,), floor_below=1)
    plain, _ = workload.run()
    assert checkpoint_scope.fit(workload.model, workload.step, peak=plain).names == ()
    workload.use_checkpointing()
    assert floor <= 1.03 * workload.run()[0]


def test_a_layer_that_is_called_several_times():
    jobs.check_budgets(jobs.job(nn.Sequential(*[jobs.Layer()] * 4)))


def test_frozen_layers():
    model = jobs.stack(depth=6)
    model[:2].requires_grad_(False)
    jobs.check_budgets(jobs.job(model))


def test_a_step_that_accumulates_over_batches_of_different_sizes():
    model, batches = jobs.stack(), [torch.randn(size, 48, jobs.WIDTH) for size in (2, 4, 1)]

    def loss():
        for batch in batches[:-1]:
            model(batch).sum().backward()
        return model(batches[-1]).sum()

    jobs.check_budgets(Workload(model, loss))


def test_two_forward_passes_before_one_backward():
    model, batch = jobs.stack(), torch.randn(4, 48, jobs.WIDTH)
    jobs.check_budgets(Workload(model, lambda: F.mse_loss(model(batch), model(batch.flip(0)))))


def test_a_teacher_that_runs_without_gradients():
    model, batch = jobs.stack(), torch.randn(4, 48, jobs.WIDTH)
    jobs.check_budgets(Workload(model, lambda: F.mse_loss(model(batch), torch.no_grad()(model)(batch))))


def test_a_gradient_penalty():
    model, batch = jobs.stack(), torch.randn(4, 48, jobs.WIDTH)

    def loss():
        inputs = batch.clone().requires_grad_()
        return torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)[0].square().mean()

    jobs.check_budgets(Workload(model, loss), (0, 1), floor_below=1.001)


def test_second_derivatives_need_no_plan_within_the_plain_peak():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8), nn.Tanh()) for _ in range(3)))

    def loss():
        points = torch.rand(512, 8, requires_grad=True)
        (slope,) = torch.autograd.grad(model(points).sum(), points, create_graph=True)
        return torch.autograd.grad(slope[:, 0].sum(), points, create_graph=True)[0].square().mean()

    jobs.check_budgets(Workload(model, loss), (1,), floor_below=1.001)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_submodule():
    jobs.check_budgets(jobs.job(jobs.stack().append(torch.jit.script(nn.Linear(jobs.WIDTH, 2)))), (0,))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_model_that_checkpoints_one_layer_itself(reentrant):
    model, batch = jobs.stack(depth=6), torch.randn(4, 48, jobs.WIDTH)
    jobs.check_budgets(Workload(model, lambda: checkpoint(model[5], model[:5](batch), use_reentrant=reentrant).sum()))


@pytest.mark.parametrize("to", ["1", "*.up"])
def test_a_model_that_has_scopes_already(to):
    model = jobs.stack()
    checkpoint_scope.apply(model, to)
    jobs.check_budgets(jobs.job(model))


def soft(x):
    return x * torch.sigmoid(math.pi * x)


def double_by_pointer(tensor):
    ctypes.memmove(tensor.data_ptr(), (doubled := tensor.numpy(force=True) * 2).ctypes.data, doubled.nbytes)


class Plain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, kernel=None):
        ctx.save_for_backward(x)
        result = soft(x)
        if kernel is not None:
            kernel(result)
        return result

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].sigmoid(), None


class KernelForSomeShapes(Plain):
    @staticmethod
    def forward(ctx, x, unused):
        ctx.save_for_backward(x)
        result = soft(x)
        if x.shape[0] == 1:
            double_by_pointer(result)
        return result


class KernelAfterPlainFunction(Plain):
    @staticmethod
    def forward(ctx, x, unused):
        ctx.save_for_backward(x)
        double_by_pointer(result := Plain.apply(x, None))
        return result


@pytest.mark.parametrize(
    ("function", "argument", "is_recomputed"),
    [
        (Plain, None, True),
        (Plain, double_by_pointer, False),
        (KernelForSomeShapes, None, False),
        (KernelAfterPlainFunction, None, False),
    ],
)
def test_a_custom_function_is_recomputed_only_if_all_its_code_is_plain_torch(function, argument, is_recomputed):
    class Layer(jobs.Layer):
        def activation(self, x):
            return function.apply(x, argument)

    job = jobs.job(jobs.stack(Layer))
    other = jobs.job(job.model, shape=(1, 48, jobs.WIDTH))
    _, gradients = jobs.plain_run(other)
    jobs.at_floor(job, to=Layer)  # with `to`, every layer gets a scope, and none is called a second time
    assert jobs.same(other.run()[1], gradients)
    with checkpoint_scope.report() as report:
        loss = job.loss()
    loss.backward()
    assert any("Function" in reason for scope in report.scopes for reason in scope.stored) != is_recomputed
