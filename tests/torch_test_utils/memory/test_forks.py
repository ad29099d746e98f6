"""A process that is forked in a measured block runs as if nothing were being measured."""

import gc
import multiprocessing
import sys

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from tests.torch_test_utils.memory.helpers import T, tensor
from torch_test_utils import measure_memory

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forking a process with torch is safe only on Linux"),
    pytest.mark.filterwarnings("ignore:.*use of fork"),
]


def settings(batch=None):
    return type(sys.gettrace()).__name__, gc.isenabled()


def test_a_data_loader_s_worker_has_no_tracer_and_a_working_collector():
    loader = DataLoader([0], num_workers=1, collate_fn=settings, multiprocessing_context="fork")
    unmeasured = list(loader)
    with measure_memory() as m:
        assert list(loader) == unmeasured != [settings()]
        kept = tensor(4)
    assert kept.nbytes <= m.retained < 5 * T


def grown_by_many_ops():
    x, process = torch.ones(1), psutil.Process()
    x.neg_()  # pages the kernel in
    before = process.memory_info().rss
    for _ in range(100_000):
        x.neg_()
    return process.memory_info().rss - before


def test_a_fork_does_not_pile_up_records_of_its_ops():
    with measure_memory(), multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(grown_by_many_ops) < 4 * 2**20
