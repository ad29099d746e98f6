"""torch's own non-reentrant checkpoint."""

import gc

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.upstream.helpers import memory_of


@pytest.mark.upstream("pytorch/pytorch#161186")
def test_recomputed_outputs_of_a_final_custom_function_are_freed():
    memories = []

    class SinCos(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            outputs = x.sin(), x.cos()
            memories.extend(map(memory_of, outputs))
            ctx.save_for_backward(*outputs)
            return outputs

        @staticmethod
        def backward(ctx, grad_sin, grad_cos):
            sin, cos = ctx.saved_tensors
            return grad_sin * cos - grad_cos * sin

    x = torch.zeros(3, requires_grad=True)
    sum(checkpoint(SinCos.apply, x, use_reentrant=False)).sum().backward()
    gc.collect()
    assert [memory() is None for memory in memories] == [True] * 4, "still alive"


@pytest.mark.upstream("pytorch/pytorch#124788")
def test_the_recompute_has_the_default_device_of_the_forward():
    import torch._dynamo  # or else checkpoint imports it under the meta device, which fails

    devices = []

    def function(x):
        devices.append(torch.empty(1).device.type)
        return x.sin()

    x = torch.ones(3, requires_grad=True)
    with torch.device("meta"):
        y = checkpoint(function, x, use_reentrant=False)
    y.sum().backward()
    assert devices == ["meta", "meta"], "default devices"
