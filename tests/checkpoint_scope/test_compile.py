"""torch.compile around, inside and after a scope."""

import contextlib
import gc

import pytest
import torch
from torch import nn

import checkpoint_scope
from checkpoint_scope import gradient_checkpoint_scope
from tests.checkpoint_scope.oracle import check, finish, hooks_are_on, leaves, modes_are_on
from tests.dynamo import require_dynamo


def test_scope_in_compiled_function():
    """torch.compile of scoped code gives the same gradients. https://github.com/allenai/OLMo/issues/105"""

    def program(scope, probe):
        def model(a, c):
            with scope():
                x = (a + 1).sin()
            return x * c

        torch.compiler.reset()
        a, c = leaves(2)
        return finish(torch.compile(model, backend="aot_eager")(a, c), a, c)

    check(program)


@pytest.fixture(autouse=True)
def fresh_compiler():
    require_dynamo()
    torch.compiler.reset()


class CountingBackend:
    def __init__(self):
        self.graphs = self.runs = 0

    def __call__(self, graph, example_inputs):
        self.graphs += 1

        def run(*args):
            self.runs += 1
            return graph(*args)

        return run


def test_fullgraph_with_block_decorator_and_apply():
    @gradient_checkpoint_scope(keep="expensive")
    def activation(h):
        return h.tanh()

    def model(h):
        with gradient_checkpoint_scope(name="first", keep=[torch.ops.aten.mm]):
            h = h.sin()
        return layers(activation(h))

    layers, (a,) = nn.Sequential(nn.Linear(6, 6), nn.GELU()), leaves(1)
    checkpoint_scope.apply(layers, nn.GELU)
    want, got = (
        torch.autograd.grad(function(a).sum(), [a, *layers.parameters()])
        for function in (model, torch.compile(model, backend="aot_eager", fullgraph=True))
    )
    assert all(map(torch.equal, want, got))


def test_graph_break_within_a_scope():
    def program(scope, probe):
        def inner(x):
            return (x * 2).cos()

        def model(a, c):
            with gradient_checkpoint_scope(enabled=enabled):
                x = (a + 1).sin()
                torch._dynamo.graph_break()
                x = inner(x)
            return x * c

        torch.compiler.reset()
        enabled, (a, c) = not isinstance(scope(), contextlib.nullcontext), leaves(2)
        return finish(torch.compile(model, backend="eager")(a, c), a, c)

    check(program)
    assert not modes_are_on()
    assert not hooks_are_on()


def test_compiled_function_first_called_in_a_scope_is_compiled():
    backend, (a,) = CountingBackend(), leaves(1)
    function = torch.compile(lambda t: t.sin() * 2, backend=backend)
    for _ in range(3):
        with gradient_checkpoint_scope():
            y = function(a + 1)
        assert torch.equal(torch.autograd.grad(y.sum(), a)[0], 2 * (a + 1).cos())
    function(a + 1)
    assert backend.runs == 4
    assert backend.graphs <= 2


@pytest.mark.parametrize("inside", [True, False])
def test_result_saved_by_compiled_code_is_dropped(inside):
    function = torch.compile(lambda x, c: (x * c).sin(), backend="aot_eager")

    def program(scope, probe):
        torch.compiler.reset()
        a, c = leaves(2)
        with scope():
            x = probe.watch(a + 1)
            y = function(x, c) if inside else None
        y = y if inside else function(x, c)
        del x
        gc.collect()  # compiling leaves cycles
        probe.expect_dropped()
        return finish(y, a, c)

    check(program)


def test_higher_order_op_within_a_scope():
    def program(scope, probe):
        (a,), data = leaves(1), torch.randn(6, 6)
        with scope():
            x = a * torch.cond(data.sum() > 0, lambda t: t.sin(), lambda t: t.cos(), (data,))
        return finish(x.exp(), a)

    check(program)
