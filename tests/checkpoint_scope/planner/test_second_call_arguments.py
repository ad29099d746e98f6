"""A block that is called a second time gets its arguments and attributes as they were, and leaks none of them."""

import collections
import dataclasses
import gc
import threading
import types
from functools import partial, reduce

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from tests.checkpoint_scope.planner import collector, jobs
from tests.checkpoint_scope.planner.kernel_blocks import SHAPE, Block, calls_again

Pair = collections.namedtuple("Pair", "first second")


class AttributeDict(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


@dataclasses.dataclass(slots=True)
class WithSlots:
    results: list


class Ordinary:
    def __init__(self, results):
        self.results = results

    def __getattr__(self, name):
        raise KeyError(name)


class Mode:
    pass


MODE = Mode()
CACHES = {
    "object": lambda: Ordinary([]),
    "slots": lambda: WithSlots([]),
    "namespace": lambda: types.SimpleNamespace(results=[]),
    "dict with attributes": lambda: AttributeDict(results=[]),
}


class Reading(Block):
    """Reads what the model has put into the cache, through two arguments, and compares an argument by identity."""

    def forward(self, x, cache, results, scales, *, mode):
        assert results is cache.results and mode is MODE and scales.default_factory is float
        return super().forward((x + sum(results[-2:])) * scales[MODE] / len(results))


class Model(nn.Module):
    def __init__(self, make_cache):
        super().__init__()
        self.blocks, self.make_cache, self.batches = jobs.stack(Reading, 5), make_cache, []

    def forward(self, x):
        cache, x = self.make_cache(), x.clone()
        self.batches.append(StorageWeakRef(x.untyped_storage()))
        for block in self.blocks:
            cache.results.append(x)
            x = block(x, cache, cache.results, collections.defaultdict(float, {MODE: 0.5}), mode=MODE)
        cache.results.append(x)
        return x


def prepare(model, step):
    assert calls_again(jobs.fit_at_floor(model, step))


def alive_after_unfinished_steps(forward, batches):
    """Run steps without a backward pass and with a retained graph, and return which of their batches are alive."""
    for _ in range(2):
        forward()
        forward().sum().backward(retain_graph=True)
    gc.collect()
    return [not each.expired() for each in batches[-4:]]


@pytest.mark.parametrize("make_cache", CACHES.values(), ids=CACHES)
def test_a_cache_that_fills_after_the_call(make_cache):
    models = []

    def make():
        models.append(Model(make_cache))
        return jobs.training(models[-1], shape=SHAPE)

    jobs.check_trains_as_without_a_plan(make, prepare, steps=1)
    assert alive_after_unfinished_steps(lambda: models[-1](torch.randn(SHAPE)), models[-1].batches) == [False] * 4


class Reporting(Block):
    def __init__(self, report):
        super().__init__()
        self.report = report

    def forward(self, x, target):
        self.report(target, (x * self.down.bias).mean())
        return super().forward(x)


class Locked:
    def __init__(self):
        self.lock, self.results = threading.Lock(), []


def reporting_model(make_target, report):
    """Return a model, a function that runs it with a new argument that gains results, and its batches so far."""
    model, batches = jobs.stack(partial(Reporting, report), 4), []

    def forward():
        target, x = make_target(), torch.randn(SHAPE)
        batches.append(StorageWeakRef(x.untyped_storage()))
        return reduce(lambda x, block: block(x, target), model, x)

    return model, forward, batches


def test_a_deque_that_gains_results():
    model, forward, batches = reporting_model(collections.deque, collections.deque.append)
    prepare(model, lambda: forward().sum().backward())
    assert alive_after_unfinished_steps(forward, batches) == [False] * 4


@pytest.mark.parametrize(
    ("make_target", "report"),
    [
        pytest.param(Locked, lambda target, loss: target.results.append(loss), id="object with a lock"),
        pytest.param(lambda: [].append, lambda target, loss: target(loss), id="method of a list"),
        pytest.param(lambda: collector.add, lambda target, loss: target(loss.detach()), id="function"),
    ],
)
def test_an_argument_whose_changes_cannot_be_undone_rules_out_second_calls(make_target, report):
    model, forward, _ = reporting_model(make_target, report)
    assert "has a side effect" in str(jobs.refusal(model, lambda: forward().sum().backward()))


@pytest.mark.parametrize("passed", [lambda model: model, lambda model: model.forward], ids=["parent", "its method"])
def test_a_parent_among_the_arguments_may_change_before_backward(passed):
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = jobs.stack(partial(Reporting, lambda *_: None), 4)
            self.register_buffer("queue", torch.zeros(1 << 18))

        def forward(self, x):
            x = reduce(lambda x, block: block(x, passed(self)), self.blocks, x)
            self.queue[0] += 1
            return x

    jobs.check_trains_as_without_a_plan(lambda: jobs.training(Parent(), shape=SHAPE), prepare, steps=1)


def test_a_partial_hook_that_keeps_results_holds_only_the_latest_step():
    def keep(results, module, args, output):
        results["latest"] = output.mean()

    model, forward, batches = reporting_model(list, lambda *_: None)
    model[1].up.register_forward_hook(partial(keep, {}))
    prepare(model, lambda: forward().sum().backward())
    assert alive_after_unfinished_steps(forward, batches) == [False, False, False, True]


KEPT = {
    "tensor": lambda y: y,
    "list in a named tuple": lambda y: Pair([y], None),
    "distribution": lambda y: torch.distributions.Normal(y, 1.0),
}


@pytest.mark.parametrize("wrap", KEPT.values(), ids=KEPT)
def test_results_that_an_attribute_or_a_hook_keeps_hold_only_the_latest_step(wrap):
    class Keeping(Block):
        def middle(self, x):
            self.latest = wrap(x.mean())
            return super().middle(x)

    def hook(module, args, output):
        nonlocal seen
        seen = wrap(output.mean())

    def forward():
        batches.append(StorageWeakRef((x := torch.randn(SHAPE)).untyped_storage()))
        return model(x)

    model, batches, seen = jobs.stack(Keeping, 5), [], None
    model[1].up.register_forward_hook(hook)
    prepare(model, lambda: forward().square().mean().backward())
    assert alive_after_unfinished_steps(forward, batches) == [False, False, False, True]


def test_a_hook_on_a_result_in_an_attribute_runs_once():
    class Conditioned(Block):
        def middle(self, x):
            self.condition.first.register_hook(lambda grad: grad / 2)
            return super().middle(x * self.condition.first * self.condition.first.gain)

    def make():
        model, batch = jobs.stack(Conditioned, 5), torch.randn(SHAPE)

        def call(x, block):
            block.condition = Pair(block.up.bias + 1, None)
            block.condition.first.gain = 2
            return block(x)

        return model, lambda: reduce(call, model, batch).square().mean().backward(), list

    jobs.check_trains_as_without_a_plan(make, prepare, steps=1)


def test_a_view_of_a_weight_that_only_inference_uses():
    """After an update of the weight, autograd raises if anything asks for the node of such a view."""

    class Caching(Block):
        def forward(self, x, unused):
            return super().forward(x)

    def make():
        model, batch = jobs.stack(Caching, 5), torch.randn(SHAPE)
        with torch.no_grad():
            for block in model:
                block.transposed = block.up.weight.t()
                block.up.weight.mul_(0.5)
        forward = partial(reduce, lambda x, block: block(x, block.transposed), model, batch)
        return model, lambda: forward().square().mean().backward(), list

    jobs.check_trains_as_without_a_plan(make, prepare, steps=1)


def test_planning_loads_no_value_of_a_lazy_dict():
    class Lazy(dict):
        def values(self):
            raise ImportError

    model = jobs.stack(Block, 4)
    model[0].table = Lazy()
    prepare(model, jobs.job(model, shape=SHAPE).step)
