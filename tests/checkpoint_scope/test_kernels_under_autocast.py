"""Autocast reaches the ops that a kernel calls, in a scope as outside one."""

import pytest
import torch
import torch.nn.functional as F

from tests.checkpoint_scope.oracle import check, finish, leaves

library = torch.library.Library("checkpoint_scope_autocast_tests", "DEF")
library.define("square(Tensor x) -> Tensor")
library.impl("square", lambda x: x @ x, "CPU")
square = torch.ops.checkpoint_scope_autocast_tests.square

CALLS = {
    "bilinear": lambda x: F.bilinear(x, x, x.expand(6, 6, 6)),
    "affine_grid": lambda x: F.affine_grid(x.view(6, 2, 3), [6, 1, 2, 3], align_corners=False),
    "pinv": lambda x: torch.linalg.pinv(x.detach()),
    "pinv with a tolerance": lambda x: torch.linalg.pinv(x.detach(), rtol=1e-3),
    "pinverse, which has a rule": lambda x: torch.pinverse(x),
    "pinverse with a tolerance": lambda x: x.pinverse(1e-3),
    "cdist, which has a rule": lambda x: torch.cdist(x, x + 1, compute_mode="use_mm_for_euclid_dist"),
    "custom op": lambda x: square(x.detach()),
}
if hasattr(torch.linalg, "polar"):
    CALLS["polar"] = lambda x: torch.linalg.polar(x.detach())[0]


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("enabled", [True, False])
def test_same_result_as_without_the_scope(call, enabled):
    def program(scope, probe):
        (a,), (c,) = leaves(1), leaves(1, ())
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled), scope():
            x = call(a + 1)
        y = x * c
        del x
        return finish(y, a, c)

    check(program)


def test_trusted_custom_op_is_recomputed_under_the_autocast_of_forward():
    def program(scope, probe):
        (c,), data = leaves(1), torch.randn(6, 6)
        with torch.autocast("cpu", torch.bfloat16), scope():
            x = probe.watch(square(data))
            y = x * c
        del x
        probe.expect_dropped()
        return finish(y, c)

    check(program, through=square)
