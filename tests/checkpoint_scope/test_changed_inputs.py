"""Inputs of a recipe that are changed, replaced or freed before backward."""

import sys

import pytest
import torch
from torch import nn

import checkpoint_scope
from checkpoint_scope import RecomputeError, gradient_checkpoint_scope
from checkpoint_scope._engine.observer import Observer
from checkpoint_scope._engine.tracker import this_thread
from checkpoint_scope._graph import spares
from tests.checkpoint_scope.oracle import as_in_later_runs, check, check_refused_if_new, finish, leaves
from tests.checkpoint_scope.writes import UNSEEN_WRITES, WRITES, poke


@pytest.mark.usefixtures("on_each_device")
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_input_changed_before_backward(write):
    """Only recomputation needs the input, so plain autograd does not mind."""

    def program(scope, probe):
        (a, c), staging = leaves(2, (3, 6, 6)), torch.randn(8, 6)[2:]
        with scope():
            x = probe.watch((a + staging).sin() - staging)
        y = x * c
        del x
        probe.expect_dropped()
        write(staging)
        return finish(y, a, c)

    check_refused_if_new(program, "modified in-place")


class Queue(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 6)
        self.register_buffer("queue", torch.randn(6, 6))

    def forward(self, x):
        return (self.linear(x) @ self.queue.clone()).sin()


class Clamping(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.2, 0.2)
        with torch.no_grad():
            self.bias.mul_(0.9)
        return super().forward(x).sin()


def enqueue(block, x):
    block.queue[:, 0] = x[0].detach()


def pass_without_gradients(block, x):
    with torch.no_grad():
        block(x)


def average_weights(block, x):
    for parameter in block.parameters():
        parameter.data.lerp_(torch.ones_like(parameter), 0.1)


@pytest.mark.usefixtures("on_each_device")
@pytest.mark.parametrize(
    ("make", "before_backward"),
    [
        (Queue, enqueue),
        (lambda: nn.Sequential(nn.utils.spectral_norm(nn.Linear(6, 6)), nn.GELU()), pass_without_gradients),
        (lambda: nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))), pass_without_gradients),
        (lambda: Clamping(6, 6), pass_without_gradients),
        (lambda: nn.Sequential(nn.Linear(6, 6), nn.GELU()), average_weights),
    ],
    ids=["queue", "spectral norm", "parametrized spectral norm", "clamping", "moving average"],
)
def test_training_that_changes_a_block_before_each_backward(make, before_backward):
    def train(scoped):
        torch.manual_seed(0)
        model = nn.Sequential(make())
        checkpoint_scope.apply(model, "0", enabled=scoped)
        for _ in range(5):
            (x,) = leaves(1)
            y = model(x) + model(x.cos())
            before_backward(model[0], x)
            state = finish(y, x, model)
        return state

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


def test_input_changed_by_a_kernel_between_two_reads():
    def program(scope, probe):
        (a,), counter = leaves(1), torch.randn(6, 6)
        with scope():
            before = (a + counter).sin()
            poke(counter)
            y = before + (a - counter).sin()
        return finish(y, a)

    check_refused_if_new(program, "differs from the forward pass")


def test_input_changed_through_data_before_an_enclosing_hook_copies_it():
    def program(scope, probe):
        a, c = leaves(2)
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):
            with scope():
                x = a + 1
            a.data.mul_(0.5)
            y = x * c
        del x
        return finish(y, a, c)

    check(program)


def test_input_that_is_too_large_for_a_spare_copy(monkeypatch):
    """Its first change is refused. A trial can have the op named instead, and go on."""

    class Trial(Observer):
        def must_store(self, site, name, occurrence):
            told.append((site.name, name, occurrence))
            return True

    def step(name):
        (a,), staging = leaves(1), torch.randn(6, 6)
        with gradient_checkpoint_scope(name=name):
            y = ((a + 1) + staging).sin().sin()
        expected = torch.autograd.grad(((a + 1) + staging).sin().sin().sum(), a)[0]
        staging.data.normal_()
        y.sum().backward()
        return torch.equal(a.grad, expected)

    monkeypatch.setattr(spares, "LIMIT", 0)
    with pytest.raises(RecomputeError, match=r"its input float32\[6, 6\] was modified"):
        step("training")
    assert step("training")
    told = []
    with this_thread().observing(Trial()):
        step("trial")
    assert told == [("trial", "add", 1)]


