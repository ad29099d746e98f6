"""apply(): choosing modules, and leaving everything else about them alone."""

import contextlib
import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import checkpoint_scope
from frontend_hooks import setup_post_hook_on_method
from tests.checkpoint_scope.oracle import (
    Square,
    check,
    hooks_are_on,
    modes_are_on,
)

BLOCKS = ["layers.0", "layers.1"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.act = nn.Linear(6, 6), nn.GELU()
        self.error = None

    def forward(self, h, *, scale=1):
        if self.error:
            raise self.error
        return h + self.act(self.linear(h)) * scale


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(6, 6)

    def forward(self, h):
        for layer in self.layers:
            h = layer(h, scale=2)
        return self.head(h)


def scopes_of(model):
    """The names of the scopes that a step runs. Checks that it leaves nothing on."""
    with checkpoint_scope.report() as report:
        model(torch.ones(2, 6)).sum().backward()
    assert not modes_are_on()
    assert not hooks_are_on()
    return [scope.name for scope in report.scopes]


@pytest.mark.parametrize(
    ("to", "names"),
    [
        (Block, BLOCKS),
        ("layers.*", BLOCKS),
        ("layers*", BLOCKS),
        ("*", [*BLOCKS, "head"]),
        ("*.act", ["layers.0.act", "layers.1.act"]),
        (lambda module: isinstance(module, Block), BLOCKS),
        (lambda name, module: name == "head", ["head"]),
        ((nn.GELU, "layers.0"), ["layers.0", "layers.1.act"]),
    ],
)
def test_choosing_and_removing(to, names):
    model = Net()
    handle = checkpoint_scope.apply(model, to)
    assert list(handle.names) == scopes_of(model) == names
    handle.remove()
    handle.remove()
    assert scopes_of(model) == []


def test_name_enabled_and_context_manager():
    model = Net()
    with checkpoint_scope.apply(model, Net, name="run"):
        assert scopes_of(model) == ["run:Net"]
    checkpoint_scope.apply(model, Block, enabled=False)
    assert scopes_of(model) == []


@pytest.mark.parametrize(
    ("to", "error", "text"),
    [
        ("layer.*", ValueError, r"Did you mean 'layers\.\*'"),
        ("act", ValueError, "Did you mean 'layers.0.act'"),
        ("Block", ValueError, "Did you mean the class Block"),
        ([Block, nn.Bilinear], ValueError, "'Bilinear' matches no submodule of Net. Did you mean the class Linear"),
        (lambda module: False, ValueError, "It has the classes Net, ModuleList, Block"),
        ("layers", ValueError, r"has no forward .* use 'layers\.\*'"),
        ([], ValueError, "nothing to match"),
        (nn.Tanh(), TypeError, "not an instance of Tanh"),
        (3, TypeError, "not 3"),
    ],
)
def test_bad_choice_changes_nothing(to, error, text):
    model = Net()
    with pytest.raises(error, match=text):
        checkpoint_scope.apply(model, to)
    assert scopes_of(model) == []


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_scoped_and_use_their_own_weights(duplicate):
    model = Net()
    keys = list(model.state_dict())
    handle = checkpoint_scope.apply(model, Block, keep=[torch.ops.aten.addmm, "expensive"], through=Square)
    twin = duplicate(model)
    handle.remove()
    assert scopes_of(twin) == BLOCKS
    assert list(twin.state_dict()) == keys
    assert type(twin.layers[0]) is Block
    assert all(p.grad is None for p in model.parameters())


def test_data_parallel_replica_runs_itself():
    model = Net()
    checkpoint_scope.apply(model, Block)
    replica = model.layers[0]._replicate_for_data_parallel()
    replica.linear = nn.Linear(6, 6)
    assert scopes_of(replica) == ["layers.0"]
    assert model.layers[0].linear.weight.grad is None


def test_model_is_freed_without_the_collector():
    def program(scope, probe):
        model = Net()
        probe.watch(model.layers[0].linear.weight)
        handle = checkpoint_scope.apply(model, Block)
        scopes_of(model)
        del model
        probe.expect_released()
        handle.remove()

    check(program)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_error_in_forward_closes_the_scope(error):
    model = Net()
    checkpoint_scope.apply(model, Block)
    model.layers[1].error = error
    with contextlib.suppress(error):
        model(torch.ones(6))
    assert not modes_are_on()
    assert not hooks_are_on()


def test_next_step_works_while_an_interrupt_is_remembered():
    model = Net()
    checkpoint_scope.apply(model, Block)
    model.layers[1].error = KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt) as remembered:
        model(torch.ones(6))
    model.layers[1].error = None
    with checkpoint_scope.report() as report:
        model(torch.ones(6))
    assert [scope.name for scope in report.scopes] == BLOCKS
    assert not modes_are_on()
    assert remembered.tb is not None


def hook_call(layer):
    return setup_post_hook_on_method(layer, "__call__", lambda *_: None).remove


def hook_forward(layer):
    return setup_post_hook_on_method(layer, "forward", lambda *_: None).remove


def parametrize_weight(layer):
    parametrize.register_parametrization(layer, "weight", nn.Tanh())
    return lambda: parametrize.remove_parametrizations(layer, "weight")


@pytest.mark.parametrize("add_other", [hook_call, hook_forward, parametrize_weight])
@pytest.mark.parametrize("ours_added_first", [True, False])
@pytest.mark.parametrize("ours_removed_first", [True, False])
def test_with_tools_that_replace_the_class(add_other, ours_added_first, ours_removed_first):
    model = Net()
    remove_other = None if ours_added_first else add_other(model.head)
    handle = checkpoint_scope.apply(model, "head")
    remove_other = remove_other or add_other(model.head)
    assert scopes_of(model) == scopes_of(copy.deepcopy(model)) == ["head"]
    first, second = (handle.remove, remove_other) if ours_removed_first else (remove_other, handle.remove)
    first()
    assert scopes_of(model) == ([] if ours_removed_first else ["head"])
    second()
    assert scopes_of(model) == []
    assert type(model.head) is nn.Linear


@pytest.mark.parametrize("to", [nn.TransformerEncoderLayer, nn.Linear])
def test_encoder_layer_keeps_its_fused_inference_kernel(to):
    layer, x = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True).eval(), torch.randn(2, 3, 6)
    handle = checkpoint_scope.apply(layer, to)
    with torch.no_grad(), torch.autograd.profiler.profile() as profile:
        layer(x)
    assert "aten::_transformer_encoder_layer_fwd" in {event.name for event in profile.function_events}
    assert scopes_of(pickle.loads(pickle.dumps(layer.train())))
    handle.remove()
    assert not scopes_of(layer)


def test_pickle_does_not_need_the_package_after_remove():
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 8))
    first, second = (checkpoint_scope.apply(model, "0") for _ in range(2))
    first.remove()
    assert b"checkpoint_scope" in pickle.dumps(model)
    second.remove()
    assert b"checkpoint_scope" not in pickle.dumps(model)
