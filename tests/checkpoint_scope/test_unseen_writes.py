"""Results that are written behind torch's back: by pointer, by a hand-written kernel or through `.data`."""

import ctypes

import pytest
import torch

from checkpoint_scope import RecomputeError, gradient_checkpoint_scope
from tests.checkpoint_scope.oracle import Square, check, check_refused_if_new, finish, leaves
from tests.checkpoint_scope.writes import UNSEEN_WRITES, add_one_by_pointer, poke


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


def test_any_result_changed_by_pointer_within_the_scope():
    def program(scope, probe):
        a, c = leaves(2)
        with scope():
            x = a + 1
            add_one_by_pointer(x)
            x = x.sin()
        y = x * c
        del x
        return finish(y, a, c)

    check_refused_if_new(program, "differs from the forward pass.* a pointer")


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

    check(program)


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


@pytest.mark.usefixtures("on_each_device")
@pytest.mark.parametrize("saved", ["in the scope", "after it", "as a view"])
def test_saved_result_changed_through_data_after_the_scope_and_then_freed(saved):
    def program(scope, probe):
        a, c = leaves(2)
        with scope():
            x = a.sigmoid() if saved == "in the scope" else a + 1
            x = x.t() if saved == "as a view" else x
        y = x + 1 if saved == "in the scope" else x * c
        x.data.clamp_(0.4, 0.6)
        del x
        return finish(y, a, c)

    check(program)


def test_a_result_that_outlives_its_scope_only_as_an_alias_is_stored():
    def program(scope, probe):
        (a,) = leaves(1)
        with scope():
            x = a.sigmoid()
            y, alias = x + 1, x.data
            del x
        alias.round_()
        del alias
        return finish(y, a)

    check(program)


@pytest.mark.parametrize("which", ["dropped input", "dropped result", "stored input", "stored result"])
def test_assigning_to_data_of_a_saved_tensor(which):
    """Autograd sees the new data of an op's input, and the old data of its result."""

    def program(scope, probe):
        a, c = leaves(2)
        with scope():
            x = a + 1 if which == "dropped input" else a.exp()
        if which.startswith("stored"):
            alive, x = x, c + 1 if which == "stored input" else c.exp()  # noqa: F841
        y = x * c if which.endswith("input") else x + 1
        x.data = torch.ones(6, 6)
        if which != "dropped input":
            del x
        return finish(y, a, c)

    check(program)


def test_assigning_to_data_of_a_dropped_input_and_freeing_it_is_refused():
    a, c = leaves(2)
    with gradient_checkpoint_scope():
        x = a + 1
    y = x * c
    x.data = torch.ones(6, 6)
    del x
    with pytest.raises(RecomputeError, match=r"assigned to its \.data and freed it"):
        y.sum().backward()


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


@pytest.mark.parametrize("has_threads", [False, True])
def test_either_hash_of_a_result_over_a_megabyte_shows_a_write(has_threads, monkeypatch):
    def program(scope, probe):
        (a,) = leaves(1, (513, 513))
        with scope():
            poke(x := a.detach() + 1)
            y = (a * x).sin()
        return finish(y, a)

    monkeypatch.setattr("checkpoint_scope._hashes._has_threads", lambda: has_threads)
    check_refused_if_new(program, "differ")


def test_assigning_to_data_of_a_result_before_the_next_op():
    """No op lies between the assignment and the use, so the tensor object is still that of the latest result."""

    def program(scope, probe):
        (a,), signs = leaves(1), torch.randn(6, 6).sign()
        with scope():
            x = a * 2
            x.data = signs
            y = (x + 1).sin()
        return finish(y, a)

    check(program)
