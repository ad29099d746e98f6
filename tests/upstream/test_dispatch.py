"""Dispatch modes, and what the schemas of ops declare."""

import sys

import pytest
import torch

from tests.dynamo import require_dynamo
from tests.upstream.helpers import OpLog

aten = torch.ops.aten


@pytest.mark.upstream("pytorch/pytorch#71725")
def test_one_detach_reaches_a_mode_once():
    x = torch.ones(3, requires_grad=True)
    with OpLog() as log:
        x.detach()
    assert log.ops == [aten.detach.default], "ops seen"


@pytest.mark.upstream("pytorch/pytorch#190286")
def test_a_function_first_called_under_a_mode_is_compiled_later():
    require_dynamo()
    runs = []

    def backend(graph, example_inputs):
        return lambda *args: runs.append(graph) or graph(*args)

    compiled = torch.compile(lambda x: x.sin() + 1, backend=backend)
    x = torch.zeros(3)
    with OpLog():
        compiled(x)
    runs.clear()
    assert compiled(x).tolist() == [1, 1, 1]
    assert len(runs) == 1, "ran eagerly"


@pytest.mark.upstream("pytorch/pytorch#149290")
def test_as_subclass_works_under_a_mode():
    class Plain(torch.Tensor):
        pass

    x = torch.ones(3)
    with OpLog():
        y = x.as_subclass(Plain)
    assert (type(y), y.data_ptr()) == (Plain, x.data_ptr())


@pytest.mark.upstream("dispatch-mode-imports-dynamo")
@pytest.mark.isolated
def test_a_mode_does_not_import_dynamo():
    class OptedOut(OpLog):
        @classmethod
        def _should_skip_dynamo(cls):
            return False

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):  # torch wraps this for each class
            return func(*args, **(kwargs or {}))

    with OptedOut():
        torch.ones(3)
    assert "torch._dynamo" not in sys.modules, "opting out did not help"
    with OpLog():
        torch.ones(3)
    assert "torch._dynamo" not in sys.modules, "a plain mode imported dynamo"


def written_arguments(op):
    return [argument.name for argument in op._schema.arguments if argument.alias_info and argument.alias_info.is_write]


def test_random_ops_are_tagged():
    random = [aten.rand.default, aten.randn_like.default, aten.bernoulli_.float, aten.native_dropout.default]
    plain = [aten.add.Tensor, aten.empty.memory_format, aten.native_dropout_backward.default]
    assert [op for op in random + plain if torch.Tag.nondeterministic_seeded in op.tags] == random


def test_written_arguments_are_declared():
    ops = [aten.add_.Tensor, aten.add.out, aten._foreach_mul_.Scalar, aten.add.Tensor, aten.view.default]
    assert [written_arguments(op) for op in ops] == [["self"], ["out"], ["self"], [], []]


@pytest.mark.upstream("schemas-omit-writes-and-aliases")
@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        (aten.native_batch_norm.default, lambda x, mean, var: (x, None, None, mean, var, True, 0.5, 1e-5)),
        (aten.batch_norm_update_stats.default, lambda x, mean, var: (x, mean, var, 0.5)),
    ],
    ids=["native_batch_norm", "batch_norm_update_stats"],
)
def test_batch_norm_writes_its_running_statistics_undeclared(op, arguments):
    mean, var = torch.zeros(1), torch.ones(1)
    op(*arguments(torch.tensor([[2.0], [6.0]]), mean, var))
    assert (mean.item(), var.item()) == (2, 4.5)
    assert written_arguments(op) == []
    assert (mean._version, var._version) == (0, 0)


@pytest.mark.upstream("pytorch/pytorch#136784")
def test_rrelu_declares_that_it_writes_its_noise():
    assert written_arguments(aten.rrelu_with_noise.default) == ["noise"], "declared"


@pytest.mark.upstream("pytorch/pytorch#136784", case="version")
def test_rrelu_writes_its_noise_without_raising_its_version():
    noise = torch.zeros(3)
    aten.rrelu_with_noise.default(-torch.ones(3), noise, 0.25, 0.5, True)
    assert noise.min() >= 0.25
    assert noise._version == 0


@pytest.mark.upstream("schemas-omit-writes-and-aliases")
def test_unsafe_view_shares_memory_undeclared():
    x = torch.ones(4)
    assert aten._unsafe_view.default(x, [2, 2]).data_ptr() == x.data_ptr()
    assert aten._unsafe_view.default._schema.returns[0].alias_info is None
    assert aten.view.default._schema.returns[0].alias_info is not None
