"""Writes to results and inputs, seen and unseen."""

import ctypes
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from checkpoint_scope import RecomputeError, gradient_checkpoint_scope
from tests.checkpoint_scope.oracle import MUTATED, Square, check, finish, leaves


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


def test_input_changed_before_backward():
    """Refilling an input that only recomputation needs is handled or refused."""

    def program(scope, probe):
        (a, c), staging = leaves(2), torch.randn(6, 6)
        with scope():
            x = a + staging
        y = x * c
        del x
        staging.normal_()
        return finish(y, a, c)

    check(program, may_refuse=MUTATED)


def test_kernel_outside_dispatcher():
    """A Triton-style kernel fills torch.empty by pointer. https://github.com/pytorch/pytorch/issues/163811"""

    class RawCopy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            out = torch.empty_like(x)
            ctypes.memmove(out.data_ptr(), x.data_ptr(), x.numel() * x.element_size())
            return out

        @staticmethod
        def backward(ctx, grad):
            return grad

    def program(scope, probe):
        a, c = leaves(2)
        with scope():
            x = RawCopy.apply(a) + 1
        return finish(x * c, a, c)

    check(program, may_refuse=("recomput", "replay", "uninitiali"))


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

    check(program, may_refuse=(*MUTATED, "freed", "resized"))


def test_python_state_is_not_rerun():
    """Hooks fire once and an adapter switched later is ignored. https://github.com/huggingface/peft/issues/2832"""

    def program(scope, probe):
        adapters, (a,) = nn.ModuleList([nn.Linear(6, 6), nn.Linear(6, 6)]), leaves(1)
        calls, y = [], 0
        adapters[0].register_forward_hook(lambda *_: calls.append("forward"))
        for active in range(2):
            with scope():
                h = adapters[active](a).tanh()
            y = y + h * a
        return finish(y, a, adapters), calls

    check(program)


def add_one_by_pointer(tensor):
    changed = tensor.detach() + 1
    ctypes.memmove(tensor.data_ptr(), changed.data_ptr(), tensor.nbytes)


WRITES = {
    "in place": lambda t: t.detach().mul_(2),
    "slice": lambda t: t.detach()[1:3].zero_(),
    "out=": lambda t: torch.add(t.detach(), 1, out=t.detach()),
    "several out=": lambda t: torch.sort(t.detach() + 1, out=(t.detach(), torch.empty(0, dtype=torch.long))),
    "foreach": lambda t: torch._foreach_add_([t.detach()], 1),
    "index": lambda t: t.detach().index_put_((torch.tensor([0, 2]),), torch.tensor(3.0)),
    "random": lambda t: t.detach().normal_(),
    "from itself": lambda t: t.detach()[0].copy_(t.detach()[1]),
    ".data": lambda t: t.data.mul_(2),
    "storage": lambda t: t.untyped_storage().fill_(1),
}
UNSEEN_WRITES = {"numpy": lambda t: t.detach().numpy().fill(2), "pointer": add_one_by_pointer}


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


@pytest.mark.parametrize("write", (WRITES | UNSEEN_WRITES).values(), ids=WRITES | UNSEEN_WRITES)
def test_input_written_before_backward_is_refused_with_place_cause_and_remedy(write):
    (a, c), staging = leaves(2), torch.randn(6, 6)
    line = sys._getframe().f_lineno + 1
    with gradient_checkpoint_scope(name="shift"):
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
    with pytest.raises(RecomputeError, match=r"test_mutation.py:\d+ .* was freed or resized"):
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


@pytest.mark.parametrize("write", UNSEEN_WRITES.values(), ids=UNSEEN_WRITES)
@pytest.mark.parametrize("make", [torch.zeros_like, torch.clone, lambda t: torch.empty(6, 6).fill_(1)])
def test_buffer_filled_by_a_kernel_within_the_scope(make, write):
    def program(scope, probe):
        a, c = leaves(2)
        with scope():
            buffer = make(a.detach())
            write(buffer)
            x = probe.watch(a + buffer)
        y = x * c
        del x, buffer
        probe.expect_dropped()
        return finish(y, a, c)

    check(program)


