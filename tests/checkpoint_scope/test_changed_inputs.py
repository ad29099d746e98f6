"""Inputs of a recipe that are changed, replaced or freed before backward."""

import sys

import pytest
import torch

from checkpoint_scope import RecomputeError, gradient_checkpoint_scope
from tests.checkpoint_scope.oracle import check, check_refused, finish, leaves
from tests.checkpoint_scope.writes import UNSEEN_WRITES, WRITES, poke


def test_input_changed_before_backward():
    """Refilling an input that only recomputation needs is refused."""

    def program(scope, probe):
        (a, c), staging = leaves(2), torch.randn(6, 6)
        with scope():
            x = a + staging
        y = x * c
        del x
        staging.normal_()
        return finish(y, a, c)

    check_refused(program, r"its input float32\[6, 6\] was modified in-place")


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
def test_small_unseen_change_of_a_large_input_is_refused(change):
    (c,), data = leaves(1, ()), torch.randn(256, 256)
    with gradient_checkpoint_scope():
        y = (data + 1) * c
    change(data)
    with pytest.raises(RecomputeError, match="differs from the forward pass"):
        y.sum().backward()
