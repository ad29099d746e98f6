"""Tools that replace `forward` or look modules up by their type keep the hooks, or say why they cannot."""

import functools
import types
from unittest import mock

import pytest

from frontend_hooks import register_forward_hook, remove_hooks
from frontend_hooks import setup_post_hook_on_method as post
from tests.frontend_hooks.samples import logger, plus1

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn.utils import prune  # noqa: E402

from tests.frontend_hooks.modules import ONE, Net, Parent, linear, patch_forward  # noqa: E402

either_method = pytest.mark.parametrize("attr", ["forward", "__call__"])
quantizing = pytest.mark.filterwarnings("ignore:.*(deprecated|reduce_range)")


def negative(self, x):
    return -self.k * x


@pytest.mark.parametrize(
    "replacement",
    [
        pytest.param(lambda net: types.MethodType(negative, net), id="method"),
        pytest.param(lambda net: functools.partial(negative, net), id="partial"),
        pytest.param(lambda net: lambda x: -Net.forward(net, x), id="closure"),
    ],
)
def test_hooks_run_around_a_forward_that_never_calls_the_old_one(replacement):
    net = Net()
    with post(net, "forward", plus1):
        net.forward = new = replacement(net)
        assert net(ONE).item() == -9
    assert (net(ONE).item(), net.forward) == (-10, new)


def test_a_forward_that_calls_the_old_one_runs_around_the_hooks():
    net = Net()
    post(net, "forward", plus1)
    old = net.forward
    net.forward = lambda x: -old(x)
    assert net(ONE).item() == -11
    with mock.patch.object(net, "forward", return_value=0):
        assert net(ONE) == 0
    assert patch_forward(net)(ONE).item() == -11


def test_a_hook_runs_once_under_a_patch_that_calls_the_old_forward_unseen():
    net = Net()
    post(net, "forward", plus1)
    originals = {"net": net.forward}
    net.forward = lambda x: originals["net"](x)
    assert net(ONE).item() == 11


@either_method
@pytest.mark.parametrize("order", ["hook prepare unwrap", "prepare hook unwrap", "prepare unwrap hook"])
def test_accelerate_s_mixed_precision(monkeypatch, attr, order):
    """https://github.com/huggingface/accelerate/issues/4255"""
    accelerate = pytest.importorskip("accelerate")
    for state in (accelerate.state.AcceleratorState, accelerate.state.PartialState):
        monkeypatch.setattr(state, "_shared_state", type(state._shared_state)())
    accelerator, model, log = accelerate.Accelerator(cpu=True, mixed_precision="bf16"), nn.Linear(2, 2), []
    steps = {
        "hook": lambda: post(model, attr, logger(log, "hook")),
        "prepare": lambda: accelerator.prepare(model),
        "unwrap": lambda: accelerator.unwrap_model(model, keep_fp32_wrapper=False),
    }
    x, done = torch.randn(4, 2), []
    for step in order.split():
        steps[step]()
        done.append(step)
        log.clear()
        output = model(x)
        assert len(log) == done.count("hook"), f"after {step}"
    assert torch.equal(output, nn.functional.linear(x, model.weight, model.bias))
    assert remove_hooks(model) == 1
    assert torch.equal(model(x), output) and len(log) == 1


@either_method
def test_accelerate_s_own_hooks(attr):
    hooks = pytest.importorskip("accelerate.hooks")
    module = linear()
    post(module, attr, plus1)
    hooks.add_hook_to_module(module, hooks.ModelHook())
    assert module(ONE).item() == 11
    hooks.remove_hook_from_module(module)
    assert module(ONE).item() == 11


@either_method
def test_a_lora_adapter_that_is_added_and_merged(attr):
    peft = pytest.importorskip("peft")
    model = Parent(linear())
    post(model.child, attr, plus1)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=1, target_modules=["child"]))
    assert adapted(ONE).item() == adapted.merge_and_unload()(ONE).item() == 11


@either_method
def test_tables_and_lists_of_classes_find_a_hooked_module(attr):
    module = linear()
    post(module, attr, plus1)
    assert {nn.Linear: "found"}[type(module)] == "found"
    assert type(module) in [nn.Conv1d, nn.Linear]
    assert type(module) not in [nn.Module, nn.Conv1d, None]


@quantizing
@pytest.mark.parametrize("hooked", [0, 1])
def test_fusing_a_hooked_layer_is_refused(hooked):
    fuse = pytest.importorskip("torch.ao.quantization").fuse_modules
    model = nn.Sequential(nn.Conv1d(1, 1, 1), nn.BatchNorm1d(1)).eval()
    with post(model[hooked], "forward", plus1), pytest.raises(RuntimeError, match="cannot be fused.*remove_hooks"):
        fuse(model, ["0", "1"])
    assert type(fuse(model, ["0", "1"])[1]) is nn.Identity


@either_method
@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize(
    "change",
    [
        nn.utils.weight_norm,
        nn.utils.parametrizations.weight_norm,
        lambda module: prune.remove(prune.identity(module, "weight"), "weight"),
    ],
)
def test_torch_s_own_tools_that_change_a_layer(attr, change):
    module = linear()
    post(module, attr, plus1)
    assert change(module)(ONE).item() == 11


@quantizing
@either_method
@pytest.mark.parametrize("spec", [{nn.Linear}, {"0", "1"}, None])
def test_dynamic_quantization_leaves_a_hooked_layer_as_it_is_and_says_so(attr, spec):
    """https://github.com/pytorch/pytorch/issues/37151"""
    quantize = pytest.importorskip("torch.ao.quantization").quantize_dynamic
    model, log = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), []
    post(model[0], attr, logger(log, "hook"))
    with pytest.warns(UserWarning, match="This Linear is not quantized.*remove_hooks"):
        quantized = quantize(model, spec)
    assert ["quantized" in type(layer).__module__ for layer in quantized] == [False, True]
    quantized(torch.ones(1, 4))
    assert log == ["hook"] and "qconfig" not in vars(quantized[0])


@quantizing
@pytest.mark.filterwarnings("error:This .* is not quantized")
def test_hooks_on_modules_that_quantization_does_not_replace_are_kept_in_silence():
    quantization = pytest.importorskip("torch.ao.quantization")
    model, log = nn.Sequential(nn.Sequential(nn.Linear(4, 4)), nn.Tanh()), []
    for module in (model, *model):
        register_forward_hook(module, logger(log, "hook"))
    quantized = quantization.quantize_dynamic(model, {"": quantization.default_dynamic_qconfig})
    quantized(torch.ones(1, 4))
    assert "quantized" in type(quantized[0][0]).__module__ and len(log) == 3


@quantizing
@pytest.mark.filterwarnings("ignore:None of the submodule got qconfig")
def test_static_quantization_warns_too_and_a_setting_outlasts_the_hooks():
    quantization = pytest.importorskip("torch.ao.quantization")
    model = nn.Sequential(nn.Conv1d(1, 1, 1)).eval()
    with register_forward_hook(model[0], plus1):
        model[0].qconfig = quantization.default_qconfig
        with pytest.warns(UserWarning, match="This Conv1d is not quantized"):
            quantization.prepare(model)
    assert model[0].qconfig is quantization.default_qconfig
