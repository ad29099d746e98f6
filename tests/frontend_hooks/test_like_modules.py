"""Like modules share a stand-in class, and so a compiled graph. Each still runs its own hooks and no others.

https://github.com/pytorch/pytorch/issues/170110
"""

import copy
import functools
import pickle
import weakref
from collections import OrderedDict

import pytest

from frontend_hooks import capture, list_hooks, remove_hooks
from frontend_hooks import setup_post_hook_on_method as post
from frontend_hooks import setup_pre_hook_on_method as pre
from tests.dynamo import require_dynamo
from tests.frontend_hooks.samples import logger, next_argument, plus1, times2

torch = pytest.importorskip("torch")

from tests.frontend_hooks.modules import ONE, Net, OwnCall, Parent, linear  # noqa: E402

either_method = pytest.mark.parametrize("attr", ["forward", "__call__"])
needs_shared_graphs = pytest.mark.skipif(torch.__version__ < "2.5", reason="torch compiles each module apart")


class Compiler:
    def __init__(self):
        self.graphs = 0

    def backend(self, graph, inputs):
        self.graphs += 1
        return graph.forward

    def results(self, blocks):
        return [torch.compile(block, backend=self.backend, fullgraph=True)(ONE).item() for block in blocks]


@pytest.fixture
def compiler():
    require_dynamo()
    torch.compiler.reset()
    return Compiler()


def add(shift, obj, args, kwargs, result):
    return result + shift


class Add:
    def __init__(self, shift):
        self.shift = shift

    def __call__(self, obj, args, kwargs, result):
        return result + self.shift


def closure(shift):
    return lambda obj, args, kwargs, result: result + shift


def default(shift):
    return lambda obj, args, kwargs, result, shift=shift: result + shift


def partial(shift):
    return functools.partial(add, shift)


@needs_shared_graphs
@either_method
@pytest.mark.parametrize("on_the_block", [False, True])
@pytest.mark.parametrize("make", [linear, OwnCall])
@pytest.mark.parametrize("with_pre_hook", [False, True])
def test_like_blocks_are_compiled_once(compiler, make, attr, on_the_block, with_pre_hook):
    modules = [make() for _ in range(3)]
    for module in modules:
        post(module, attr, plus1)
        if with_pre_hook:
            pre(module, attr, next_argument)
    blocks = modules if on_the_block else map(Parent, modules)
    assert (compiler.results(blocks), compiler.graphs) == ([21 if with_pre_hook else 11] * 3, 1)


@needs_shared_graphs
@pytest.mark.parametrize("make_hook", [closure, default, partial, Add])
def test_hooks_that_differ_only_in_a_tensor_are_compiled_once(compiler, make_hook):
    if make_hook is Add and torch.__version__ < "2.10":
        pytest.skip("older torch may compile each callable object apart")
    blocks = [Parent(linear()) for _ in range(10)]
    for shift, block in enumerate(blocks):
        post(block.child, "__call__", make_hook(shift * ONE))
    assert (compiler.results(blocks), compiler.graphs) == (list(range(10, 20)), 1)


@either_method
@pytest.mark.parametrize("on_the_block", [False, True])
def test_blocks_with_different_hooks_get_their_own(compiler, attr, on_the_block):
    hooks = [[plus1], [times2], [plus1, times2], [], [closure(3)], [closure(4)], [plus1]]
    modules = [Net() for _ in hooks]
    for module, own in zip(modules, hooks, strict=True):
        for hook in own:
            post(module, attr, hook)
    blocks = modules if on_the_block else [Parent(module) for module in modules]
    assert compiler.results(blocks * 2) == [11, 20, 22, 10, 13, 14, 11] * 2


@pytest.mark.parametrize("make_hook", [closure, default, partial, Add])
def test_hooks_that_differ_only_in_a_number_are_told_apart(compiler, make_hook):
    blocks = [Parent(linear()) for _ in range(3)]
    for shift, block in enumerate(blocks):
        post(block.child, "forward", make_hook(shift / 2))
    assert compiler.results(blocks) == [10, 10.5, 11]


@pytest.mark.parametrize("make_hook", [closure, lambda shift: eval(f"lambda *call: call[-1] + {shift}")])
def test_more_blocks_than_the_recompile_limit_may_each_have_another_hook(compiler, make_hook):
    blocks = [Net() for _ in range(10)]
    for shift, block in enumerate(blocks):
        post(block, "__call__", make_hook(shift))
    assert compiler.results(blocks) == list(range(10, 20))


