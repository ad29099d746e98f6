"""A scope calls common ops through torch's faster functions, which must run the very same ops."""

import contextlib

import torch
import torch.nn.functional as F
from torch import nn

from checkpoint_scope import gradient_checkpoint_scope
from checkpoint_scope._torch.bindings import BINDINGS
from tests.checkpoint_scope.oracle import CountOps, check, finish, leaves


class ListOps(CountOps):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[(str(func), *(each for each in [*args, *(kwargs or {}).values()] if type(each) in (int, str)))] += 1
        return func(*args, **(kwargs or {}))


def with_every_bound_op(x, norm):
    y = torch.stack([x.t(), torch.cat([x[0][None], x[1:]])]).permute(0, 2, 1).transpose(0, 1).contiguous() @ x
    y = torch.baddbmm(y, y @ y.mT, y, alpha=2).view(12, 6).sub(1, alpha=2).div(3).neg().tanh()
    y = F.linear(y, x, x[0]).sigmoid().pow(2).add(1).sqrt().rsqrt().exp().sin().cos().relu() * x.mean(0)
    y = F.silu(F.gelu(F.layer_norm(y, (6,)), approximate="tanh")).add_(x[0], alpha=3).mul_(2).relu_()
    y = norm(F.conv2d(y.expand(2, 1, 12, 6), x[None, None, :3, :3], padding=1)).softmax(-1).unsqueeze(0)[0]
    return F.scaled_dot_product_attention(y, y, y, is_causal=True, scale=0.5)


def test_another_mode_sees_the_same_calls_as_without_a_scope():
    seen, (x,) = [], leaves(1)
    for scope in (contextlib.nullcontext, gradient_checkpoint_scope):
        norm = nn.BatchNorm2d(1)
        with ListOps() as ops, scope():
            with_every_bound_op(x, norm)
        seen.append({call: count for call, count in ops.counts.items() if call[0] in BINDINGS})
    assert {name for name, *_ in seen[0]} == set(BINDINGS)
    assert seen[1] == seen[0]


def test_the_results_and_gradients_are_the_same():
    def program(scope, probe):
        (x,), norm = leaves(1), nn.BatchNorm2d(1)
        with scope():
            y = with_every_bound_op(x, norm)
        return finish(y, x, norm)

    check(program)
