"""Changes that a compiled module should notice."""

import pytest
import torch

from tests.dynamo import require_dynamo


@pytest.fixture(autouse=True)
def fresh_caches():
    """Other tests may have used up the recompilations of code that they share with these."""
    require_dynamo()
    torch.compiler.reset()


class Double(torch.nn.Module):
    def forward(self, x):
        return 2 * x


class Triple(Double):
    def forward(self, x):
        return 3 * x


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(
            lambda module: module.register_forward_hook(lambda module, args, output: output + 1),
            id="forward hook",
            marks=pytest.mark.upstream("pytorch/pytorch#117758"),
        ),
        pytest.param(
            lambda module: setattr(module, "__class__", Triple),
            id="class",
            marks=[pytest.mark.upstream("pytorch/pytorch#117758", case=case) for case in ("class", "class-again")],
        ),
    ],
)
def test_a_change_to_a_submodule_after_the_first_call_takes_effect(change):
    module, x = Double(), torch.ones(1)
    compiled = torch.compile(torch.nn.Sequential(module), backend="eager")
    assert compiled(x).item() == 2
    change(module)
    assert compiled(x).item() == 3, "change missed"


class Shifted(Double):
    def __call__(self, x):
        return super().__call__(x) + 1


@pytest.mark.upstream("pytorch/pytorch#138619")
def test_a_submodule_s_own_call_runs():
    compiled = torch.compile(torch.nn.Sequential(Shifted()), backend="eager")
    assert compiled(torch.ones(1)).item() == 3, "override skipped"


@pytest.mark.upstream("dynamo-unguarded-defaults")
def test_functions_that_differ_only_in_a_default_are_told_apart():
    compiled = torch.compile(lambda function, x: function(x), backend="eager")
    functions = [lambda x, factor=factor: factor * x for factor in (0.5, 1.5)]
    assert [compiled(function, torch.ones(1)).item() for function in functions] == [0.5, 1.5], "default missed"
