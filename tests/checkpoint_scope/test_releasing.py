"""A scope keeps no tensor alive once backward cannot need it."""

import contextlib
import copy
import gc

import pytest
import torch

from tests.checkpoint_scope.oracle import (
    Square,
    check,
    finish,
    hooks_are_on,
    leaves,
    modes_are_on,
)

pytestmark = pytest.mark.usefixtures("on_each_device")


def test_recomputed_released_during_backward():
    """A layer's recomputed tensor is gone before the next is used. https://github.com/pytorch/pytorch/issues/82482"""

    def program(scope, probe):
        def on_unpack(tensor):
            if probe.refs:
                probe.expect_released()
            probe.watch(tensor, "unpacked")

        (a,) = leaves(1)
        h = a
        for _ in range(4):
            with scope():
                x = h.sin()
            h = Square.apply(x, on_unpack)
            del x
        state = finish(h, a)
        probe.expect_released()
        return state

    check(program)


def test_forward_without_backward():
    """An abandoned graph frees its activations. https://github.com/pytorch/pytorch/issues/115255"""

    def program(scope, probe):
        (a,) = leaves(1)
        with scope():
            x = a + 1
        y = probe.watch((x * a).exp(), "output saved after the scope")
        del x, y
        gc.collect()
        probe.expect_released()

    check(program)


def test_training_loop_keeps_nothing():
    """Steps leave no tensors behind, even with a logged metric. https://github.com/rwth-i6/returnn/issues/1582"""

    def program(scope, probe):
        (w,) = leaves(1)
        optimizer, log = torch.optim.SGD([w], lr=0.01), []
        for _ in range(10):
            batch = probe.watch(torch.randn(6, 6), "batch")
            with scope():
                h = batch @ w
                log.append(h.detach().mean())
            Square.apply(h, lambda t: probe.watch(t, "unpacked")).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            del batch, h
        probe.expect_released()
        return w.detach(), log

    check(program)


def test_exception_inside_scope():
    """A skipped batch frees its tensors and the next works. https://github.com/pytorch/pytorch/pull/184018"""

    def program(scope, probe):
        a, c = leaves(2)

        def step(fail):
            batch = probe.watch(torch.randn(6, 6), "batch")
            with scope():
                x = a * batch
                if fail:
                    raise MemoryError
            return x * c

        with contextlib.suppress(MemoryError):
            step(True)
        probe.expect_released()
        return finish(step(False), a, c)

    check(program)


def test_result_read_by_a_later_scope_is_stored_and_ends_the_recipe():
    def program(scope, probe):
        (a,) = leaves(1)
        with scope():
            x = (a + probe.watch(torch.randn(6, 6), "first input")).tanh()
        with scope():
            y = (x + 1).sin()
        del x
        probe.expect_released()
        return finish(y, a)

    check(program)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_pinned_without_gradients(mode):
    def program(scope, probe):
        (w,) = leaves(1)
        with mode():
            batch = probe.watch(torch.randn(6, 6))
            with scope():
                assert not modes_are_on()
                x = (batch @ w).relu_()
        del batch
        probe.expect_released()
        assert not hooks_are_on()
        return x

    check(program)


@pytest.mark.parametrize(
    ("compute", "metric"),
    [
        (torch.matmul, lambda h: h.detach().mean()),
        (torch.add, lambda h: h.detach().mean()),
        (torch.add, lambda h: h.argmax(1)),
        (lambda batch, w: (batch + w).tanh(), lambda h: h.detach() + 1),
    ],
)
def test_metric_of_an_abandoned_graph_does_not_pin_its_batch(compute, metric):
    def program(scope, probe):
        (w,), log = leaves(1), []
        for _ in range(3):
            batch = probe.watch(torch.randn(6, 6), "batch")
            with scope():
                log.append(metric(compute(batch, w)))
            del batch
        probe.expect_released()
        return log

    check(program)


def test_result_that_outlives_its_larger_input_is_stored():
    def program(scope, probe):
        (c,), batch = leaves(1), probe.watch(torch.randn(50, 6, 6))
        with scope():
            x = batch.sum(0)
        del batch
        y = x * c
        del x
        probe.expect_released()
        return finish(y, c)

    check(program)


def test_tensor_cached_by_the_first_step_serves_later_ones():
    def program(scope, probe):
        (w,), cache, states = leaves(1), {}, []
        for _ in range(3):
            with scope():
                if not cache:
                    cache["table"] = probe.watch(torch.randn(6, 6)).cos()
                x = w * cache["table"]
            states.append(copy.deepcopy(finish(x * x, w)))
        probe.expect_released()
        return states

    check(program)


def test_scope_around_a_whole_training_loop_keeps_no_old_steps():
    def program(scope, probe):
        (w,) = leaves(1)
        optimizer = torch.optim.SGD([w], lr=0.01, momentum=0.9)
        batches = [probe.watch(torch.randn(6, 6), "batch") for _ in range(4)]
        with scope():
            while batches:
                (batches.pop() @ w).tanh().square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
            probe.expect_released()
        return w.detach()

    check(program)


def test_logged_result_of_a_scope_that_saves_nothing_pins_no_batch():
    def program(scope, probe):
        (w,), log = leaves(1), []
        for _ in range(3):
            batch = probe.watch(torch.randn(6, 6), "batch")
            with scope():
                h = batch + w
                log.append(h.detach())
            h.sum().backward()
            del batch, h
        probe.expect_released()
        return log

    check(program)


def test_unused_result_leaves_no_input_behind():
    def program(scope, probe):
        a = probe.watch(leaves(1)[0], "input")
        with scope():
            x = probe.watch(a + 1)
        del a, x
        probe.expect_released()

    check(program)