def test_weight_freed_like_fsdp():
    """A sharder frees a weight and regathers it only for its owner.

    https://github.com/deepspeedai/DeepSpeed/pull/8148
    """

    def program(scope, probe):
        a, w, c = leaves(3, (64, 64))
        shard, nbytes = w.detach().clone(), w.untyped_storage().nbytes()

        def regather(_):
            w.untyped_storage().resize_(nbytes)
            w.data.copy_(shard)

        with scope():
            x = a * w
        x.register_hook(regather)
        w.untyped_storage().resize_(0)
        return finish(x * c, a, w, c)

    check(program)


@pytest.mark.parametrize("write", (WRITES | UNSEEN_WRITES).values(), ids=WRITES | UNSEEN_WRITES)
def test_a_change_that_first_comes_in_a_later_run_is_refused_with_place_cause_and_remedy(write):
    (a, c), staging = leaves(2), torch.randn(6, 6)
    line = sys._getframe().f_lineno + 1
    with as_in_later_runs(), gradient_checkpoint_scope(name="shift"):
        x = a + staging
    y = x * c
    del x
    write(staging)
    with pytest.raises(RecomputeError, match=r"aten.add.*float32\[6, 6\].*modified in-place.*after backward") as caught:
        y.sum().backward()
    assert f"'shift' at {__file__}:{line}" in str(caught.value)


def test_freed_input_is_refused():
    a, c = leaves(2)
    with gradient_checkpoint_scope():
        x = a + 1
    y = x * c
    del x
    a.untyped_storage().resize_(0)
    with pytest.raises(RecomputeError, match=r"test_changed_inputs.py:\d+ .* was freed or resized"):
        y.sum().backward()


def test_input_changed_before_the_result_is_saved():
    def program(scope, probe):
        (a, c), staging = leaves(2), torch.randn(6, 6)
        with scope():
            x = a + staging
        staging.normal_()
        y = x * c
        del x
        return finish(y, a, c)

    check(program)


def test_swap_tensors_on_inputs_and_results():
    def program(scope, probe):
        (a, c), shift = leaves(2), torch.randn(6, 6)
        with scope():
            x, other = a + shift, a.sin()
            torch.utils.swap_tensors(x, other)
        torch.utils.swap_tensors(shift, torch.zeros(6, 6))
        torch.utils.swap_tensors(x, other)
        y = x * c + other
        del x
        return finish(y, a, c)

    check(program)


def test_assigning_to_data_of_an_input():
    def program(scope, probe):
        a, c = leaves(2)
        with scope():
            x = a + 1
        y = x * c
        del x
        a.data, c.data = torch.zeros(6, 6), torch.ones(6, 6)
        return finish(y, a, c)

    check(program)


def test_input_written_under_inference_mode_within_the_scope():
    def program(scope, probe):
        (a,), shift = leaves(1), torch.randn(6, 6)
        with scope():
            y = (a + shift).sin()
            with torch.inference_mode():
                torch._foreach_mul_([shift], 0.5)
                torch.arange(4)
        return finish(y, a), shift

    check(program)


@pytest.mark.parametrize("change", [poke, lambda t: t.data.copy_(t.flip(0))], ids=["one element", "order"])
def test_small_unseen_change_of_a_large_input(change):
    def program(scope, probe):
        (c,), data = leaves(1, ()), torch.randn(256, 256)
        with scope():
            y = (data + 1) * c
        change(data)
        return finish(y, c)

    check_refused_if_new(program, "differs from the forward pass")


def test_an_offloaded_input_that_a_kernel_writes_between_two_reads():
    def gradients(is_on):
        torch.manual_seed(0)
        a, b = leaves(2, (4, 4))
        shift = torch.randn(4, 4)
        offload = torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy)
        with offload, gradient_checkpoint_scope(enabled=is_on):
            before = (a + shift).sin()
            poke(shift)
            after = (b + shift).sin()
        return torch.autograd.grad((before + after).sum(), (a, b))

    for _ in range(5):
        torch.testing.assert_close(gradients(True), gradients(False), rtol=0, atol=0)
