import pytest
import torch

from tests.torch_test_utils.memory.helpers import N, T, next_line, tensor
from torch_test_utils import MeasurementError, MemoryCheckError, memory_budget


def test_a_block_at_its_limits_passes(torch_device):
    with memory_budget(peak=3 * T, retained=T, device=torch_device) as m:
        kept = tensor(1, device=torch_device)
        tensor(2, device=torch_device)
    assert (m.peak, m.retained) == (3 * T, kept.nbytes)


def test_one_byte_more_fails_with_limit_actual_and_the_largest_lines_first():
    with pytest.raises(MemoryCheckError) as failure, memory_budget(peak=3 * T - 1, retained=T - 1):
        line = next_line()
        _ = torch.ones(N)
        torch.zeros(2 * N)
    pytest.LineMatcher(str(failure.value).splitlines()).fnmatch_lines(
        [
            "peak on cpu is over budget: limit 12.00 KiB (12,287 B), actual 12.00 KiB (12,288 B)",
            "Largest allocations alive at the peak:",
            f"*8.00 KiB  aten::zeros at *test_budget.py:{line + 1}",
            "* torch.zeros(2 [*] N)",
            f"*4.00 KiB  aten::ones at *test_budget.py:{line}",
            "* _ = torch.ones(N)",
            "retained on cpu is over budget: limit 4.00 KiB (4,095 B), actual 4.00 KiB (4,096 B)",
            "Largest allocations still alive at the end:",
            f"*4.00 KiB  aten::ones at *test_budget.py:{line}",
        ],
        consecutive=True,
    )


@pytest.mark.parametrize(
    ("size", "count"),
    [
        ("1KiB", 1024),
        ("1 kB", 1000),
        ("1kb", 1000),
        (" 1.5 kib ", 1536),
        ("0.001MB", 1000),
        ("2_000", 2000),
        ("2_000_ B", 2000),
        ("1000.5B", 1000),
        (1e3, 1000),
    ],
)
def test_sizes_as_people_write_them(size, count):
    with memory_budget(peak=size):
        torch.empty(count, dtype=torch.uint8)
    with pytest.raises(MemoryCheckError), memory_budget(peak=size):
        torch.empty(count + 1, dtype=torch.uint8)


@pytest.mark.parametrize(
    "size",
    ["", "MiB", "64M", "64 MiBs", "1,5 MiB", "-1MiB", "1.5", "5%", -1, 0.5, True, float("nan"), float("inf"), [1]],
)
def test_a_bad_size_is_refused_before_the_block_runs(size):
    with pytest.raises(ValueError, match=r"retained=.* is not a size.*'64MiB'"), memory_budget(retained=size):
        pytest.fail("the block ran")


def test_a_budget_needs_a_limit():
    with pytest.raises(ValueError, match="needs a limit"), memory_budget():
        tensor()


def test_a_block_in_which_torch_did_nothing_never_passes():
    with pytest.raises(MeasurementError, match="other threads") as failure, memory_budget(peak="1GiB"):
        bytearray(T)
    assert not isinstance(failure.value, AssertionError)


def test_ops_that_allocate_nothing_meet_a_budget_of_zero():
    x = torch.ones(N)
    with memory_budget(peak=0) as m:
        x.exp_()
    assert m.peak == 0


def test_a_budget_for_a_device_that_was_not_used_never_passes():
    with pytest.raises(MeasurementError, match=r"nothing was allocated on cuda.*: cpu"):
        with memory_budget(peak="1GiB", device="cuda"):
            tensor()


def test_the_blocks_own_error_comes_first():
    with pytest.raises(KeyError), memory_budget(peak=0):
        tensor()
        raise KeyError
