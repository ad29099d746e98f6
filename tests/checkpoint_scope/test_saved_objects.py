"""A custom Function's backward gets the objects that its forward saved, with their class and their attributes."""

import pytest
import torch
from torch import nn

from tests.checkpoint_scope.oracle import check, finish, leaves

pytestmark = pytest.mark.usefixtures("on_each_device")


class Product(torch.autograd.Function):
    """Shows what it saved to a callback in backward, which returns a factor for the weight's gradient."""

    @staticmethod
    def forward(ctx, x, weight, look):
        ctx.look, out = look, x @ weight
        ctx.save_for_backward(x, None, weight, out)
        return out

    @staticmethod
    def backward(ctx, grad):
        x, _, weight, out = ctx.saved_tensors
        return grad @ weight.T, x.T @ grad * ctx.look(x, weight, out), None


@pytest.mark.parametrize("inside", [True, False], ids=["in the scope", "after it"])
@pytest.mark.parametrize("is_leaf", [True, False], ids=["parameter", "computed weight"])
def test_backward_reads_and_sets_attributes_of_its_weight(inside, is_leaf):
    """As Megatron's layers do with `main_grad`."""

    def program(scope, probe):
        def look(x, saved, out):
            saved.main_grad += x
            saved.grad_added = True
            return saved.mask * (saved is weight)

        (a,), parameter = leaves(1), nn.Parameter(torch.randn(6, 6))
        weight = parameter if is_leaf else parameter * 2
        weight.mask, weight.main_grad = torch.rand(6, 6) > 0.5, torch.zeros(6, 6)
        with scope():
            x = probe.watch(a.sin())
            y = Product.apply(x, weight, look) if inside else None
        y = y if inside else Product.apply(x, weight, look)
        del x
        probe.expect_dropped()
        return finish(y, a, parameter), weight.main_grad, weight.grad_added

    check(program)


def test_a_dropped_tensor_keeps_its_attributes_and_a_result_has_none():
    def program(scope, probe):
        a, weight = leaves(2)
        with scope():
            x = probe.watch(a + 1)
            x.early = 2
        y = Product.apply(x, weight, lambda x, weight, out: x.early * x.late * getattr(out, "own", 1))
        x.late, y.own = 3, 5
        del x
        probe.expect_dropped()
        return finish(y, a, weight)

    check(program)


def test_a_chain_of_one_function_keeps_attributes_and_leaks_nothing():
    def program(scope, probe):
        a, weight = leaves(2)
        with scope():
            x = probe.watch(Product.apply(a, weight, lambda *_: 1))
            x.factor = 2
            y = probe.watch(Product.apply(x, weight, lambda x, *_: x.factor))
        gradient = torch.autograd.grad(y.sum(), weight, retain_graph=True)
        del x, y
        probe.expect_released()
        return gradient

    check(program)


def test_an_op_on_a_view_of_written_memory_does_not_hold_its_own_result():
    def program(scope, probe):
        (a,) = leaves(1)
        with scope():
            alive = a + 1
        base = a * 2
        view = base.view(4, 9)
        base.mul_(0.5)
        probe.watch(view.tanh())
        probe.expect_released()
        return alive

    check(program)
