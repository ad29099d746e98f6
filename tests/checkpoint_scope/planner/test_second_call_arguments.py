"""A block that is called a second time gets its arguments and attributes as they were, and leaks none of them."""

import collections
import dataclasses
import gc
import types
from functools import partial, reduce

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from tests.checkpoint_scope.planner import jobs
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
