"""Living with other hooks, modes, transforms and kinds of tensor."""

import copy
import functools
import io
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from checkpoint_scope import gradient_checkpoint_scope
from tests.checkpoint_scope.oracle import (
    CountOps,
    Square,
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


def make_result():
    with gradient_checkpoint_scope():
        return leaves(1)[0].exp()


def test_hooks_go_with_the_last_result():
    first, second = make_result(), make_result()
    del first
    assert hooks_are_on()
    del second
    assert not hooks_are_on()


def test_hooks_go_from_under_those_entered_later():
    seen, x = [], make_result()
    with saved_tensors_hooks(lambda t: seen.append("theirs"), lambda t: t):
        del x
        leaves(1)[0].sin()
    assert seen == ["theirs"]
    assert not hooks_are_on()


def test_enclosing_hooks_get_their_slot_back_and_leave_nothing():
    seen = []
    with saved_tensors_hooks(lambda t: seen.append("outer"), lambda t: t):
        with saved_tensors_hooks(lambda t: None, lambda t: t):
            survivor = make_result()
        leaves(1)[0].sin()
        del survivor
        leaves(1)[0].sin()
    assert seen == ["outer", "outer"]
    assert not hooks_are_on()


def test_hooks_go_when_backward_ends_even_if_a_result_lives_on():
    x = make_result()
    x.sum().backward()
    assert not hooks_are_on()
    assert torch.equal(torch.func.grad(torch.sum)(x.detach()), torch.ones(6, 6))


def test_hooks_go_after_backward_in_another_thread():
    x = make_result()
    worker = threading.Thread(target=x.sum().backward)
    worker.start()
    worker.join()
    del x
    assert not hooks_are_on()


def test_result_outlives_its_thread():
    with ThreadPoolExecutor(1) as pool:
        x = pool.submit(make_result).result()
    assert not hooks_are_on()
    (slope,) = torch.autograd.grad(x.square().sum(), x)
    assert torch.equal(slope, 2 * x)


def test_scopes_closed_out_of_order():
    first, second, ops = gradient_checkpoint_scope(), gradient_checkpoint_scope(), CountOps()
    first.__enter__()
    second.__enter__()
    with ops:
        first.__exit__(None, None, None)
        second.__exit__(None, None, None)
        torch.ones(1)
    assert ops.counts["ones"] == 1
    assert not modes_are_on()
    assert not hooks_are_on()


def test_results_are_plain_tensors():
    x, file = make_result(), io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    assert type(x) is torch.Tensor
    assert vars(x) == {}
    assert not weakref.getweakrefs(x)
    assert torch.equal(torch.load(file, weights_only=True), x)
    assert torch.equal(copy.deepcopy(x.detach()), x)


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


def test_first_use_does_not_import_dynamo():
    program = """
import sys, torch, checkpoint_scope
layer = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout(), torch.nn.Tanh())
checkpoint_scope.apply(layer, torch.nn.Sequential, keep="expensive")
with checkpoint_scope.report():
    layer(torch.ones(2)).square().sum().backward()
survivor = layer(torch.ones(2))  # the hooks are still on at exit
print("torch._dynamo" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["False"]
    assert "Traceback" not in done.stderr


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
