"""In-place ops on results, and on state such as running statistics."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from checkpoint_scope import gradient_checkpoint_scope
from tests.checkpoint_scope.oracle import check, finish, leaves
from tests.checkpoint_scope.writes import UNSEEN_WRITES, WRITES


def test_batchnorm_statistics():
    """Running statistics move once per step. https://github.com/pytorch/pytorch/issues/96136"""

    def program(scope, probe):
        norm, (a, c) = nn.BatchNorm1d(6), leaves(2)
        with scope():
            x = probe.watch(norm(a).relu())
        y = x * c
        del x
        probe.expect_dropped()
        return finish(y, a, c, norm)

    check(program)


def test_inplace_inside_scope():
    """In-place ops on in-scope tensors and their slices repeat. https://github.com/pytorch/pytorch/issues/119590"""

    def program(scope, probe):
        a, b, c = leaves(3)
        with scope():
            x = probe.watch(a @ b)
            x[:, :2] *= 3
            x.relu_()
        y = x * c
        del x
        probe.expect_dropped()
        return finish(y, a, b, c)

    check(program)


def test_inplace_after_scope():
    """A residual += and ReLU(inplace=True) follow the scope, as in a ResNet block."""

    def program(scope, probe):
        a, b, c = leaves(3)
        with scope():
            x = a * b
        x += a
        return finish(F.relu(x, inplace=True) * c, a, b, c)

    check(program)


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("target", ["result", "input", "input, in a later scope"])
def test_write_in_a_scope_happens_once_and_earlier_readers_get_the_old_value(write, target):
    def program(scope, probe):
        (a, c), state = leaves(2), torch.randn(6, 6)
        with scope():
            state = state + 1 if target == "result" else state
            before = probe.watch(a + state)
            if target != "input, in a later scope":
                write(state)
            after = probe.watch(a - state)
        y = before * c + after * c
        del before, after
        if target == "input, in a later scope":
            with scope():
                write(state)
        probe.expect_dropped()
        return finish(y, a, c), state

    check(program)


@pytest.mark.parametrize("write", (WRITES | UNSEEN_WRITES).values(), ids=WRITES | UNSEEN_WRITES)
@pytest.mark.parametrize("shape", [(6, 6), (200, 200)])
def test_result_written_after_the_scope(write, shape):
    def program(scope, probe):
        a, c = leaves(2, shape)
        with scope():
            x = a + 1
        write(x)
        y = x * c
        del x
        return finish(y, a, c)

    check(program)


@pytest.mark.parametrize("inside", [True, False])
def test_saved_result_changed_in_place_is_refused_as_by_autograd(inside):
    (a,) = leaves(1)
    with gradient_checkpoint_scope():
        x = a + 1
        y = x.sin()
        if inside:
            x.mul_(2)
    if not inside:
        x.mul_(2)
    del x
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_uninitialised_memory_filled_in_parts():
    def program(scope, probe):
        a, c = leaves(2)
        with scope():
            x = torch.empty(6, 6)
            x[:3], x[3:] = a[3:].sin(), a[:3].cos()
            grown = torch.mul(a.detach(), 2, out=torch.empty(0))
            x = x + grown.t_().unsqueeze_(0) + (a * 2).t_()
        y = x * c
        del x, grown
        return finish(y, a, c)

    check(program)


def test_batchnorm_in_eval_then_in_training():
    def program(scope, probe):
        norm, (a, c) = nn.BatchNorm1d(6, affine=False), leaves(2)
        with scope():
            x = probe.watch(norm.eval()(a.detach()) + norm.train()(a))
        y = x * c
        del x
        probe.expect_dropped()
        return finish(y, a, c, norm)

    check(program)


def test_foreach_op_advances_versions_as_without_the_scope():
    a, c = leaves(2)
    x = a + 1
    loss = (x * c).sum()
    with gradient_checkpoint_scope():
        torch._foreach_mul_([x], 0.5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_batchnorm_in_eval_within_the_scope_and_in_training_after_it():
    def program(scope, probe):
        norm, (a, c) = nn.BatchNorm1d(6), leaves(2)
        with scope():
            y = norm.eval()(a.detach()) * c
        norm.train()(a)
        return finish(y, c)

    check(program)


def test_saved_result_written_through_an_alias_that_outlives_it():
    with gradient_checkpoint_scope():
        x = leaves(1)[0] + 1
        y, alias = x.sin(), x.detach()
        del x
        alias.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("width", [6, 512])
def test_result_freed_within_the_scope_stays_freed(width):
    def program(scope, probe):
        (a,) = leaves(1, (width, width))
        with scope():
            x = a + 1
            y = x * 2
            x.untyped_storage().resize_(0)
        return finish(y, a), x.untyped_storage().nbytes()

    check(program)


@pytest.mark.parametrize("op", [torch.mm, torch.add])
def test_out_argument_that_is_also_an_input(op):
    def program(scope, probe):
        a, c = leaves(2)
        with scope():
            x = probe.watch(a + 1)
            op(c.detach(), x.detach(), out=x.detach())
        y = x * c
        del x
        probe.expect_dropped()
        return finish(y, a, c)

    check(program)