@needs_shared_graphs
@either_method
def test_a_change_to_one_compiled_block_leaves_the_others_alone(compiler, attr):
    blocks = [Parent(linear()) for _ in range(3)]
    handles = [post(block.child, attr, plus1) for block in blocks]
    assert compiler.results(blocks) == [11, 11, 11]
    with post(blocks[1].child, attr, times2):
        assert compiler.results(blocks) == [11, 22, 11]
    handles[0].remove()
    assert compiler.results(blocks) == [10, 11, 11]
    post(blocks[0].child, attr, plus1)
    assert (compiler.results(blocks), compiler.graphs) == ([11, 11, 11], 3)


@needs_shared_graphs
@either_method
@pytest.mark.parametrize("hook_first", [False, True])
def test_blocks_that_are_compiled_in_place_share_a_graph(compiler, attr, hook_first):
    blocks = [Net() for _ in range(10)]
    for block in blocks:
        steps = [lambda b: b.compile(backend=compiler.backend, fullgraph=True), lambda b: post(b, attr, plus1)]
        for step in reversed(steps) if hook_first else steps:
            step(block)
    assert ([block(ONE).item() for block in blocks], compiler.graphs) == ([11] * 10, 1)


@needs_shared_graphs
def test_copies_share_the_graph_of_their_original(compiler):
    block = Parent(linear())
    post(block.child, "forward", partial(ONE.clone()))
    blocks = [block, copy.deepcopy(block), pickle.loads(pickle.dumps(block)), Parent(copy.copy(block.child))]
    assert (compiler.results(blocks), compiler.graphs) == ([11] * 4, 1)


def by_hand(module):
    clone = type(module).__new__(type(module))
    vars(clone).update(copy.deepcopy(vars(module)))
    return clone


@pytest.mark.parametrize("clone", [copy.copy, by_hand, lambda module: module._replicate_for_data_parallel()])
@pytest.mark.parametrize("changed", [0, 1])
def test_a_copy_and_its_original_have_independent_hooks(clone, changed):
    original = Net()
    post(original, "forward", plus1)
    pair = [original, clone(original)]
    post(pair[changed], "forward", times2)
    assert (pair[changed](ONE).item(), pair[1 - changed](ONE).item()) == (22, 11)
    remove_hooks(pair[changed])
    assert (pair[changed](ONE).item(), pair[1 - changed](ONE).item()) == (10, 11)


def test_shallow_copies_that_are_hooked_later_have_independent_hooks():
    first = Net()
    second = copy.copy(first)
    with post(first, "forward", plus1):
        assert second(ONE).item() == 10
        post(second, "forward", times2)
        assert (first(ONE).item(), second(ONE).item()) == (11, 20)
    assert (first(ONE).item(), second(ONE).item()) == (10, 20)


def test_the_last_hook_leaves_nothing_in_the_module():
    net = Net()
    post(net, "forward", plus1)
    for module in (net, copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        remove_hooks(module)
        assert (type(module), module._forward_hooks_always_called) == (Net, {})


def test_a_pickle_that_was_made_while_capturing_does_not_need_this_package():
    net = Net()
    with capture(net, ""):
        assert b"frontend_hooks._" not in pickle.dumps(net)


@pytest.mark.parametrize(
    "reset",
    [
        lambda net: net.__init__(),
        lambda net: setattr(net, "_forward_hooks_always_called", OrderedDict()),
        lambda net: setattr(net, "__dict__", vars(Net())),
    ],
)
def test_hooks_outlast_a_reset_of_torch_s_own(reset):
    net = Net()
    handle = post(net, "forward", plus1)
    reset(net)
    assert net(ONE).item() == 11
    handle.remove()
    assert net(ONE).item() == 10


def test_a_module_can_be_hooked_before_it_is_initialised():
    net = Net.__new__(Net)
    post(net, "forward", plus1)
    net.__init__()
    assert net(ONE).item() == 11


def test_a_hook_on_reading_attributes():
    net, log = Net(), []
    post(net, "forward", plus1)
    with pre(net, "__getattribute__", logger(log, "read")):
        assert net(ONE).item() == 11
    assert log
    assert (net(ONE).item(), len(list_hooks(net))) == (11, 1)


def test_a_module_s_hooks_die_with_it_while_like_modules_live(no_gc):
    staying, leaving, hook = Net(), Net(), Add(1)
    post(staying, "forward", Add(2))
    post(leaving, "forward", hook)
    alive = weakref.ref(hook)
    del leaving, hook
    assert alive() is None
