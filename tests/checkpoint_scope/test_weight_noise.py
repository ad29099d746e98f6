"""The motivating case: an nn.Linear whose weight gets fresh noise in every step."""

import contextlib
import copy

import torch
import torch.nn.functional as F
from torch import nn

from checkpoint_scope import gradient_checkpoint_scope
from torch_test_utils import assert_same_with_less_memory, measure_memory, report_profile

WIDTH = 256
WEIGHT_BYTES = WIDTH * WIDTH * 4


class NoisyLinear(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x, scope):
        with scope():
            noisy = self.weight + torch.randn_like(self.weight)
        return F.linear(x, noisy, self.bias)


def test_training_gives_bit_identical_parameters(torch_device):
    def train(layer, scope):
        torch.manual_seed(0)
        optimizer = torch.optim.Adam(layer.parameters())
        for _ in range(5):
            x = torch.randn(2, WIDTH, device=torch_device)
            layer(layer(x, scope).tanh(), scope).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return layer

    start = NoisyLinear().to(torch_device)
    plain, scoped = (train(copy.deepcopy(start), s) for s in (contextlib.nullcontext, gradient_checkpoint_scope))
    assert not torch.equal(plain.weight, start.weight)
    assert torch.equal(scoped.weight, plain.weight)
    assert torch.equal(scoped.bias, plain.bias)


def test_noisy_weight_is_freed_in_forward_and_made_again_in_backward():
    layer, x = NoisyLinear().requires_grad_(False), torch.randn(1, WIDTH, requires_grad=True)
    with torch.autograd.profiler.profile(
        use_kineto=True, profile_memory=True, with_stack=True, record_shapes=True
    ) as profile:
        layer(x, gradient_checkpoint_scope).sum().backward()
    made, freed = ("alloc", {"size": WEIGHT_BYTES}), ("dealloc", {"size": -WEIGHT_BYTES})
    noise_then_sum = [made, ("alloc", {"size": WEIGHT_BYTES, "name": "*aten::add"}), freed]
    forward = [*noise_then_sum, ("torchop", {"name": "aten::linear"}), freed]
    backward = [("torchop", {"name": "AddmmBackward0"}), *noise_then_sum, freed]
    report_profile(profile, forward + backward, size_threshold=WEIGHT_BYTES // 4, allow_remaining_allocs=True)


def test_a_deep_stack_peaks_lower(torch_device):
    layer, x = NoisyLinear().to(torch_device), torch.randn(2, WIDTH, device=torch_device, requires_grad=True)

    def step(scope):
        h = x
        for _ in range(12):
            h = layer(h, scope).tanh()
        h.sum().backward()
        return h.detach()

    assert_same_with_less_memory(
        lambda: step(contextlib.nullcontext), lambda: step(gradient_checkpoint_scope), params=layer, fraction=0.4
    )


def test_under_autocast_less_than_two_percent_of_the_weight_is_held():
    layer, x = NoisyLinear(), torch.randn(1, WIDTH, requires_grad=True)

    def held(scope):
        with measure_memory() as memory, torch.autocast("cpu", dtype=torch.bfloat16):
            y = layer(x, scope)
        assert y.requires_grad
        return memory.retained

    generator_state = torch.get_rng_state().nbytes
    assert held(contextlib.nullcontext) > WEIGHT_BYTES / 2
    assert held(gradient_checkpoint_scope) - generator_state < 0.02 * WEIGHT_BYTES
