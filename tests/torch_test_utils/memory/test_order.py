"""Figures and random draws do not depend on what ran before. CPU stand-ins play the parts of CUDA."""

import gc

import pytest
import torch

from tests.torch_test_utils.memory.helpers import T, tensor
from torch_test_utils import _torch_compat as compat
from torch_test_utils import assert_same_with_less_memory, measure_memory


class Cublas:
    """Allocates a workspace at the first product, and keeps it until it is told to let go."""

    def __init__(self):
        self.workspace = None
        self.log = []

    def product(self):
        if self.workspace is None:
            self.workspace = tensor(8)
        return tensor()

    def clear(self):
        self.workspace = None
        self.log.append("clear")


@pytest.fixture
def cublas(monkeypatch):
    cublas = Cublas()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: cublas.log.append("empty cache"))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", type("CUDAGraph", (), {}))
    monkeypatch.setattr(compat, "clear_cublas_workspaces", cublas.clear)
    return cublas


@pytest.mark.parametrize("earlier_products", [0, 1])
def test_a_workspace_is_charged_to_no_block(cublas, earlier_products):
    for _ in range(earlier_products):
        cublas.product()
    with measure_memory() as m:
        assert cublas.log == ["clear", "empty cache"]
        kept = cublas.product()
    assert (m.peak, m.retained) == (T, kept.nbytes)


def test_workspaces_are_left_alone_while_a_graph_may_use_them(cublas):
    graph = torch.cuda.CUDAGraph()
    with measure_memory() as m:
        cublas.product()
    assert (cublas.log, m.retained) == ([], 8 * T)
    del graph
    gc.collect(0)
    with measure_memory():
        assert cublas.workspace is None


def test_a_block_does_not_start_cuda(cublas, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    with measure_memory():
        tensor()
    assert cublas.log == []


@pytest.mark.requires_cuda
def test_the_first_product_on_a_gpu_measures_like_the_second():
    x = torch.ones(32, 32, device="cuda")
    compat.clear_cublas_workspaces()
    for _ in range(2):
        with measure_memory(device="cuda") as m:
            x @ x
        assert (m.peak, m.retained) == (x.nbytes, 0)


class CudnnDropout:
    """A generator with a second state that cannot be read. Setting the first makes the next draw seed the second."""

    def __init__(self):
        self.state, self.hidden = 0, 100  # as an earlier test has left it

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state, self.hidden = state, None

    def draw(self):
        self.hidden = self.state if self.hidden is None else self.hidden + 1
        return self.hidden


def test_both_variants_get_the_same_rnn_dropout():
    dropout = CudnnDropout()

    def step(size):
        return tensor(size).fill_(dropout.draw())[0].item()

    a, b = assert_same_with_less_memory(lambda: step(2), lambda: step(1), params=(), generators=[dropout], warmup=0)
    assert a.peak > b.peak


def test_the_marker_s_warm_up_fills_a_cache_unmeasured(pytester):
    pytester.makepyfile(
        """
        import functools, pytest, torch, unittest

        table = functools.cache(lambda key: torch.empty(1000))

        @pytest.mark.torch_memory(retained=0)
        def test_cold(): table("cold"), torch.empty(1)

        @pytest.mark.torch_memory(retained=0, warmup=1)
        def test_warm(): table("warm"), torch.empty(1)

        @pytest.mark.torch_memory(retained=0, warmup=True)
        def test_not_a_count(): pass

        class TestCase(unittest.TestCase):
            @pytest.mark.torch_memory(retained=0, warmup=1)
            def test_it(self): pass
        """
    )
    result = pytester.runpytest("-rA")
    result.assert_outcomes(passed=1, failed=1, errors=2)
    result.stdout.fnmatch_lines(["*warmup=True must be the number*", "*cannot repeat a unittest*", "PASSED *test_warm"])