def test_any_result_changed_by_pointer_within_the_scope_is_at_least_refused():
    def program(scope, probe):
        a, c = leaves(2)
        with scope():
            x = a + 1
            add_one_by_pointer(x)
            x = x.sin()
        y = x * c
        del x
        return finish(y, a, c)

    check(program, may_refuse=["pointer"])


def test_custom_function_that_marks_its_input_dirty():
    class AddOne(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            add_one_by_pointer(x)
            ctx.mark_dirty(x)
            return x

        @staticmethod
        def backward(ctx, grad):
            return grad

    def program(scope, probe):
        (a,) = leaves(1)
        with scope():
            y = AddOne.apply(a + 1).sin()
        return finish(y, a)

    check(program)


def test_backward_that_overwrites_its_saved_tensor_harms_no_other_recipe():
    def program(scope, probe):
        (a,) = leaves(1)
        with scope():
            x = a + 1
            early = (x * 2).sin()
        y = early + Square.apply(x, add_one_by_pointer)
        del x, early
        return finish(y, a)

    check(program, may_refuse=["pointer"])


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


def test_saved_result_changed_through_data_is_seen_as_by_autograd():
    def program(scope, probe):
        (a,) = leaves(1)
        with scope():
            x = a.sigmoid()
            x.data.round_()
            y = x + 1
        del x
        return finish(y, a)

    check(program)


def test_write_through_data_is_not_mistaken_for_a_later_one():
    def program(scope, probe):
        a, c = leaves(2, (200, 200))
        with scope():
            x = a + 1
            x.data.mul_(2)
        x[0, 1] += 1
        y = x * c
        del x
        return finish(y, a, c)

    check(program)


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


def test_literals_and_data_dependent_shapes():
    def program(scope, probe):
        (a,), (c,), numbers = leaves(1), leaves(1, ()), [1.0, 2.0]
        with scope():
            scale = torch.tensor(numbers)
            x = a[a > 0] + scale[0] + a.detach().round().unique().sum() + a.sum().item()
            scale.mul_(3)
            x = probe.watch(x.repeat_interleave((x > 1).long() + 1) + scale[1])
        numbers[0] = 9.0
        y = x * c
        del x
        probe.expect_dropped()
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


def test_foreach_op_advances_versions_as_without_the_scope():
    a, c = leaves(2)
    x = a + 1
    loss = (x * c).sum()
    with gradient_checkpoint_scope():
        torch._foreach_mul_([x], 0.5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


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


def poke(tensor):
    """Changes one element, by pointer."""
    ctypes.c_float.from_address(tensor.data_ptr() + 28).value = 9


class PokeThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        poke(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad


library = torch.library.Library("checkpoint_scope_mutation_tests", "DEF")
library.define("poke(Tensor x) -> ()")
library.impl("poke", poke, "CompositeExplicitAutograd")


@pytest.mark.parametrize(
    "make",
    [
        lambda a: PokeThrough.apply(a + 1),
        lambda a: (x := a.detach() + 1, torch.ops.checkpoint_scope_mutation_tests.poke(x), a + x)[2],
        lambda a: (x := torch.zeros(256, 256), poke(x), a + x)[2],
    ],
    ids=["function returns its input", "op without results", "zeros"],
)
def test_kernel_changes_one_element_of_a_large_result(make):
    def program(scope, probe):
        (a,) = leaves(1, (256, 256))
        with scope():
            y = make(a).sin()
        return finish(y, a)

    check(program)


@pytest.mark.parametrize("change", [poke, lambda t: t.data.copy_(t.flip(0))], ids=["one element", "order"])
def test_small_unseen_change_of_a_large_input_is_refused(change):
    (c,), data = leaves(1, ()), torch.randn(256, 256)
    with gradient_checkpoint_scope():
        y = (data + 1) * c
    change(data)
    with pytest.raises(RecomputeError, match="differs from the forward pass"):
        y.sum().backward()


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
