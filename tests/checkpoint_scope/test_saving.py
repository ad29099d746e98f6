"""What a scope drops instead of storing, with the same gradients as without it."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

from tests.checkpoint_scope.oracle import (
    Square,
    check,
    finish,
    leaves,
)

pytestmark = pytest.mark.usefixtures("on_each_device")


def test_saved_after_scope():
    """The headline example drops x. https://github.com/pytorch/pytorch/issues/129867"""

    def program(scope, probe):
        a, b, c = leaves(3)
        with scope():
            x = probe.watch(a + b)
        y = x * c
        del x
        probe.expect_dropped()
        return finish(y, a, b, c)

    check(program)


def test_weight_noise_on_linear():
    """A noisy nn.Linear weight is not stored. https://github.com/rwth-i6/returnn/issues/1552"""

    def program(scope, probe):
        class Noisy(nn.Module):
            def forward(self, weight):
                with scope():
                    return probe.watch(weight + 0.1 * torch.randn_like(weight), "noisy weight")

        layer, (x,) = nn.Linear(6, 6), leaves(1)
        parametrize.register_parametrization(layer, "weight", Noisy(), unsafe=True)
        y = layer(x)
        probe.expect_dropped()
        return finish(y, x, layer)

    check(program)


def test_saved_by_custom_function_after_scope():
    """Fused attention and linear kernels save their inputs through ctx.save_for_backward."""

    def program(scope, probe):
        (a,) = leaves(1)
        with scope():
            x = probe.watch(a.sin())
        y = Square.apply(x, lambda _: None)
        del x
        probe.expect_dropped()
        return finish(y, a)

    check(program)


def test_two_scopes_feed_one_op():
    """Results of two scopes are both dropped. https://github.com/rwth-i6/returnn/issues/1583"""

    def program(scope, probe):
        a, b = leaves(2)
        with scope():
            left = probe.watch(a.sin(), "left")
        with scope():
            right = probe.watch(b.cos(), "right")
        y = left * right
        del left, right
        probe.expect_dropped()
        return finish(y, a, b)

    check(program)


def test_frozen_input_and_passthrough():
    """No input needs grad, and one result aliases the input.

    https://github.com/huggingface/transformers/issues/26221
    """

    def program(scope, probe):
        (w, c), data = leaves(2), torch.randn(6, 6)
        with scope():
            x, alias = probe.watch(data.sin()), data.view(6, 6)
        y = x @ w + alias * c
        flag = x.requires_grad
        del x, alias
        probe.expect_dropped()
        return finish(y, w, c), data, flag

    check(program)


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize(
    "view",
    [
        lambda t: t.t(),
        lambda t: t[1:5:2, 3:],
        lambda t: t[2].expand(4, 6),
        lambda t: t.unfold(0, 3, 1),
        lambda t: t.chunk(2)[1],
        lambda t: t.unsafe_chunk(2)[1],
        lambda t: t.detach().view(torch.int32),
        lambda t: torch.view_as_complex(t.view(6, 3, 2)).conj(),
        lambda t: torch.view_as_complex(t.view(6, 3, 2)).conj().imag,
    ],
)
def test_views_of_a_result_are_dropped(view, inside):
    def program(scope, probe):
        a, c = leaves(1)[0], leaves(1, ())[0]
        with scope():
            x = probe.watch(a.sin())
            x = view(x) if inside else x
        y = ((x if inside else view(x)) * c).abs()
        del x
        probe.expect_dropped()
        return finish(y, a, c)

    check(program)


def test_tensors_are_dropped_while_the_scope_is_still_open():
    def program(scope, probe):
        a, c = leaves(2)
        with scope():
            y = probe.watch(a + c).sin()
            probe.expect_dropped()
        return finish(y, a, c)

    check(program)


def test_nested_scopes_act_as_one():
    def program(scope, probe):
        a, c = leaves(2)
        with scope():
            x = probe.watch(a.sin(), "before")
            with scope():
                x = probe.watch(x.cos(), "within")
            x = probe.watch(x.exp(), "after")
        y = x * c
        del x
        probe.expect_dropped()
        return finish(y, a, c)

    check(program)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_switched_off_within_a_scope(mode):
    def program(scope, probe):
        a, c = leaves(2)
        with scope():
            x = a.sin()
            with mode():
                shift = (x * 2).softmax(0).add_(1)
            x = x + shift
        y = x * c
        del x, shift
        return finish(y, a, c)

    check(program)


def test_result_is_dropped_again_after_a_discarded_consumer():
    def program(scope, probe):
        a, c = leaves(2)
        with scope():
            x = probe.watch(a + c)
        logged = x.norm().item()
        y = x * c
        del x
        probe.expect_dropped()
        return finish(y, a, c), logged

    check(program)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Conv1d(6, 6, 3), nn.GroupNorm(2, 6), nn.SiLU(inplace=True), nn.MaxPool1d(2)),
        lambda: nn.Sequential(nn.InstanceNorm1d(6, track_running_stats=True), nn.Dropout1d(), nn.PReLU()),
        lambda: nn.Sequential(nn.utils.spectral_norm(nn.Linear(6, 6)), nn.LayerNorm(6), nn.AlphaDropout()),
        lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(6, 6)), nn.GLU(), nn.LogSigmoid()),
        lambda: nn.Sequential(nn.LazyLinear(6), nn.BatchNorm1d(6, momentum=None), nn.Hardswish()),
        lambda: nn.TransformerEncoderLayer(6, 2, 8),
        lambda: nn.LSTM(6, 6, 2, dropout=0.3),
        lambda: nn.GRU(6, 6),
    ],
)
def test_standard_layers(make):
    def program(scope, probe):
        layer, (x,), (c,) = make(), leaves(1, (3, 6, 6)), leaves(1, ())
        with scope():
            h = layer(x)
            h = probe.watch((h[0] if isinstance(h, tuple) else h) * 2)
        y = h * c
        del h
        probe.expect_dropped()
        return finish(y, x, c, layer)

    check(program)


def test_unrelated_backward_before_the_consumer():
    def program(scope, probe):
        a, b, c = leaves(3)
        with scope():
            x = probe.watch(a + 1)
        b.sin().sum().backward()
        y = x * c
        del x
        probe.expect_dropped()
        return finish(y, a, b, c)

    check(program)


def test_result_is_dropped_when_the_scope_ends_with_a_metric():
    def program(scope, probe):
        (w,), state = leaves(1), torch.randn(6, 6)
        with scope():
            h = probe.watch((w + state) * torch.rand(6))
            state, metric = h.detach().tanh(), h.detach().mean()
        y = h @ w
        del h
        probe.expect_dropped()
        return finish(y, w), state, metric

    check(program)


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
