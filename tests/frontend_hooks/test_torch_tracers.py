"""A traced module gives what the eager one gives: each hook runs once."""

import copy
import sys
import weakref

import pytest

from frontend_hooks import capture, register_forward_hook, remove_hooks
from frontend_hooks import setup_post_hook_on_method as post
from frontend_hooks import setup_pre_hook_on_method as pre
from tests.dynamo import require_dynamo
from tests.frontend_hooks.samples import next_argument, plus1, times2

torch = pytest.importorskip("torch")

from tests.frontend_hooks.modules import (  # noqa: E402
    ONE,
    Inheriting,
    Net,
    OwnCall,
    Parent,
    linear,
    patch_forward,
    patched,
    sequential,
)

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.*is (deprecated|not supported)")
needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
either_method = pytest.mark.parametrize("attr", ["forward", "__call__"])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(module):
    require_dynamo()
    return torch.compile(module, backend="eager", fullgraph=True)


def exported(module):
    return torch.export.export(module, (ONE,), strict=False).module()


def exported_strictly(module):
    require_dynamo()
    return torch.export.export(module, (ONE,), strict=True).module()


def jit_traced(module):
    return torch.jit.trace(module, ONE)


class SideBySide(torch.nn.Module):
    def __init__(self, children):
        super().__init__()
        self.all = torch.nn.ModuleList(children)

    def forward(self, x):
        return torch.cat([child(x) for child in self.all])


@pytest.mark.parametrize(
    "trace", [compiled, exported, exported_strictly, torch.fx.symbolic_trace, pytest.param(jit_traced, marks=needs_jit)]
)
def test_hooks_on_submodules(trace):
    """https://github.com/pytorch/pytorch/issues/91665"""
    children = []
    for make in (Net, Inheriting, OwnCall, linear, sequential, patched):
        for attr in ("forward", "__call__"):
            simple, full = make(), make()
            post(simple, attr, plus1)
            pre(full, attr, next_argument)
            post(full, attr, times2, always_call=True)
            children += [simple, full]
    model = SideBySide([linear(), *children, Net(), linear(), sequential()])
    assert trace(model)(ONE).tolist() == [10] + [11, 40] * 12 + [10] * 3


@pytest.mark.parametrize(
    ("make", "attr"),
    [(Net, "forward"), (linear, "forward"), (linear, "__call__"), (sequential, "__call__"), (OwnCall, "__call__")],
)
@pytest.mark.parametrize("trace", [compiled, exported, exported_strictly])
def test_hook_on_the_root(trace, make, attr):
    module = make()
    post(module, attr, plus1)
    assert trace(module)(ONE).item() == 11


@pytest.mark.parametrize("trace", [compiled, exported, exported_strictly])
def test_module_that_is_used_twice(trace):
    shared = Parent(torch.nn.ReLU())
    post(shared, "forward", plus1)
    register_forward_hook(shared, times2)
    assert trace(torch.nn.Sequential(shared, shared))(ONE).item() == 10


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("make", [OwnCall, sequential])
def test_exported_parameters_keep_their_names(make, strict):
    if strict:
        require_dynamo()
    model = Parent(make())
    register_forward_hook(model.child, plus1)
    program = torch.export.export(model, (ONE,), strict=strict)
    assert list(program.graph_signature.parameters) == list(model.state_dict())


def test_patch_that_outlives_the_hooks_under_it():
    net = Net()
    with post(net, "forward", plus1):
        patch_forward(net)
        assert compiled(Parent(net))(ONE).item() == 11
    assert compiled(Parent(net))(ONE).item() == 10


@pytest.mark.torch_xfail("<2.4", issue="pytorch/pytorch#117758", raises=AssertionError)
@either_method
def test_later_changes_to_a_hooked_module_reach_the_compiled_one(attr):
    net = Net()
    first = post(net, attr, plus1)
    model = compiled(Parent(net))
    assert model(ONE).item() == 11
    second = post(net, attr, times2)
    assert model(ONE).item() == 22
    first.remove()
    assert model(ONE).item() == 20
    second.remove()
    assert model(ONE).item() == 10


def test_a_long_list_of_hooks_is_compiled_and_its_changes_are_seen():
    net = Net()
    handles = [post(net, "forward", plus1) for _ in range(40)]
    model = compiled(Parent(net))
    assert model(ONE).item() == 50
    handles[0].remove()
    assert model(ONE).item() == 49


class Assigning(Net):
    def forward(self, x):
        self.last = self.k * x
        return self.last


class Accumulating(Net):
    def forward(self, x):
        self.k = self.k + x
        return self.k


@pytest.mark.torch_xfail("<2.4", issue="dynamo-replaced-buffer", raises=AssertionError)
def test_a_hooked_module_that_replaces_a_buffer_reads_the_new_one():
    require_dynamo()
    net = Accumulating()
    post(net, "forward", plus1)
    model = torch.compile(Parent(net), backend="eager")
    assert [model(ONE).item() for _ in range(2)] == [12, 13]


