"""The Python objects that stand for autograd's nodes and for storages."""

import threading
import weakref

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef


@pytest.mark.upstream("inspected-nodes-are-freed-recursively")
@pytest.mark.isolated
def test_a_long_graph_whose_nodes_were_looked_at_can_be_freed():
    def build_and_free():
        x = torch.ones(1, requires_grad=True)
        for _ in range(20_000):
            x = x + 1
            x.grad_fn.metadata["seen"] = True
        del x
        freed.append(True)

    freed = []
    threading.stack_size(256 * 1024)
    thread = threading.Thread(target=build_and_free)
    thread.start()
    thread.join()
    assert freed


@pytest.mark.upstream("saved-integers-are-unsigned")
def test_a_node_shows_a_negative_dimension():
    assert torch.ones(2, 2, requires_grad=True).transpose(0, -1).grad_fn._saved_dim1 == -1, "saved dimension"


@pytest.mark.upstream("weak-reference-outlives-storage")
def test_a_weak_reference_dies_with_its_storage():
    x = torch.ones(3)
    in_cpp = StorageWeakRef(x.untyped_storage())
    dead = []
    with_callback = weakref.ref(x.untyped_storage(), dead.append)
    del x
    assert in_cpp.expired()
    assert len(dead) == 1, "no callback"
    assert with_callback() is None


@pytest.mark.upstream("hooks-replace-saved-objects")
def test_a_function_gets_back_the_object_that_the_unpack_hook_returned():
    class Saves(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x + 1

    weight = torch.nn.Parameter(torch.ones(1))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
        result = Saves.apply(weight)
    assert torch._C._FunctionBase.saved_tensors.__get__(result.grad_fn)[0] is weight, "another object"
