"""report(): its figures, its reasons and its table."""

import json

import pytest
import torch
from torch import nn

import checkpoint_scope
from checkpoint_scope import gradient_checkpoint_scope
from tests.checkpoint_scope.oracle import Probe, Square, leaves
from torch_test_utils import measure_memory

SIZE = 32 * 32 * 4


def only_scope(function, **options):
    a, c = leaves(2, (32, 32))
    with checkpoint_scope.report() as report:
        h = a + 1
        with gradient_checkpoint_scope(**options):
            x = function(a, h)
        y = x * c
        del x
    assert y.requires_grad
    (scope,) = report.scopes
    return scope


@pytest.mark.parametrize(
    ("function", "dropped", "pinned", "warning"),
    [
        (lambda a, h: a + 1, SIZE, 0, None),
        (lambda a, h: h.sin().cos(), 2 * SIZE, 0, None),
        (lambda a, h: h + 1, SIZE, SIZE, "saves nothing: it pins as much as it drops"),
        (lambda a, h: h.sum(0), SIZE // 32, SIZE, "costs memory: it pins more than it drops"),
        (lambda a, h: h, 0, 0, "saves nothing: autograd saved none of its tensors"),
        (lambda a, h: Square.apply(a, None), 0, 0, "saves nothing: all was stored"),
    ],
)
def test_figures_and_warnings(function, dropped, pinned, warning):
    scope = only_scope(function)
    assert (scope.dropped, scope.pinned, scope.net, scope.warning) == (dropped, pinned, dropped - pinned, warning)


def test_reasons():
    scope = only_scope(lambda a, h: Square.apply((a @ a).sin(), None), keep="expensive")
    assert scope.stored == {"kept by keep=": SIZE, "made in a custom Function, compiled code or inference_mode": SIZE}


@pytest.mark.parametrize("keep", [None, "expensive"])
def test_net_saving_is_what_the_allocator_sees(keep):
    def block():
        return nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.Tanh())

    def held():
        with measure_memory() as memory:
            loss = model(x).sum()
        assert loss.requires_grad
        return memory.retained

    model, (x,) = nn.Sequential(block(), block(), block()), leaves(1, (16, 32))
    plain = held()
    checkpoint_scope.apply(model, "?", keep=keep)
    with checkpoint_scope.report() as report:
        model(x)
    assert [scope.name for scope in report.scopes] == ["0", "1", "2"]
    assert report.net == plain - held() > 0
    assert report.scopes[0].stored["input of a later scope"] == 16 * 32 * 4


def test_table_and_data_of_whole_steps():
    (a,) = leaves(1, (32, 32))
    with checkpoint_scope.report() as report:
        for _ in range(2):
            with gradient_checkpoint_scope(name="square"):
                y = (a + 1).square()
            y.sum().backward()
        with torch.no_grad(), gradient_checkpoint_scope(name="eval"):
            pass
    assert str(report).splitlines() == [
        "scope   calls  dropped  pinned  net saving",
        "square      2  8.0 KiB     0 B     8.0 KiB",
        "eval        1      0 B     0 B         0 B",
        "  ! saves nothing: gradients are off",
        "total          8.0 KiB     0 B     8.0 KiB",
    ]
    data = json.loads(json.dumps(report.as_dict()))
    assert (data["net"], data["scopes"][0]["calls"]) == (2 * SIZE, 2)
    assert data["scopes"][0]["location"].startswith(f"{__file__}:")


def test_result_that_the_program_holds_is_pointed_out():
    with checkpoint_scope.report() as report, gradient_checkpoint_scope():
        x = leaves(1, (32, 32))[0].exp()
    assert report.scopes[0].referenced == x.nbytes
    assert "4.0 KiB of the dropped is freed only once" in str(report)


def test_report_holds_no_tensor_afterwards():
    probe = Probe()
    with checkpoint_scope.report() as report:
        batch = probe.watch(torch.randn(6, 6))
        with gradient_checkpoint_scope():
            (batch + leaves(1)[0]).sin()
    del batch
    probe.expect_released()
    assert report.dropped == 144
    assert not probe.leaked


def test_misuse():
    with checkpoint_scope.report() as report:
        with pytest.raises(RuntimeError, match="read it after"):
            report.net
        with pytest.raises(RuntimeError, match="cannot be nested"), checkpoint_scope.report():
            pass
    assert str(report).startswith("No scope ran")