def test_a_hooked_module_that_assigns_to_itself_compiles_whole():
    net = Assigning()
    post(net, "forward", plus1)
    assert (compiled(Parent(net))(ONE).item(), net.last.item()) == (11, 10)


@pytest.mark.upstream("pytorch/pytorch#117758", case="class")
@either_method
def test_first_hook_after_compiling(attr):
    net = Net()
    model = compiled(torch.nn.Sequential(net))
    assert model(ONE).item() == 10
    with post(net, attr, plus1):
        assert model(ONE).item() == 11, "change missed"
    assert model(ONE).item() == 10


@pytest.mark.parametrize("order", ["hook compile", "compile hook", "hook compile hook"])
def test_module_compiled_in_place(order):
    require_dynamo()
    net = Net()
    for step in order.split():
        register_forward_hook(net, plus1) if step == "hook" else net.compile(backend="eager")
    assert net(ONE).item() == 10 + order.count("hook")
    remove_hooks(net)
    assert net(ONE).item() == 10


def test_hook_on_a_compiled_module():
    model = compiled(Net())
    with register_forward_hook(model, plus1), post(model, "forward", times2):
        assert model(ONE).item() == 21
    assert model(ONE).item() == 10


def test_more_hooked_modules_than_the_recompile_limit():
    for _ in range(10):
        net = Net()
        post(net, "forward", plus1)
        assert compiled(net.forward)(ONE).item() == 11


@pytest.mark.parametrize("make", [linear, OwnCall])
def test_capture_inside_a_compiled_model(make):
    model = Parent(make())
    with capture(model, "child", inputs=True) as record:
        assert compiled(model)(ONE).item() == 10
    assert [x.item() for x in record["child"]] == [10]
    assert [call.args[0].item() for call in record.inputs["child"]] == [1]


def test_capture_inside_a_compiled_layer_that_would_run_as_one_kernel():
    require_dynamo()
    model = Parent(torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)).eval()
    with torch.no_grad(), capture(model, "child.linear1") as record:
        torch.compile(model, backend="eager")(torch.ones(1, 2, 4))
    assert [x.shape for x in record["child.linear1"]] == [(1, 2, 8)]


class Plain:
    def __call__(self, x):
        return 10 * x


def test_object_that_is_not_a_module():
    plain = Plain()
    register_forward_hook(plain, plus1)
    assert compiled(lambda x: plain(x))(ONE).item() == 11


class WithOtherMethods(Net):
    def __init__(self, attr):
        super().__init__()
        self.own = torch.relu
        self.attr = attr

    @staticmethod
    def static(x):
        return x

    @classmethod
    def of_class(cls, x):
        return x

    def plain(self, x):
        return x

    def forward(self, x):
        return self.k * getattr(self, self.attr)(x)


@pytest.mark.parametrize("attr", ["own", "plain", "static", "of_class"])
def test_other_methods_of_a_module(attr):
    require_dynamo()
    net = WithOtherMethods(attr)
    post(net, attr, plus1)
    assert torch.compile(Parent(net), backend="eager", fullgraph=attr in ("own", "plain"))(ONE).item() == 20


@either_method
def test_graph_module_can_be_edited_and_copied(attr):
    graph = torch.fx.symbolic_trace(Net())
    with post(graph, attr, plus1):
        next(node for node in graph.graph.nodes if node.target == "mul").target = "div"
        graph.recompile()
        assert graph(2 * ONE).item() == copy.deepcopy(graph)(2 * ONE).item() == 6
    assert graph(2 * ONE).item() == 5


@pytest.mark.parametrize("make", [Net, linear])
def test_a_hooked_module_may_die_in_compiled_code(make, monkeypatch):
    require_dynamo()
    errors, graphs, doomed = [], [], [make()]
    monkeypatch.setattr(sys, "unraisablehook", lambda event: errors.append(event.exc_value))
    post(doomed[0], "forward", plus1)
    alive = weakref.ref(doomed[0])

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def step(x):
        doomed.clear()
        return x + 1

    assert torch.compile(step, backend=backend, fullgraph=True)(ONE).item() == 2
    assert (alive(), errors, len(graphs)) == (None, [], 1)


@needs_jit
def test_script_refuses_to_drop_hooks():
    model = Parent(Net())
    with post(model.child, "forward", plus1), pytest.raises(RuntimeError, match="hooks on this Net.*remove_hooks"):
        torch.jit.script(model)
    assert torch.jit.script(model)(ONE).item() == 10


@needs_jit
@either_method
def test_hook_on_a_scripted_module(attr):
    scripted = torch.jit.script(Net())
    with post(scripted, attr, plus1):
        assert scripted(ONE).item() == 11
    assert scripted(ONE).item() == 10
