"""Under inference_mode within a scope, torch hands over composite ops whole instead of the ops that they call."""

import pytest
import torch

from tests.checkpoint_scope.oracle import check, leaves

VIEWS = {
    "flatten": lambda t: t.flatten(),
    "reshape": lambda t: t.reshape(4, 9),
    "narrow": lambda t: t.narrow(0, 1, 2),
    "chunk": lambda t: t.chunk(2)[1],
    "mT": lambda t: t.mT,
    "contiguous": lambda t: t.contiguous(),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_stays_tied_to_its_base(view):
    def program(scope, probe):
        (a,) = leaves(1)
        with scope(), torch.inference_mode():
            x = VIEWS[view](a)
            x.add_(1)
        return x.detach(), x.requires_grad, x._base is a, a._version

    check(program)


@pytest.mark.parametrize("write", ["square_", "absolute_", "negative_"])
def test_a_write_advances_the_version(write):
    def program(scope, probe):
        a = torch.randn(6, 6)
        with scope(), torch.inference_mode():
            getattr(a, write)()
        return a, a._version

    check(program)


@pytest.mark.parametrize("op", [torch.linalg.vecdot, lambda a, b: torch.cov(a * b)], ids=["vecdot", "cov"])
def test_conjugates_taken_within_an_op_count(op):
    def program(scope, probe):
        a, b = torch.randn(2, 6, 6, dtype=torch.complex64)
        with scope(), torch.inference_mode():
            return op(a, b)

    check(program)


@pytest.mark.parametrize(
    "op",
    [
        pytest.param(lambda a: torch.einsum("ij,kj->ik", a, a), id="einsum"),
        pytest.param(lambda a: torch.linalg.matrix_power(a, 3), id="matrix_power"),
        pytest.param(lambda a: torch.nn.functional.linear(a, a, a[0]), id="linear"),
        pytest.param(lambda a: torch.linalg.tensorinv(a, ind=1), id="kept in fp32"),
        pytest.param(lambda a: torch.nn.functional.dropout(a), id="dropout"),
    ],
)
@pytest.mark.parametrize("enabled", [True, False])
def test_autocast_reaches_the_ops_within_an_op(op, enabled, torch_device):
    def program(scope, probe):
        a = torch.randn(6, 6, device=torch_device)
        with scope(), torch.autocast(torch_device.type, dtype=torch.bfloat16, enabled=enabled), torch.inference_mode():
            return op(a)

    check(program)
