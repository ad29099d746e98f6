"""Implements the fused cell ops that `nn.LSTM` and `nn.GRU` call on accelerators. torch has no CPU kernels for them."""

import torch


def _with_bias(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = _with_bias(input_gates, input_bias) + _with_bias(hidden_gates, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    reset, update, candidate = _with_bias(input_gates, input_bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_candidate = _with_bias(hidden_gates, hidden_bias).chunk(3, 1)
    candidate = (candidate + (reset + hidden_reset).sigmoid() * hidden_candidate).tanh()
    return candidate + (update + hidden_update).sigmoid() * (hidden - candidate), hidden.new_empty(0)


# The last result of each cell is a workspace for torch's fused backward op. Ours is empty because that op never runs:
# these functions are registered for the Autograd key too, so autograd differentiates the ops inside them one by one.
_library = torch.library.Library("aten", "IMPL")
for _key in ("AutogradPrivateUse1", "PrivateUse1"):
    _library.impl("_thnn_fused_lstm_cell", _lstm_cell, _key)
    _library.impl("_thnn_fused_gru_cell", _gru_cell, _key)
