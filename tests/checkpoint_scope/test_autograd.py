"""Autograd's features, and how often ops are replayed."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from checkpoint_scope import gradient_checkpoint_scope
from tests.checkpoint_scope.oracle import (
    CountOps,
    Square,
    check,
    finish,
    hooks_are_on,
    leaves,
)

pytestmark = pytest.mark.usefixtures("on_each_device")


def test_long_chain_of_scopes():
    """1200 recurrent steps, each a scope fed by the one before, do not exhaust the stack."""

    def program(scope, probe):
        start, w = leaves(2, (4,))
        h = start
        for _ in range(1200):
            with scope():
                h = h + 0.001 * (h * w).sin()
        return finish(h, start, w)

    check(program)


def test_repeated_and_partial_backward():
    """retain_graph, autograd.grad and inputs= work. https://github.com/pytorch/pytorch/issues/51743"""

    def program(scope, probe):
        a, c = leaves(2)
        with scope():
            x = F.dropout(a.exp(), 0.5)
        y = Square.apply(x, lambda _: None) * c
        first = torch.autograd.grad(y.sum(), a, retain_graph=True)
        y.mean().backward(inputs=[c], retain_graph=True)
        return first, finish(y, a, c)

    check(program)


def test_autograd_inplace_guard_survives():
    """Autograd's in-place error still protects unrelated tensors while a scope result lives."""

    def program(scope, probe):
        a, b = leaves(2)
        with scope():
            x = a + 1
        unrelated = b * 2
        y = unrelated.sin()
        unrelated.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            (y + x).sum().backward()

    check(program)


@pytest.mark.parametrize("retain_graph", [False, True])
def test_chain_of_thousands_of_ops(retain_graph):
    def program(scope, probe):
        a, c = leaves(2, (2,))
        with scope():
            x = a
            for _ in range(1500):
                x = (x + 1).neg_()
        y = x * c
        del x
        y.sum().backward(retain_graph=retain_graph)
        return a.grad, c.grad

    check(program)


@pytest.mark.parametrize("inside", [True, False])
def test_gradient_penalty(inside):
    def program(scope, probe):
        a, w = leaves(2)
        with scope():
            y = F.dropout((a @ w).tanh(), 0.2).square().sum()
            if inside:
                (slope,) = torch.autograd.grad(y, a, create_graph=True)
        if not inside:
            (slope,) = torch.autograd.grad(y, a, create_graph=True)
        return finish(slope + y, a, w)

    check(program)


def test_gradcheck():
    @gradient_checkpoint_scope()
    def function(a):
        return (a.sin() @ a).tanh() * a

    a = torch.randn(2, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(function, a, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, a)


def test_batched_gradients_replay_random_ops():
    def program(scope, probe):
        (a,) = leaves(1, (4,))
        with scope():
            y = (a + torch.rand(4)).sin()
        return torch.autograd.grad(y, a, torch.eye(4), is_grads_batched=True)

    check(program)


def test_retained_graph_drops_recomputed_tensors_again():
    def program(scope, probe):
        def on_unpack(tensor):
            if probe.refs:
                probe.expect_dropped()
            probe.watch(tensor, "unpacked")

        (a,) = leaves(1)
        with scope():
            left, right = a.sin(), a.cos()
        y = Square.apply(left, on_unpack) + Square.apply(right, on_unpack)
        del left, right
        for _ in range(2):
            y.sum().backward(retain_graph=True)
            probe.expect_dropped()
        return a.grad

    check(program)


def test_two_losses_share_a_scope():
    def program(scope, probe):
        (a, c), data = leaves(2), torch.randn(6, 6)
        with scope():
            shared = F.dropout(data, 0.5)
            first, second = (shared + 1) * a, shared.mul_(2) * c
        del shared
        return finish(second, c), finish(first, a)

    check(program)


def test_saved_tensor_read_outside_backward():
    def program(scope, probe):
        (a,) = leaves(1)
        with scope():
            y = (a + torch.rand(6)).sin()
        seen = probe.watch(y.grad_fn._saved_self).clone()
        probe.expect_dropped()
        return seen, finish(y, a)

    check(program)


def test_backward_works_after_a_failed_one():
    def program(scope, probe):
        (a,), failures = leaves(1), [ZeroDivisionError]

        def fail_once(tensor):
            probe.watch(tensor)
            if failures:
                raise failures.pop()

        with scope():
            x = a.sin()
        y = Square.apply(x, fail_once)
        del x
        with contextlib.suppress(ZeroDivisionError):
            y.sum().backward(retain_graph=True)
        state = finish(y, a)
        probe.expect_released()
        return state

    check(program)


def test_threads_train_at_once():
    def program(scope, probe):
        def train(a):
            for _ in range(10):
                with scope():
                    x = (a + 1).sin()
                y = x * x
                del x
                y.sum().backward()
            return a.grad, hooks_are_on()

        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(train, leaves(3)))

    check(program)


@pytest.mark.parametrize("retain_graph", [False, True])
def test_each_needed_op_is_replayed_once_and_no_other(retain_graph):
    (c,), data = leaves(1), torch.rand(6, 6)
    with gradient_checkpoint_scope():
        shared = data.erf()
        ordered, order = shared.sort()
        left, right = ordered.atan(), (shared + order).log1p_()
        unsaved, template = shared.tan(), shared.sinh()
        noise = torch.randn_like(template)
    y = left * c + Square.apply(right * c, lambda _: None) + left * c + noise * c + unsaved
    del shared, ordered, order, left, right, unsaved, template, noise
    for _ in range(1 + retain_graph):
        with CountOps() as ops:
            y.sum().backward(retain_graph=retain_graph)
        assert [ops.counts[name] for name in ("erf", "sort", "atan", "log1p_", "normal_")] == [1] * 5
        assert [ops.counts[name] for name in ("tan", "sinh")] == [0, 0]


def test_result_that_is_still_alive_is_not_replayed():
    (c,), data = leaves(1), torch.rand(6, 6)
    with gradient_checkpoint_scope():
        x = data.erf()
    with CountOps() as ops:
        (x * c).sum().backward()
    assert ops.counts["erf"] == 0
    assert torch.equal(c.grad, x)


@pytest.mark.parametrize("create_graph", [False, True])
def test_backward_under_inference_mode(create_graph):
    def program(scope, probe):
        (a,) = leaves(1)
        with scope():
            loss = Square.apply(a + 1, lambda _: None).sin().sum()
        with torch.inference_mode():
            return torch.autograd.grad(loss, a, create_graph=create_graph)[0].tolist()

    check(program)


@pytest.mark.parametrize("view", [torch.real, torch.view_as_real, torch.conj, torch.t], ids=lambda view: view.__name__)
@pytest.mark.parametrize("read", [torch.no_grad()(torch.neg), lambda t: t == 0], ids=["no_grad", "comparison"])
def test_a_written_view_that_is_read_without_autograd_keeps_its_gradient(view, read):
    def program(scope, probe):
        a, b = leaves(2)
        with scope():
            x = view(torch.complex(a, b) * 2)
            x.detach().mul_(0.5)
            read(x)
        return finish(x.abs(), a, b)

    check(program)
