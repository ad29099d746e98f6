"""A dispatch mode that only passes each op on should change nothing."""

import contextlib

import pytest
import torch

from tests.dynamo import require_dynamo
from tests.upstream.helpers import OpLog


@pytest.mark.upstream("mode-ignores-conjugate-views")
def test_a_kernel_can_use_conjugate_views():
    x = torch.tensor([[1 + 2j, 3j], [2 - 1j, 1]])
    with OpLog():
        inverse = torch.linalg.pinv(x)
    assert torch.allclose(inverse, torch.linalg.pinv(x)), "another inverse"


@pytest.mark.upstream("mode-hides-autocast-from-kernels")
def test_autocast_reaches_the_ops_that_a_kernel_calls():
    x = torch.tensor([[1.0, 3.0], [2.0, 1.0]])
    with torch.autocast("cpu", torch.bfloat16):
        plain = torch.linalg.pinv(x)
        with OpLog():
            under_mode = torch.linalg.pinv(x)
    assert under_mode.dtype == plain.dtype, "another dtype"


@pytest.mark.upstream("mode-chooses-other-kernels")
def test_singular_values_are_computed_without_the_vectors():
    x = torch.randn(30, 30, generator=torch.Generator().manual_seed(0))
    with OpLog():
        values = torch.linalg.svdvals(x)
    assert torch.equal(values, torch.linalg.svdvals(x)), "other last bits"


@pytest.mark.upstream("mode-promotes-linear")
def test_linear_keeps_the_dtype_of_its_input():
    arguments = torch.ones(4).bfloat16()[::2], torch.ones(2, 2).bfloat16(), torch.ones(2)
    with OpLog():
        under_mode = torch.nn.functional.linear(*arguments)
    assert under_mode.dtype == torch.nn.functional.linear(*arguments).dtype, "another dtype"


@pytest.mark.upstream("mode-skips-foreach-versions")
def test_a_foreach_op_advances_versions():
    x = torch.ones(3)
    with OpLog():
        torch._foreach_mul_([x], 2)
    assert x._version == 1, "version not advanced"


@pytest.mark.upstream("mode-changes-composite-ops-in-inference")
def test_a_composite_op_gives_a_view_under_inference_mode():
    x = torch.ones(2, 3)
    with OpLog(), torch.inference_mode():
        x.flatten().add_(1)
    assert x._version == 1, "version not advanced"


@pytest.mark.upstream("mode-detaches-written-view")
def test_a_mode_can_read_the_node_of_a_written_view():
    nodes = []

    class ReadNode(OpLog):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            nodes.append(args[0].grad_fn)
            return func(*args, **(kwargs or {}))

    view = torch.view_as_real(torch.ones(2, dtype=torch.complex64, requires_grad=True) * 2)
    view.detach().mul_(2)
    with torch.no_grad(), ReadNode(), contextlib.suppress(RuntimeError):  # some versions fail an internal assertion
        view.neg()
    assert nodes and nodes[0] is not None, "the view lost its base"


@pytest.mark.upstream("mode-refuses-higher-order-ops")
def test_a_mode_can_pass_a_higher_order_op_on():
    class PassOn(OpLog):
        supports_higher_order_operators = True

    with PassOn():
        assert torch.ops.higher_order.cond(True, torch.sin, torch.cos, (torch.zeros(1),)).item() == 0


@pytest.mark.upstream("guards-fail-under-a-mode")
def test_a_function_is_compiled_once_under_a_mode_that_lets_it_compile():
    require_dynamo()

    class LetCompile(OpLog):
        @classmethod
        def ignore_compile_internals(cls):
            return True

    graphs = []
    compiled = torch.compile(lambda x: x.sin() + 1, backend=lambda graph, inputs: graphs.append(graph) or graph)
    x = torch.zeros(3)
    mode = LetCompile()  # torch 2.4 crashes if only its stack refers to the mode
    torch._C._push_on_torch_dispatch_stack(mode)  # `with` would switch dynamo off on some versions
    try:
        for _ in range(3):
            compiled(x)
    finally:
        torch._C._pop_torch_dispatch_stack(None)
    assert len(graphs) == 1, "compilations"
