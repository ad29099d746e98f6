"""On an accelerator the figures are its allocator's, or there is an error. They are never silently too low."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.torch_test_utils.memory.helpers import N, T, next_line, profile, tensor
from torch_test_utils import (
    MeasurementError,
    MemoryCheckError,
    assert_no_growth,
    assert_same_with_less_memory,
    measure_memory,
    memory_budget,
    report_profile,
)


@pytest.fixture
def accelerator(torch_device):
    if torch_device.type in ("cpu", "mps"):
        pytest.skip("needs an accelerator with allocator statistics")
    return torch_device


def backward_with_callback(device, callback):
    """Run `callback` at the end of a backward pass: on backward's thread, and outside every op."""
    x = torch.ones((), device=device, requires_grad=True)
    x.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(callback))
    (x * 2).backward()


def test_allocations_and_frees_outside_any_op_count(torch_device):
    with measure_memory(device=torch_device) as m:
        for _ in range(3):
            tensor(device=torch_device)
        line = next_line()
        kept = torch.UntypedStorage(2 * T, device=torch_device)
    assert m.on(torch_device).levels == [0, T, 0, T, 0, T, 0, kept.nbytes()]
    assert [(a.op, a.location.line) for a in m.alive_at_end] == [(None, line)]


def test_memory_events_between_the_ops_of_backward_count(torch_device):
    older = [tensor(2, device=torch_device)]

    def callback():
        kept.append(torch.UntypedStorage(3 * T, device=torch_device))
        older.clear()  # as large as a tensor that is kept, with which it must not be confused
        dropped.clear()

    with measure_memory(device=torch_device) as m:
        kept, dropped = [tensor(2, device=torch_device)], [tensor(4, device=torch_device)]
        backward_with_callback(torch_device, callback)
    assert [a.size for a in m.alive_at_end] == [3 * T, 2 * T]


def test_report_profile_sees_frees_outside_ops_on_both_threads(torch_device):
    def report(leak):
        with profile() as prof:
            held = [tensor(device=torch_device), tensor(2, device=torch_device)]
            del held[0]
            backward_with_callback(torch_device, held.copy if leak else held.clear)
        report_profile(prof, device=torch_device)

    report(leak=False)
    with pytest.raises(MemoryCheckError, match=r"1 still alive at the end, 8\.00 KiB"):
        report(leak=True)


@pytest.mark.parametrize("rows", [64, 2100])  # with many rows, some blocks are larger than their tensors
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_the_figures_of_a_training_step_are_the_allocator_s(accelerator, rows, reentrant):
    # No matrix product, because the allocator's figures would include cuBLAS's workspaces.
    layers = [nn.Sequential(nn.LayerNorm(300), nn.GELU(), nn.Dropout()).to(accelerator) for _ in range(3)]
    optimizer = torch.optim.Adam(nn.ModuleList(layers).parameters())
    allocator = getattr(torch, accelerator.type)
    with measure_memory(device=accelerator) as m:
        before = allocator.memory_allocated()
        allocator.reset_peak_memory_stats()
        x = torch.randn(rows, 300, device=accelerator, requires_grad=True)
        for layer in layers:
            x = layer(x) if reentrant is None else checkpoint(layer, x, use_reentrant=reentrant)
        x.square().mean().backward()
        optimizer.step()
        del x
    assert (m.peak, m.retained) == (allocator.max_memory_allocated() - before, allocator.memory_allocated() - before)


def test_cached_blocks_of_earlier_code_do_not_change_the_figures(accelerator):
    def peak_after(earlier):
        getattr(torch, accelerator.type).empty_cache()
        torch.empty(earlier, dtype=torch.uint8, device=accelerator)
        with measure_memory(device=accelerator) as m:
            torch.empty(45 * 2**20, dtype=torch.uint8, device=accelerator)
        return m.peak

    assert peak_after(0) == peak_after(48 * 2**20)


