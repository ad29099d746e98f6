"""Hooks on torch modules, in eager mode."""

import copy
import inspect
import io
import weakref

import pytest

from frontend_hooks import capture, list_hooks, register_forward_hook, remove_hooks
from frontend_hooks import setup_post_hook_on_method as post
from tests.frontend_hooks.patches import ORDERS, PATCHES, assigned_back, play, proxied
from tests.frontend_hooks.samples import logger, plus1, plus_k, times2

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn.utils import parametrize  # noqa: E402

from tests.frontend_hooks.modules import ONE, Net, Parent, linear, patched  # noqa: E402

either_method = pytest.mark.parametrize("attr", ["forward", "__call__"])


def resave(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_hooks_nest_around_those_of_torch_and_leave_the_state_alone(torch_device):
    net = Net().to(torch_device)
    before = repr(net), set(vars(net))
    post(net, "forward", plus1)
    net.register_forward_hook(lambda module, args, out: out + 100)
    post(net, "__call__", times2)
    assert net(ONE.to(torch_device)).item() == 222
    assert (list(net.state_dict()), repr(net), set(vars(net))) == (["k"], *before)


@either_method
def test_gradients_flow_through_a_hook(attr):
    module = linear()
    post(module, attr, times2)
    module(ONE).backward()
    assert module.weight.grad.item() == 2


def test_call_that_a_subclass_overrides():
    class Shifted(Net):
        def __call__(self, x):
            return super().__call__(x) + 100

    net = Shifted()
    register_forward_hook(net, times2)
    assert net(ONE).item() == 220


@pytest.mark.parametrize("attrs", [("__call__", "_call_impl"), ("_call_impl", "__call__")])
def test_call_and_the_method_that_implements_it(attrs):
    net, log = Net(), []
    first, second = (post(net, attr, logger(log, attr)) for attr in attrs)
    net(ONE)
    assert log == ["_call_impl", "__call__"]
    first.remove()
    net(ONE)
    second.remove()
    net(ONE)
    assert log[2:] == [attrs[1]]


@either_method
@pytest.mark.parametrize("make", [Net, patched])
@pytest.mark.parametrize("clone", [copy.deepcopy, resave])
def test_a_copy_acts_on_its_own_state(clone, make, attr):
    net = make()
    post(net, attr, plus_k)
    other = clone(Parent(net)).child
    other.k.fill_(50)
    assert (net(ONE).item(), other(ONE).item()) == (20, 100)
    remove_hooks(other)
    assert (net(ONE).item(), other(ONE).item(), type(other)) == (20, 50, Net)


@either_method
def test_a_data_parallel_replica_acts_on_its_own_state(attr):
    net = Net()
    post(net, attr, plus_k)
    replica = net._replicate_for_data_parallel()
    replica.k = torch.tensor(50.0)
    assert (net(ONE).item(), replica(ONE).item()) == (20, 100)


@pytest.mark.parametrize("attr", ["forward", "activation"])
def test_a_replica_runs_the_hooks_on_an_assigned_function_once_and_as_its_own(attr):
    net = Net()
    setattr(net, attr, torch.relu)
    post(net, attr, plus_k)
    replica = net._replicate_for_data_parallel()
    replica.k = torch.tensor(50.0)
    assert (getattr(net, attr)(ONE).item(), getattr(replica, attr)(ONE).item()) == (11, 51)
    remove_hooks(replica)
    assert (getattr(net, attr)(ONE).item(), getattr(replica, attr)) == (11, torch.relu)


@pytest.mark.requires_gpus(2)
@either_method
def test_data_parallel(attr):
    net = Net().cuda()
    post(net, attr, plus_k)
    assert nn.DataParallel(net, [0, 1])(torch.ones(2, 1, device="cuda")).tolist() == [[20], [20]]


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("patch", PATCHES)
def test_patch_of_forward_in_any_order(patch, order):
    class Local(Net):
        pass

    net = Local()
    play(order, net, "forward", patch, lambda: net(ONE).item())
    assert list_hooks(net) == []


@pytest.mark.parametrize("patch", [assigned_back, proxied])
def test_patches_on_both_sides_of_a_hook(patch):
    net, log = Net(), []
    patch(net, "forward", log)
    with post(net, "forward", plus1):
        undo = patch(net, "forward", log)
        assert (net(ONE).item(), len(log)) == (11, 2)
        undo()
        assert net(ONE).item() == 11
    assert net(ONE).item() == 10


def test_patched_forward_keeps_its_signature_and_comes_back():
    net = patched()
    forward = net.forward
    with post(net, "forward", plus1), post(net, "train", lambda *_: None):
        assert (net(ONE).item(), inspect.signature(net.forward)) == (11, inspect.signature(forward))
        with post(net, "__setattr__", lambda *_: None):
            assert net(ONE).item() == 11
        assert net(ONE).item() == 11
    assert (net.forward, type(net)) == (forward, Net)


@either_method
def test_module_is_freed_without_the_collector(attr, no_gc):
    net = Net()
    handle = post(net, attr, plus1)
    net(ONE)
    reference = weakref.ref(net)
    del net
    assert reference() is None
    handle.remove()


class Triple(nn.Module):
    def forward(self, weight):
        return 3 * weight


@either_method
@pytest.mark.parametrize("order", ORDERS[:4])
def test_parametrize_in_any_order(order, attr):
    module, active = linear(), {}
    for step in order.split():
        if step == "+hook":
            active["hook"] = post(module, attr, plus1).remove
        elif step == "+patch":
            parametrize.register_parametrization(module, "weight", Triple())
            active["patch"] = lambda: parametrize.remove_parametrizations(module, "weight", leave_parametrized=False)
        else:
            active.pop(step[1:])()
        expected = (30 if "patch" in active else 10) + ("hook" in active)
        assert module(ONE).item() == copy.deepcopy(module)(ONE).item() == expected
    assert type(module) is nn.Linear
    assert "weight" not in vars(nn.Linear)


@either_method
@pytest.mark.filterwarnings("ignore:Lazy modules are a new feature")
def test_lazy_module(attr):
    module = nn.LazyLinear(1)
    with post(module, attr, lambda *_: "hooked"):
        assert module(ONE) == module(ONE) == "hooked"
    assert type(module) is nn.Linear


def test_slice_of_a_sequential_is_not_hooked():
    layers = nn.Sequential(Net(), Net())
    register_forward_hook(layers, plus1)
    assert (layers(ONE).item(), layers[:1](ONE).item()) == (101, 10)


def test_submodule_is_not_taken_for_a_method():
    with pytest.raises(TypeError, match=r"it is a Net object.*register_forward_hook\(obj.child, hook\)"):
        post(Parent(Net()), "child", plus1)


def test_optimizer_with_a_scheduler():
    """A scheduler patches the optimizer's step in its __dict__, and marks the patch with an attribute."""
    module, log = linear(), []
    optimizer = torch.optim.SGD(module.parameters(), lr=1)
    post(optimizer, "step", logger(log, "early"))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    post(optimizer, "step", logger(log, "late"))
    for _ in range(2):
        module.weight.grad = torch.ones(1, 1)
        optimizer.step()
        scheduler.step()
    assert (log, module.weight.item()) == (["early", "late"] * 2, 8.5)


def test_tensor():
    tensor = torch.ones(2)
    with post(tensor, "sum", plus1):
        assert (tensor.sum().item(), (tensor * 1).sum().item(), type(tensor * 1)) == (3, 2, torch.Tensor)
    assert type(tensor) is torch.Tensor


def test_capture_before_an_in_place_change():
    model = nn.Sequential(linear(), nn.ReLU(inplace=True))
    with capture(model, "?", inputs=True, transform=lambda x: x.item()) as record:
        model(-ONE)
    assert (dict(record), record.inputs["1"]) == ({"0": [-10], "1": [0]}, [((-10,), {})])


def test_capture_inside_a_layer_that_would_run_as_one_kernel():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    x = torch.arange(8.0).reshape(1, 2, 4)
    with torch.no_grad():
        with capture(layer, "linear1") as record:
            output = layer(x)
        torch.testing.assert_close(output, layer(x))
    assert [x.shape for x in record["linear1"]] == [(1, 2, 8)]
    assert (type(layer), layer.activation_relu_or_gelu) == (nn.TransformerEncoderLayer, 1)


def test_capture_finds_a_shared_module_under_either_name():
    shared = Net()
    model = nn.Sequential(shared, shared)
    with capture(model, "1") as record:
        model(ONE)
        assert type(resave(model)[1]) is Net
    assert [x.item() for x in record["1"]] == [10, 100]
