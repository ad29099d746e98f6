"""What only a GPU can show: its generators, its autocast, its allocator, and that nothing waits for it."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import checkpoint_scope
from checkpoint_scope import gradient_checkpoint_scope
from tests.checkpoint_scope.oracle import check, finish, leaves

pytestmark = pytest.mark.requires_cuda


@pytest.mark.parametrize("explicit", [False, True])
def test_random_numbers(explicit):
    def program(scope, probe):
        a, c = (torch.randn(64, 64, device="cuda", requires_grad=True) for _ in range(2))
        generator = torch.Generator("cuda").manual_seed(3)
        with scope():
            noise = torch.randn(64, 64, device="cuda", generator=generator if explicit else None)
            x = probe.watch(F.dropout(a + noise + torch.rand_like(a), 0.5))
        y = F.dropout(x * c, 0.5)
        del x, noise
        probe.expect_dropped()
        return finish(y, a, c), generator.get_state()

    check(program)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_weight_noise_under_autocast(dtype):
    held = []

    def program(scope, probe):
        w, x = (torch.randn(rows, 1024, device="cuda", requires_grad=True) for rows in (1024, 1))
        before = torch.cuda.memory_allocated()
        with torch.autocast("cuda", dtype=dtype):
            with scope():
                noisy = (w + torch.randn_like(w)) / 1024
            y = F.linear(x, noisy)
        del noisy
        held.append((torch.cuda.memory_allocated() - before) / w.nbytes)
        return finish(y, w, x)

    check(program)
    assert held[1] < 0.02 < held[0]


def test_allocator_peak():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64)) for _ in range(12))).cuda()
    x = torch.randn(4096, 64, device="cuda")

    def peak():
        model(x).sum().backward()  # allocates gradients and workspaces
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        model(x).sum().backward()
        return torch.cuda.max_memory_allocated() - before

    plain = peak()
    checkpoint_scope.apply(model, ["?", "??"])
    assert peak() < 0.35 * plain


def test_later_runs_never_wait_for_the_device():
    (a,) = (leaf.cuda().detach().requires_grad_() for leaf in leaves(1))
    for step in range(5):
        with gradient_checkpoint_scope():
            picked = (a.detach()[a > 0].sum() + torch.ones(6).cuda()) * a  # these wait in forward, with or without us
        torch.cuda.set_sync_debug_mode("error" if step >= 2 else "default")
        try:
            with gradient_checkpoint_scope():
                x = F.dropout((a @ a).relu_(), 0.5) + torch.zeros_like(a)
            y = x.sin() + picked
            del x, picked
            y.sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert a.grad is not None


@pytest.mark.parametrize("make", [torch.zeros_like, torch.empty_like, torch.sin])
def test_a_triton_kernel_outside_any_function(make):
    pytest.importorskip("triton")
    from tests.checkpoint_scope.triton_kernel import double_into

    def train(scope):
        torch.manual_seed(0)
        weight = torch.randn(4096, device="cuda", requires_grad=True)
        for step in range(6):
            data = torch.randn(4096, device="cuda")
            torch.cuda.set_sync_debug_mode("error" if step >= 4 else "default")
            try:
                with scope():
                    scale = make(data)
                    double_into[(4,)](data, scale, 1024)
                    y = (weight * scale).sin()
                    del scale
                y.sum().backward()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return weight.grad

    assert torch.equal(train(gradient_checkpoint_scope), train(contextlib.nullcontext))


def test_a_step_can_be_captured_in_a_cuda_graph():
    a, stream, graph = (
        torch.randn(64, 64, device="cuda", requires_grad=True),
        torch.cuda.Stream(),
        torch.cuda.CUDAGraph(),
    )

    def gradient(scope):
        with scope():
            y = (a + 1).sin().cos()
        return torch.autograd.grad(y.sum(), a)[0]

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        gradient(gradient_checkpoint_scope)
    with torch.cuda.graph(graph, stream=stream):
        captured = gradient(gradient_checkpoint_scope)
    a.detach().normal_()
    graph.replay()
    assert torch.equal(captured, gradient(contextlib.nullcontext))


@pytest.mark.parametrize(
    ("convolve", "flags", "stored"),
    [
        (F.conv2d, {}, False),
        (F.conv2d, {"benchmark": True}, True),
        (F.conv_transpose2d, {}, True),
        (F.conv_transpose2d, {"deterministic": True}, False),
    ],
)
def test_convolution_that_cudnn_may_not_repeat_is_stored(convolve, flags, stored):
    x, kernel = (torch.randn(8, 8, size, size, device="cuda", requires_grad=True) for size in (16, 3))
    flags = {"enabled": True, "benchmark": False, "deterministic": False, **flags}
    with torch.backends.cudnn.flags(**flags), checkpoint_scope.report() as report, gradient_checkpoint_scope():
        convolve(x, kernel).sin()
    assert bool(report.scopes[0].stored) == stored
    assert bool(report.dropped) != stored


@pytest.mark.torch_skip("<2.4", reason="fused dropout is stored there")
def test_recomputed_dropout_leaves_the_dropout_of_an_rnn_alone():
    def program(scope, probe):
        rnn, a = nn.LSTM(8, 8, 2, dropout=0.5).cuda(), torch.randn(4, 2, 8, device="cuda", requires_grad=True)
        for _ in range(2):
            with scope():
                x = F.dropout(a, 0.5).sin()
            state = finish(rnn(x)[0], a)
        return state

    check(program)
