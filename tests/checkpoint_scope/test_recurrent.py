"""torch's recurrent layers and cells, whose kernels are fused or write through aliases with counters of their own."""

import pytest
import torch
from torch import nn

import checkpoint_scope
from tests.checkpoint_scope.oracle import check, finish, leaves

pytestmark = pytest.mark.usefixtures("on_each_device")

LAYERS = {
    "LSTM": lambda: nn.LSTM(16, 16),
    "deep bidirectional LSTM": lambda: nn.LSTM(16, 8, 2, bidirectional=True, batch_first=True),
    "LSTM with a projection": lambda: nn.LSTM(16, 32, proj_size=16),
    "GRU": lambda: nn.GRU(16, 16),
    "RNN": lambda: nn.RNN(16, 16),
    "LSTMCell": lambda: nn.LSTMCell(16, 16),
    "GRUCell": lambda: nn.GRUCell(16, 16),
    "RNNCell": lambda: nn.RNNCell(16, 16, nonlinearity="relu"),
}


def run(layer, sequence):
    if isinstance(layer, nn.RNNBase):
        return layer(sequence)[0]
    state = None
    for item in sequence:
        state = layer(item, state)
    return state[0] if isinstance(state, tuple) else state


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
def test_all_that_a_layer_saves_is_recomputed(make, torch_device):
    def program(scope, probe):
        layer, (x,) = make(), leaves(1, (5, 4, 16))
        with scope():
            y = run(layer, x).sin()
        torch.autograd.grad(y.sum(), x, retain_graph=True)
        return finish(y, x, layer)

    with checkpoint_scope.report() as report:
        check(program)
    (scope,) = report.scopes
    is_cudnn = torch_device.type == "cuda" and isinstance(make(), nn.RNNBase)
    assert is_cudnn or (scope.dropped and not scope.stored)


def test_layers_with_dropout_and_without_gradients():
    def program(scope, probe):
        layer, (x,) = nn.LSTM(16, 16, 2, dropout=0.5), leaves(1, (5, 4, 16))
        with scope():
            with torch.no_grad():
                target = layer(x)[0]
            y = layer(x)[0] * target
            del target
        return finish(y, x, layer)

    check(program)


def test_a_write_through_one_alias_of_several_after_the_scope():
    def program(scope, probe):
        a, c = leaves(2)
        with scope():
            first, second = (a + 1).unsafe_chunk(2)
            first.sigmoid_()
            second.mul_(2)
        second.mul_(3)
        y = first * c[:3] + second * c[3:]
        del first, second
        return finish(y, a, c)

    check(program)
