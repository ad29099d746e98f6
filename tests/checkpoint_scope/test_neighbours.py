"""Torch's other features work with a scope: function transforms, tracing, DDP and special kinds of tensor."""

import copy
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from checkpoint_scope import gradient_checkpoint_scope
from tests.checkpoint_scope.oracle import (
    Square,
    check,
    finish,
    hooks_are_on,
    leaves,
)


def test_torch_func_after_scope():
    """torch.func.grad on other data works while a result lives. https://github.com/pytorch/pytorch/issues/146036"""

    def program(scope, probe):
        a, c = leaves(2)
        with scope():
            x = a + 1
        slope = torch.func.grad(lambda t: t.sin().sum())(torch.randn(6, 6))
        return finish(x * c + slope, a, c)

    check(program)


def test_per_sample_gradients():
    """vmap(grad) runs over a scoped model, saving or not. https://github.com/pytorch/pytorch/issues/122729"""

    def program(scope, probe):
        def loss(w, row):
            with scope():
                h = (w * row).tanh()
            return (h * h).sum()

        return torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))(torch.randn(6), torch.randn(3, 6))

    check(program)


def test_ddp_shared_and_unused(tmp_path, monkeypatch):
    """DDP with a reused layer and find_unused_parameters. https://github.com/pytorch/pytorch/issues/24005"""
    import torch.distributed as dist

    if not (dist.is_available() and dist.is_gloo_available() and os.path.exists("/sys/class/net/lo")):
        pytest.skip("needs gloo on Linux loopback")

    def program(scope, probe):
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.shared, self.idle = nn.Linear(6, 6), nn.Linear(6, 6)

            def forward(self, h):
                for _ in range(2):
                    with scope():
                        x = self.shared(h).tanh()
                    h = x * x
                return h

        net = nn.parallel.DistributedDataParallel(Net(), find_unused_parameters=True)
        return [copy.deepcopy(finish(net(torch.randn(2, 6)), net)) for _ in range(2)]

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        check(program)
    finally:
        dist.destroy_process_group()


def test_meta_device():
    """A shape-only dry run works. https://github.com/pytorch/pytorch/issues/133550"""

    def program(scope, probe):
        a = torch.empty(6, 6, device="meta", requires_grad=True)
        with scope():
            x = F.dropout(a.sin(), 0.5)
        (x * a).sum().backward()
        return tuple(a.grad.shape)

    check(program)


@pytest.mark.torch_xfail("<2.6", issue="pytorch/pytorch#149290", raises=RuntimeError)
def test_subclass_and_sparse():
    """Tensor subclasses and sparse tensors can be made in a scope."""

    class Tagged(torch.Tensor):
        pass

    def program(scope, probe):
        a, c = leaves(2)
        with scope():
            x = torch.sparse.mm(torch.eye(6).to_sparse() * 2, a)
            tagged = x.as_subclass(Tagged).sin()
        return finish(x * c + tagged.cos(), a, c)

    check(program)


def test_sparse_nested_and_quantized_tensors():
    def program(scope, probe):
        a, c = leaves(2)
        with scope():
            x = torch.sparse.mm(torch.eye(6).to_sparse().mul_(2), a)
            x = x + torch.quantize_per_tensor(a.detach(), 0.1, 0, torch.qint8).dequantize()
            x = x + (torch.nested.as_nested_tensor([a.sin(), a[:2]]) * 2).relu().unbind()[0]
        y = x * c
        del x
        return finish(y, a, c)

    check(program)


def test_torch_func_within_a_scope_and_in_backward():
    def program(scope, probe):
        def slope(tensor):
            return torch.func.grad(lambda t: t.sin().sum())(tensor.detach())

        (a,), seen = leaves(1), []
        with scope():
            x = probe.watch(a + torch.vmap(slope)(a))
        y = Square.apply(x, lambda saved: seen.append(slope(saved)))
        del x
        probe.expect_dropped()
        return finish(y, a), seen

    check(program)
    assert not hooks_are_on()


def test_kernels_that_pass_conjugate_views_to_other_ops():
    def program(scope, probe):
        (c,), data = leaves(1), torch.randn(6, 6, dtype=torch.complex64)
        with scope():
            y = torch.linalg.pinv(data).abs() * c
        return finish(y, c)

    check(program)


def test_traced_graph_works_on_other_data():
    def slope(a):
        with gradient_checkpoint_scope():
            y = (a + 1).sin()
        return torch.autograd.grad(y.sum(), a)[0]

    example, other = leaves(2)
    assert torch.equal(make_fx(slope)(example)(other), (other + 1).cos())
