"""The arguments of the scope, and its use as a decorator."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from checkpoint_scope import RecomputeError, gradient_checkpoint_scope
from tests.checkpoint_scope.oracle import CountOps, Square, as_in_later_runs, check, finish, leaves

aten = torch.ops.aten


def kept_and_dropped(**options):
    """The names of the tensors that are still in memory after forward."""
    alive = []

    def program(scope, probe):
        (a,), (kernel,) = leaves(1, (2, 2, 8, 8)), leaves(1, (2, 2, 1, 1))
        with scope():
            h = probe.watch(F.conv2d(a, kernel), "conv")
            h = probe.watch(h.sin(), "sin")
            h = probe.watch(F.scaled_dot_product_attention(h, h, h), "attention")
            h = probe.watch(F.linear(h, a[0, 0]), "linear")
            y = probe.watch(h.cos() @ a, "unneeded").sum()
        del h
        alive[:] = probe._survivors()
        return finish(y, a, kernel)

    check(program, **options)
    return alive


@pytest.mark.parametrize(
    ("options", "alive"),
    [
        ({}, []),
        ({"enabled": False}, ["conv", "sin", "attention", "linear"]),
        ({"keep": "expensive"}, ["conv", "attention", "linear"]),
        ({"keep": aten.sin}, ["sin"]),
        ({"keep": aten.sin.default}, ["sin"]),
        ({"keep": {aten.linear, aten.conv2d}}, ["conv", "linear"]),
        ({"keep": ["expensive", aten.sin]}, ["conv", "sin", "attention", "linear"]),
        ({"keep": lambda op: op is aten.sin.default}, ["sin"]),
        ({"keep": lambda op, *args, **kwargs: len(args) == 9}, ["conv"]),
        ({"verify": True}, []),
    ],
)
def test_what_is_kept(options, alive):
    assert kept_and_dropped(**options) == alive


def test_kept_ops_are_not_replayed():
    data, (c,) = torch.rand(6, 6), leaves(1)
    with gradient_checkpoint_scope(keep="expensive"), gradient_checkpoint_scope(name="inherits keep"):
        y = (data @ data).erf() * c
    with CountOps() as ops:
        y.sum().backward()
    assert (ops.counts["mm"], ops.counts["erf"]) == (0, 1)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"keep": "cheap"}, ValueError, 'Use "expensive"'),
        ({"keep": True}, TypeError, "not True"),
        ({"keep": torch.mm}, TypeError, "torch.ops.aten.mm"),
        ({"keep": nn.Linear}, TypeError, "torch.ops.aten.mm"),
        ({"keep": aten.dropout}, ValueError, "no effect"),
        ({"keep": lambda op, args: True}, TypeError, r"takes \(op\) or"),
        ({"name": 3}, TypeError, "name must be a string"),
        ({"through": Square.apply}, TypeError, "subclasses of torch.autograd.Function"),
    ],
)
def test_bad_arguments(options, error, text):
    with pytest.raises(error, match=text):
        gradient_checkpoint_scope(**options)


def test_decorator_drops_keeps_the_signature_and_can_recurse():
    def program(scope, probe):
        def power(x, n):
            return x if n == 0 else probe.watch(power(x, n - 1) * x)

        if callable(decorator := scope()):
            power = decorator(power)
        assert power.__name__ == "power"
        (a,) = leaves(1)
        y = power(a, n=3).sin()
        probe.expect_dropped()
        return finish(y, a)

    check(program)


def generator():
    yield


@pytest.mark.parametrize("target", [generator, nn.Linear, nn.Tanh()])
def test_decorator_refuses_what_it_could_not_cover(target):
    with pytest.raises(TypeError, match="Use `with|use checkpoint_scope.apply"):
        gradient_checkpoint_scope()(target)


class RoundThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x * 4).round_() / 4

    @staticmethod
    def backward(ctx, grad):
        return grad


library = torch.library.Library("checkpoint_scope_tests", "DEF")
library.define("shift(Tensor x) -> Tensor")
shifts = []
library.impl("shift", lambda x: x + (shifts.pop() if shifts else 0), "CompositeExplicitAutograd")
shift = torch.ops.checkpoint_scope_tests.shift


@pytest.mark.parametrize(
    ("trusted", "call"), [(RoundThrough, RoundThrough.apply), (shift, lambda t: shift(t.detach()))]
)
@pytest.mark.parametrize("opted_in", [False, True])
def test_custom_code_is_recomputed_only_on_request(trusted, call, opted_in):
    def program(scope, probe):
        w, x = leaves(2)
        with scope():
            quantised = probe.watch(call(w))
        y = x @ quantised
        del quantised
        probe.expect_dropped() if opted_in else probe.expect_stored()
        return finish(y, w, x)

    check(program, through=[trusted] if opted_in else Square)


@pytest.fixture(scope="module")
def cube():
    if not hasattr(torch.library, "custom_op"):
        pytest.skip("this torch has no torch.library.custom_op")

    @torch.library.custom_op("checkpoint_scope_tests::cube", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return x**3

    cube.register_autograd(
        lambda ctx, grad: 3 * ctx.saved_tensors[0] ** 2 * grad,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return torch.ops.checkpoint_scope_tests.cube


@pytest.mark.parametrize("case", ["trusted", "not trusted", "inside an untrusted Function"])
def test_a_custom_op_with_a_backward_formula_is_recomputed_on_request(cube, case):
    class Outer(RoundThrough):
        @staticmethod
        def forward(ctx, x):
            with torch.enable_grad():
                return cube(x).detach()

    def program(scope, probe):
        w, x = leaves(2)
        with scope():
            cubed = probe.watch((Outer.apply if "inside" in case else cube)(w))
        y = x @ cubed
        del cubed
        probe.expect_dropped() if case == "trusted" else probe.expect_stored()
        return finish(y, w, x)

    check(program, through=Square if case == "not trusted" else cube)


def test_verify_names_the_first_op_that_differs():
    data, (c,) = torch.rand(6, 6), leaves(1)
    shifts[:] = [1, 2]
    with gradient_checkpoint_scope(verify=True, through=shift):
        line = sys._getframe().f_lineno + 1
        x = shift(data.sin()).cos()
    with pytest.raises(
        RecomputeError, match=rf"recomputed checkpoint_scope_tests.shift.*test_options.py:{line}; the first"
    ):
        (x * c).sum().backward()


def test_verify_makes_every_run_careful():
    data, (c,) = torch.rand(300, 300), leaves(1, ())
    with as_in_later_runs(), gradient_checkpoint_scope(verify=True):
        y = data.exp().sin() * c
    expected = data.exp().sin().sum()
    data.data[0, 7] += 1
    y.sum().backward()
    assert torch.equal(c.grad, expected)