def test_a_step_that_frees_all_it_makes_does_not_grow(torch_device):
    weight = torch.ones(N, device=torch_device, requires_grad=True)
    assert_no_growth(lambda: (weight * weight).exp().sum().backward(), device=torch_device)


def test_variants_that_draw_different_numbers_on_the_device_differ(accelerator):
    def step(draws):
        return [torch.rand(N, device=accelerator) for _ in range(draws)][0]  # noqa: RUF015

    with pytest.raises(MemoryCheckError, match=rf"^the RNG state of torch on {accelerator} differs[^\n]*$"):
        assert_same_with_less_memory(lambda: step(2), lambda: step(1), params=())


def test_what_another_thread_allocates_on_the_device_is_not_passed_over(accelerator):
    def block():
        tensor(device=accelerator), tensor()
        with ThreadPoolExecutor() as pool:
            pool.submit(tensor, 4, device=accelerator).result()

    with pytest.raises(MeasurementError, match=r"handed out 16\.00 KiB .* other threads"), memory_budget(peak=T):
        block()
    with measure_memory(device="cpu") as m:
        block()
    assert m.peak == T
    with pytest.raises(MeasurementError, match="did not see"):
        m.on(accelerator)


@pytest.mark.parametrize("statistics", [True, False])
def test_an_allocator_that_does_not_report_is_refused(stand_in, torch_device, statistics):
    def step():
        return tensor(device=torch_device).fill_(0), tensor().fill_(0)

    def check():
        refused = "memory on standin cannot be measured, because its allocator reports nothing"
        for device in (None, "standin", torch_device):
            with pytest.raises(MeasurementError, match=refused), memory_budget(peak=T, device=device):
                step()
        with pytest.raises(MeasurementError, match=refused):
            assert_no_growth(step)
        with profile() as prof:
            step()
        with pytest.raises(MeasurementError, match=refused):
            report_profile(prof)
        report_profile(prof, device="cpu")
        with measure_memory(device="cpu") as m:
            step()
        assert m.peak == T

    with stand_in.hidden_from_profiler():
        (check if statistics else stand_in.without_statistics()(check))()


def test_an_allocator_without_statistics_is_measured_whether_or_not_it_is_used(stand_in, torch_device):
    with stand_in.without_statistics():
        for device in ("cpu", torch_device):
            with measure_memory() as m:
                tensor(device=device)
            assert {name: usage.peak for name, usage in m.devices.items()} == {str(device): T}


def output_under(allocator_settings, program):
    """Run a program in a process of its own, because CUDA's allocator is chosen once."""
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_ALLOC_CONF")}
    environment["PYTORCH_CUDA_ALLOC_CONF"] = allocator_settings
    command = [sys.executable, "-c", "import torch; from torch_test_utils import *\n" + textwrap.dedent(program)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout.splitlines()


@pytest.mark.requires_cuda
def test_cuda_malloc_async_is_refused_and_the_cpu_can_still_be_measured():
    program = """
        for device in (None, "cuda", "cpu"):
            try:
                with measure_memory(device=device) as m:
                    torch.empty(2**20, device="cuda"), torch.empty(1000)
                print(m.peak)
            except MeasurementError as error:
                print(error)
        """
    *refusals, on_cpu = output_under("backend:cudaMallocAsync", program)
    assert [("cudaMallocAsync" in refusal) for refusal in refusals] == [True, True], refusals
    assert on_cpu == "4000"


@pytest.mark.requires_cuda
def test_with_expandable_segments_the_figures_are_the_allocator_s():
    program = """
        with measure_memory() as m:  # CUDA starts inside the block
            x = torch.randn(2100, 300, device="cuda", requires_grad=True)
            x.exp().sin().sum().backward()
        print(m.peak, m.retained)
        print(torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated())
        """
    measured, actual = output_under("expandable_segments:True", program)
    assert measured == actual
