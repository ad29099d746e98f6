"""Recomputed tensors get the same random numbers, and every generator advances once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import checkpoint_scope
from checkpoint_scope import gradient_checkpoint_scope
from tests.checkpoint_scope.oracle import CountOps, check, finish, leaves


def test_dropout():
    """Masks repeat and later draws are unaffected. https://github.com/allenai/OLMo-core/pull/828"""

    def program(scope, probe):
        a, c = leaves(2)
        with scope():
            x = probe.watch(F.dropout(probe.watch(a.tanh(), "tanh"), 0.5))
        y = F.dropout(x * c, 0.5)
        del x
        probe.expect_dropped()
        return finish(y, a, c)

    check(program)


def test_explicit_generator():
    """Noise from a private torch.Generator repeats, and the generator advances once."""

    def program(scope, probe):
        a, c = leaves(2)
        generator = torch.Generator().manual_seed(3)
        with scope():
            x = a + torch.randn(6, 6, generator=generator)
        return finish(x * c, a, c), generator.get_state()

    check(program)


def test_rrelu_noise():
    """RReLU fills its noise tensor after autograd saved it. https://github.com/pytorch/pytorch/issues/193671"""

    def program(scope, probe):
        a, c = leaves(2)
        with scope():
            x = F.rrelu(a, training=True)
        return finish(x * c, a, c)

    check(program)


def test_other_thread_draws_and_runs_backward():
    """A thread draws mid-scope, another runs backward. https://github.com/pytorch/pytorch/issues/96764"""

    def program(scope, probe):
        a, c = leaves(2)
        with scope():
            x = F.dropout(a, 0.3)
            loader = threading.Thread(target=torch.rand, args=(5,))
            loader.start()
            loader.join()
            x = F.dropout(x, 0.3)
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(finish, x * c, a, c).result()

    check(program)


@pytest.fixture(params=["alone", "beside another thread"])
def threads(request):
    """With other threads about, ops draw from a private copy of the generator."""
    done = threading.Event()
    idle = threading.Thread(target=done.wait)
    if request.param != "alone":
        idle.start()
    yield
    done.set()
    if idle.is_alive():
        idle.join()


@pytest.mark.usefixtures("threads", "on_each_device")
@pytest.mark.parametrize(
    "draw",
    [
        lambda p: torch.rand(6, 6),
        lambda p: torch.randn(2, 6, 6, dtype=torch.float64),
        lambda p: torch.randn_like(p.t()),
        lambda p: torch.rand_like(p, dtype=torch.bfloat16),
        lambda p: torch.randint(3, 9, (6,)),
        lambda p: torch.randint_like(p, 9),
        lambda p: torch.randperm(6),
        lambda p: torch.bernoulli(p),
        lambda p: torch.poisson(p * 9),
        lambda p: torch.normal(p, p),
        lambda p: torch.multinomial(p, 6),
        lambda p: torch.empty(6, 6).exponential_(),
        lambda p: torch.native_dropout(p, 0.5, True)[0],
        lambda p: F.gumbel_softmax(p),
        lambda p: F.scaled_dot_product_attention(p[None], p[None], p[None], dropout_p=0.5),
    ],
)
def test_random_ops(draw):
    def program(scope, probe):
        (c,), p = leaves(1), torch.rand(6, 6)
        with scope():
            x = probe.watch(draw(p))
        y = x * c * torch.rand(6)
        del x
        probe.expect_dropped()
        return finish(y, c)

    check(program)


@pytest.mark.usefixtures("threads")
def test_reseeding_within_and_after_the_scope():
    def program(scope, probe):
        (c,), generator = leaves(1), torch.Generator().manual_seed(1)
        with scope():
            x = torch.rand(6) + torch.poisson(torch.ones(6), generator)
            torch.manual_seed(11)
            generator.manual_seed(12)
            with torch.random.fork_rng(devices=[]):
                x = x + torch.rand(6)
            x = probe.watch(x + torch.rand(6) + torch.empty(6).normal_(generator=generator))
        y = x * c
        del x
        probe.expect_dropped()
        torch.manual_seed(13)
        generator.manual_seed(14)
        return finish(y, c), generator.get_state()

    check(program)


@pytest.mark.usefixtures("threads")
def test_draw_by_another_thread_just_before_the_op():
    class DrawFirst(CountOps):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket is torch.ops.aten.rand and not self.counts["rand"]:
                pool.submit(torch.rand, 3).result()
            return super().__torch_dispatch__(func, types, args, kwargs)

    (c,) = leaves(1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with DrawFirst(), gradient_checkpoint_scope():
            x = torch.rand(6, 6)
    drawn, y = x.clone(), x * c
    del x
    y.sum().backward()
    assert torch.equal(c.grad, drawn)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("shape", "redraws"), [((64, 72), 0), ((65, 67), 1), ((6, 6), 1)])
def test_expensive_keeps_a_large_dropout_mask_as_bits(dtype, shape, redraws):
    seen = []

    def program(scope, probe):
        a = torch.randn(shape, dtype=dtype, requires_grad=True)
        with checkpoint_scope.report() as report:
            with scope():
                y = F.dropout(a.t(), 0.3).sin()
        with CountOps() as ops:
            state = finish(y, a)
        seen.append((ops.counts["bernoulli_"], report.pinned))
        return state

    check(program, keep="expensive")
    assert seen[1] == (redraws, 0 if redraws else shape[0] * shape[1] // 8)
