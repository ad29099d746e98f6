"""`torch.utils`, and what has been taken out of it."""

import importlib.util
import weakref
from pathlib import Path

import pytest
import torch
import torch.utils.backend_registration
from torch.utils.throughput_benchmark import ThroughputBenchmark

from tests.upstream.helpers import memory_of


@pytest.mark.upstream("pytorch/pytorch#111747")
def test_swap_tensors_exchanges_the_contents_of_two_objects():
    a, b = torch.zeros(2), torch.nn.Parameter(torch.ones(3))
    torch.utils.swap_tensors(a, b)
    assert (type(a), a.tolist(), type(b), b.tolist()) == (torch.nn.Parameter, [1, 1, 1], torch.Tensor, [0, 0])


@pytest.mark.upstream("pytorch/pytorch#127313")
def test_a_leaf_in_a_graph_can_be_swapped_and_then_refuses_backward():
    leaf = torch.zeros(2, requires_grad=True)
    loss = leaf.sum()  # its AccumulateGrad node holds the leaf
    torch.utils.swap_tensors(leaf, torch.ones(2))
    assert leaf.tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="poisoned by swap_tensors"):
        loss.backward()


@pytest.mark.upstream("pytorch/pytorch#111747")
def test_a_weak_reference_blocks_a_swap_if_it_is_to_the_tensor_but_not_to_the_storage():
    a, b = torch.zeros(2), torch.ones(2)
    memory = memory_of(a)
    torch.utils.swap_tensors(a, b)
    assert memory() is b.untyped_storage()
    reference = weakref.ref(a)
    with pytest.raises(RuntimeError, match="weakref"):
        torch.utils.swap_tensors(reference(), b)


def test_a_weak_reference_to_a_storage_follows_the_memory():
    x = torch.ones(4)
    memory, alias = memory_of(x), x.detach()[1:]
    del x
    assert memory() is alias.untyped_storage()
    del alias
    assert memory() is None


@pytest.mark.upstream("pytorch/pytorch#105142")
def test_the_minidump_functions_are_gone():
    assert [name for name in dir(torch.utils) if "minidump" in name] == []
    assert importlib.util.find_spec("torch.utils._crash_handler") is None


@pytest.mark.isolated  # the backend can be renamed once in a process
@pytest.mark.upstream("pytorch/pytorch#86992")
@pytest.mark.upstream("pytorch/pytorch#98066")
def test_the_spare_backend_can_be_renamed_once_and_given_methods():
    torch.utils.rename_privateuse1_backend("abacus")
    assert str(torch.device("abacus", 1)) == "abacus:1"
    with pytest.raises(RuntimeError, match="already been set"):
        torch.utils.rename_privateuse1_backend("slide_rule")

    assert not hasattr(torch.Tensor, "is_abacus")
    torch.utils.generate_methods_for_privateuse1_backend()
    assert torch.ones(1).is_abacus is False
    assert callable(torch.Tensor.abacus) and callable(torch.nn.Module.abacus)
    with pytest.raises(RuntimeError, match="already been registered"):
        torch.utils.generate_methods_for_privateuse1_backend()


@pytest.mark.upstream("pytorch/pytorch#20766")
def test_throughput_benchmark_runs_a_module():
    layer, x = torch.nn.Linear(2, 2), torch.ones(1, 2)
    benchmark = ThroughputBenchmark(layer)
    benchmark.add_input(x)
    torch.testing.assert_close(benchmark.run_once(x), layer(x))
    stats = benchmark.benchmark(num_calling_threads=2, num_warmup_iters=1, num_iters=10)
    assert stats.num_iters == 10
    assert stats.latency_avg_ms > 0


@pytest.mark.upstream("pytorch/pytorch#20766")
def test_the_cmake_prefix_path_leads_to_the_package_configuration():
    assert (Path(torch.utils.cmake_prefix_path) / "Torch" / "TorchConfig.cmake").is_file()


@pytest.mark.upstream("pytorch/pytorch#50458")
def test_the_python_side_of_deploy_can_be_imported():
    assert callable(importlib.import_module("torch._deploy")._load_storages)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.upstream("script-misses-lazy-annotations")
def test_a_module_can_be_scripted():
    layer, x = torch.nn.Linear(2, 2), torch.ones(2)
    torch.testing.assert_close(torch.jit.script(layer)(x), layer(x))
