"""Other saved-tensor hooks, dispatch modes and torch's checkpoint, inside, around and after a scope."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from tests.checkpoint_scope.oracle import (
    CountOps,
    check,
    finish,
    hooks_are_on,
    leaves,
    modes_are_on,
)


def test_outer_offload_hooks_still_apply():
    """Enclosing hooks still get tensors the scope does not own. https://github.com/pytorch/pytorch/issues/70134"""

    def program(scope, probe):
        a, b = leaves(2)
        with saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
            with scope():
                x = a + 1
            y = probe.watch(b * 2, "should have been offloaded").sin() + x.cos()
            del x
        probe.expect_released()
        return finish(y, a, b)

    check(program)


def test_inside_torch_checkpoint():
    """A scoped layer in a block under torch.utils.checkpoint.

    https://github.com/meta-llama/llama-cookbook/issues/740
    """

    def program(scope, probe):
        a, w = leaves(2)

        def block(h):
            with scope():
                x = F.dropout(h.sin(), 0.2)
            return (x @ w).tanh()

        y = checkpoint(block, checkpoint(block, a, use_reentrant=False), use_reentrant=False)
        return finish(y, a, w)

    check(program)


def copying_hooks():
    return saved_tensors_hooks(lambda t: t.detach().clone(memory_format=torch.contiguous_format), lambda t: t)


def under(context):
    def run(function, *args):
        with context():
            return function(*args)

    return run


WRAPPERS = {
    "save_on_cpu": under(save_on_cpu),
    "copying hooks": under(copying_hooks),
    "dispatch mode": under(CountOps),
    "checkpoint": functools.partial(checkpoint, use_reentrant=False),
    "reentrant checkpoint": functools.partial(checkpoint, use_reentrant=True),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("where", ["inside", "around", "after", "around, after another"])
def test_other_tools(wrap, where):
    def program(scope, probe):
        a, w = leaves(2)

        def layer(h):
            return F.dropout(h.t().sin(), 0.2) @ w

        def scoped_layer(h):
            with scope():
                x = layer(h + 1)
            return x * h

        if where == "inside":
            with scope():
                y = wrap(layer, a.exp()).tanh()
        elif where == "around":
            y = wrap(scoped_layer, a.exp())
        else:
            with scope():
                x = a.exp()
            y = wrap(layer if where == "after" else scoped_layer, x) * x
            del x
        return finish(y, a, w)

    check(program)
    assert not hooks_are_on()
    assert not modes_are_on()


@pytest.mark.parametrize("wrap", ["copying hooks", "checkpoint"])
def test_inputs_of_recipes_reach_an_enclosing_hook(wrap):
    def program(scope, probe):
        def block(h):
            h = probe.watch(h * 2, "input").t()
            with scope():
                x = probe.watch(h + 1, "result")
            return x.sin() * x

        (a,) = leaves(1)
        y = WRAPPERS[wrap](block, a)
        probe.expect_released()
        return finish(y, a)

    check(program)


def test_enclosing_hook_that_copies_allows_later_writes():
    def program(scope, probe):
        (a,), shift = leaves(1), torch.randn(6, 6)
        with copying_hooks(), scope():
            x = a + shift
            y = x.sin()
            y = y * x.mul_(2).cos()
        del x
        shift.zero_()
        return finish(y, a)

    check(program)


def test_hook_that_hands_out_each_tensor_once():
    def program(scope, probe):
        (a,) = leaves(1)
        with saved_tensors_hooks(lambda t: [t.detach().clone()], list.pop), scope():
            y = (a + 1).sin() * (a + 2).cos()
        return finish(y, a)

    check(program)


def test_transposed_input_reaches_an_enclosing_hook_after_the_scope():
    def program(scope, probe):
        (c,), data = leaves(1), torch.randn(6, 6)
        with copying_hooks():
            with scope():
                x = probe.watch(data.t() + 1)
            y = x * c
        del x
        probe.expect_dropped()
        return finish(y, c)

    check(program)
