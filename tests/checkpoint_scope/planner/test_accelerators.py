"""The budget holds on an accelerator, by the allocator's own count."""

import os
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn

from checkpoint_scope import fit
from tests.checkpoint_scope.planner import jobs


@pytest.fixture
def backend(torch_device):
    if torch_device.type == "cpu":
        pytest.skip("needs an accelerator")
    return getattr(torch, torch_device.type)


def allocated_by(backend, step):
    backend.reset_peak_memory_stats()
    before = backend.memory_allocated()
    step()
    return backend.max_memory_allocated() - before


def wide_job(rows, device):
    def layer():
        return nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))

    job = jobs.job(jobs.stack(layer), shape=(rows, 32), device=device)
    job.step()
    return job


@pytest.mark.parametrize("rows", [256, 4100, 8420, 9000])
def test_the_floor_holds_whatever_blocks_the_allocator_has_cached(backend, torch_device, rows):
    job = wide_job(rows, torch_device)
    plain, floor = allocated_by(backend, job.step), job.floor()
    assert floor < 0.8 * plain
    for excess in (0, 400_000, 1_040_000):
        # Leave free blocks that are too large by this much, between blocks that stay in use.
        backend.empty_cache()
        sizes = [size + excess for size in (rows * 128, rows * 512) for _ in range(12)]
        pairs = [[torch.empty(n, dtype=torch.uint8, device=torch_device) for n in (size, 3 << 19)] for size in sizes]
        for pair in pairs:
            del pair[0]
        with fit(job.model, job.step, peak=floor) as plan:
            assert allocated_by(backend, job.step) <= plan.peak <= floor
        del pairs


def test_an_allocator_that_the_profiler_cannot_see_is_refused(stand_in, torch_device):
    job = wide_job(256, torch_device)
    with stand_in.hidden_from_profiler(), pytest.raises(RuntimeError, match="allocator .* reports nothing.*Plan.load"):
        fit(job.model, job.step, peak="1GiB")


def test_an_allocator_without_statistics(stand_in, torch_device):
    job = wide_job(256, torch_device)
    with stand_in.without_statistics():
        plan = jobs.at_floor(job)
    assert stand_in.peak_of(job.step) == plan.peak


def test_what_another_thread_allocates_counts(backend, torch_device):
    job = wide_job(256, torch_device)

    def step():
        held = []
        thread = threading.Thread(target=lambda: held.append(torch.empty(200_000, device=torch_device)))
        thread.start(), thread.join()
        job.step()

    error = jobs.refusal(job.model, step)
    assert "profiler did not report" in next(iter(error.occupants))
    fit(job.model, step, peak=error.floor)
    assert allocated_by(backend, step) <= error.floor


def test_with_another_profiler_on(backend, torch_device):
    job = wide_job(4100, torch_device)
    with torch.autograd.profiler.profile():
        plan = jobs.at_floor(job)
    assert allocated_by(backend, job.step) <= plan.budget


SCRIPT = """
import torch
from tests.checkpoint_scope.planner import jobs, test_accelerators as tests
job = tests.wide_job(9000, "cuda")
plan = jobs.at_floor(job)
print(round(tests.allocated_by(torch.cuda, job.step) / plan.peak, 2))
"""


@pytest.mark.requires_cuda
@pytest.mark.parametrize(
    ("setting", "printed"), [("expandable_segments:True", "1.0\n"), ("backend:cudaMallocAsync", "reports nothing")]
)
def test_cudas_other_allocators(setting, printed):
    variables = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": setting}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=variables, capture_output=True, text=True)
    assert printed in done.stdout + done.stderr
