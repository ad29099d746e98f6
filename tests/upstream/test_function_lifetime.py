"""How long a custom Function's node, its context and its saved tensors live."""

import gc
import weakref

import pytest
import torch

from tests.upstream.helpers import memory_of


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, contexts=None):
        ctx.contexts = contexts
        y = x.exp()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        if ctx.contexts is not None:
            ctx.contexts.append(ctx)
        return grad * ctx.saved_tensors[0], None


@pytest.mark.upstream("pytorch/pytorch#22983", case="metadata")
def test_a_node_keeps_its_metadata_after_its_output_is_deleted():
    y = Exp.apply(torch.zeros(3, requires_grad=True))
    node = y.grad_fn
    node.metadata["note"] = "kept"
    del y
    assert node.metadata == {"note": "kept"}


@pytest.mark.upstream("pytorch/pytorch#22983", case="saved-tensors")
def test_a_stashed_context_keeps_its_saved_tensors_after_its_output_is_deleted():
    contexts = []
    y = Exp.apply(torch.zeros(3, requires_grad=True), contexts)
    y.sum().backward(retain_graph=True)
    del y
    assert contexts.pop().saved_tensors[0].tolist() == [1, 1, 1]


@pytest.mark.upstream("pytorch/pytorch#22983")
def test_a_destructor_on_the_context_may_collect_garbage():
    collections = []

    class Collector:
        def __del__(self):
            collections.append(gc.collect(0))

    for _ in range(10):
        y = Exp.apply(torch.zeros(3, requires_grad=True))
        y.grad_fn.collector = Collector()
        y.sum().backward()
        del y
    # Once over the oldest generation too, which takes a while with torch loaded.
    y = Exp.apply(torch.zeros(3, requires_grad=True))
    y.grad_fn.collector = Collector()
    weakref.finalize(y.grad_fn.collector, lambda: collections.append(gc.collect()))
    del y
    assert len(collections) == 12


@pytest.mark.upstream("pytorch/pytorch#22983")
def test_the_gradient_of_a_gradient_can_be_taken_again_and_again():
    x = torch.tensor([0.5], requires_grad=True)
    for _ in range(3):
        derivative = Exp.apply(2 * x)
        for order in range(1, 5):
            (derivative,) = torch.autograd.grad(derivative, x, create_graph=True)
            torch.testing.assert_close(derivative, 2**order * torch.ones(1).exp())


@pytest.mark.upstream("pytorch/pytorch#22983")
def test_a_saved_output_lives_exactly_as_long_as_the_graph_needs_it():
    x = torch.zeros(3, requires_grad=True)
    y = Exp.apply(x)
    memory, loss = memory_of(y), y.sum()
    del y
    gc.collect()
    assert memory() is not None
    loss.backward()
    assert x.grad.tolist() == [1, 1, 1]
    assert memory() is None


@pytest.mark.upstream("pytorch/pytorch#22983")
@pytest.mark.filterwarnings("ignore:.*should not be instantiated")
def test_a_function_with_instance_methods_is_refused():
    class Legacy(torch.autograd.Function):
        def forward(self, x):
            return x

        def backward(self, grad):
            return grad

    with pytest.raises(RuntimeError, match="Legacy autograd function"):
        Legacy()(torch.ones(3, requires_grad=True))


@pytest.mark.upstream("pytorch/pytorch#16532")
@pytest.mark.requires_gpus(2)
@pytest.mark.skip_on_rocm
def test_a_gradient_penalty_through_data_parallel_reaches_the_weights():
    layer = torch.nn.Linear(3, 1, bias=False).cuda(0)

    def penalty(model):  # its locals are gone by the time of backward
        x = torch.ones(4, 3, device="cuda:0", requires_grad=True)
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slope.square().sum()

    penalty(torch.nn.DataParallel(layer, device_ids=[0, 1])).backward()
    torch.testing.assert_close(layer.weight.grad, 8 * layer.weight.detach())


def test_forward_mode_is_off_inside_a_custom_forward_but_not_under_no_grad():
    seen = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append((torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()))
            return x.clone()

    Probe.apply(torch.ones(3, requires_grad=True))
    with torch.no_grad():
        seen.append((torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()))
    assert seen == [(False, False), (False, True)]
