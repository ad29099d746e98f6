"""torch-api history and torch-api diff."""

import pytest


@pytest.mark.parametrize(
    ("name", "event"),
    [
        ("torch.nn.Buffer", "2.5 added"),
        ("nn.Module.set_submodule", "2.5 added"),
        ("torch.jit.script", "2.16 removed"),
        ("F.scaled_dot_product_attention", "2.5 argument enable_gqa added"),
        ("torch.optim.lr_scheduler.StepLR", "2.7 argument verbose removed"),
        ("torch.load", "2.6 default of weights_only changed from False to True"),
        ("torch.cuda.amp.autocast", "2.4 deprecated in favour of torch.amp.autocast"),
    ],
)
def test_history(cli, name, event):
    run = cli("history", name)
    assert run.status == 0 and event.split() in [line.split() for line in run.out.splitlines()]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("torch.nn.Lienar", "Did you mean torch.nn.Linear"),
        ("torch.scaled_dot_product_attention", "torch.nn.functional.scaled_dot_product_attention"),
        ("torch.ops.my_library.my_op", "cannot be listed"),
        ("torch nn", "not a dotted name"),
    ],
)
def test_history_of_an_unknown_name(cli, name, message):
    run = cli("history", name)
    assert run.status == 2 and message in run.err


def test_diff(cli):
    lines = cli("diff", "2.4", "v2.5.1").out.splitlines()
    assert {"torch.nn.Buffer: added", "torch.nn.Module.set_submodule: added"} <= set(lines)
    assert "torch.nn.functional.scaled_dot_product_attention: argument enable_gqa added" in lines
    assert not [line for line in lines if "._" in line.partition(":")[0]]


def test_diff_of_what_some_code_uses(project, cli):
    project({"a.py": "import torch\ntorch.jit.trace\ntorch.load(f)\ntorch.load(f, weights_only=True)\ntorch.relu(x)"})
    assert cli("diff", "2.4", "2.16", ".").out.splitlines()[1:-1] == [
        "torch.jit.trace: removed",
        "  a.py:2:1",
        "torch.load: default of weights_only changed from False to True",
        "  a.py:3:1",
    ]


def test_diff_of_an_unknown_release(cli):
    run = cli("diff", "2.4", "2.99")
    assert run.status == 2 and "'2.99' is not a known torch release" in run.err
