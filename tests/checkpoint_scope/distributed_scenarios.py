"""The program that each rank runs in test_distributed.py.

Each scenario runs with and without the checkpoint scope, and the two runs must agree.
"""

import datetime
import functools
import gc
import importlib
import json
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.multiprocessing.reductions import StorageWeakRef

import checkpoint_scope
from benchmarks.fit.measure import peak_of
from tests.checkpoint_scope.oracle import hooks_are_on
from tests.checkpoint_scope.planner import jobs, kernel_blocks
from tests.checkpoint_scope.program_runtime import describe

WIDTH = 8
SCENARIOS = {}


class Trial:
    """One run of a scenario, with the scope on or off."""

    def __init__(self, enabled):
        self.scope = functools.partial(checkpoint_scope.gradient_checkpoint_scope, enabled=enabled)
        self.apply = functools.partial(checkpoint_scope.apply, enabled=enabled)
        self.enabled, self.watched, self.stored, self.seen = enabled, [], [], []

    def watch(self, tensor):
        self.watched.append(StorageWeakRef(tensor.untyped_storage()))
        return tensor

    def backward(self, output):
        self.stored += [not ref.expired() for ref in self.watched]
        self.watched.clear()
        output.float().square().mean().backward()
        self.note(output)

    def note(self, *tensors):
        self.seen.append(describe([t.to_local() if hasattr(t, "to_local") else t for t in tensors]))

    def train(self, model, forward=None):
        torch.manual_seed(1 + dist.get_rank())
        for _ in range(3):
            self.backward((forward or model)(torch.randn(4, WIDTH)))
            self.note(*(parameter.grad for parameter in model.parameters()), *model.buffers())
            with torch.no_grad():
                for parameter in model.parameters():
                    if parameter.grad is not None:
                        parameter.sub_(parameter.grad, alpha=0.1)
            model.zero_grad()


class Block(nn.Module):
    def __init__(self, trial, norm=nn.LayerNorm):
        super().__init__()
        self.watch = trial.watch
        self.norm, self.up, self.down = norm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.watch(F.dropout(F.gelu(self.up(self.norm(x))), 0.25)))


def blocks(trial, **options):
    return nn.Sequential(*(Block(trial, **options) for _ in range(3)))


def scenario(function=None, *, saves=True, repeats_collectives=False, **variants):
    """Register `function` as a scenario, once for each named dict of arguments in `variants`.

    If `saves` is true, the scope must have freed every tensor passed to `trial.watch` before backward starts. If
    `repeats_collectives` is true, backward calls a block again and so may run more collectives than plain autograd.
    """
    if function is None:
        return functools.partial(scenario, saves=saves, repeats_collectives=repeats_collectives, **variants)
    for name, arguments in (variants or {"": {}}).items():
        variant = functools.partial(function, **arguments)
        SCENARIOS[f"{function.__name__}_{name}".rstrip("_")] = variant, saves, repeats_collectives
    return function


@scenario(
    default={},
    expensive={"keep": "expensive"},
    verify={"verify": True},
)
def ddp_blocks(trial, **options):
    model = blocks(trial)
    trial.apply(model, Block, **options)
    trial.train(nn.parallel.DistributedDataParallel(model))


@scenario(static_graph={"static_graph": True}, bucket_view={"gradient_as_bucket_view": True, "bucket_cap_mb": 0.001})
def ddp_with(trial, **options):
    model = nn.parallel.DistributedDataParallel(blocks(trial), **options)
    trial.apply(model, Block)
    trial.train(model)


@scenario
def ddp_shared_and_unused(trial):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = blocks(trial)

        def forward(self, x):
            block = self.blocks[dist.get_rank()]
            return block(block(x))

    model = Net()
    trial.apply(model, Block)
    trial.train(nn.parallel.DistributedDataParallel(model, find_unused_parameters=True))


@scenario
def ddp_batch_norm_and_accumulation(trial):
    """DDP overwrites the buffers at the start of each synchronised forward."""
    model = nn.parallel.DistributedDataParallel(blocks(trial, norm=nn.BatchNorm1d))
    trial.apply(model, Block)

    def forward(x):
        with model.no_sync():
            trial.backward(model(x.flip(0) * 2))
        return model(x)

    trial.train(model, forward)


@scenario
def ddp_two_forwards_with_a_buffer(trial):
    """DDP overwrites the buffer between the two forward passes. https://github.com/pytorch/pytorch/issues/22095"""

    class Shifted(Block):
        def forward(self, x):
            return super().forward(x + self.shift)

    block = Shifted(trial)
    block.register_buffer("shift", torch.arange(float(WIDTH)))
    trial.apply(nn.Sequential(block), Shifted)
    model = nn.parallel.DistributedDataParallel(block)
    trial.train(model, lambda x: model(x) + model(x * 2))
    assert not model._forward_pre_hooks


@scenario
def ddp_inside_scope(trial):
    model = nn.parallel.DistributedDataParallel(blocks(trial, norm=nn.BatchNorm1d))
    trial.train(model, trial.scope()(model.__call__))


def all_reduce(x):
    dist.all_reduce(x)
    return x


def all_reduce_later(x):
    work = dist.all_reduce(x, async_op=True)
    work.wait()
    return x


def broadcast(x):
    dist.broadcast(x[:2], src=1)
    return x


def all_gather(x):
    parts = [torch.zeros_like(x) for _ in range(2)]
    dist.all_gather(parts, x)
    return parts[1 - dist.get_rank()]


def send_and_receive(x):
    received, other = torch.zeros_like(x), 1 - dist.get_rank()
    for work in [dist.isend(x, other), dist.irecv(received, other)]:
        work.wait()
    return received


def functional_all_reduce(x):
    collectives = importlib.import_module("torch.distributed._functional_collectives")
    return collectives.all_reduce(x, "sum", dist.group.WORLD) + 0


EXCHANGES = all_reduce, all_reduce_later, broadcast, all_gather, send_and_receive, functional_all_reduce


@scenario(**{exchange.__name__: {"exchange": exchange} for exchange in EXCHANGES})
def collective(trial, exchange):
    """A tensor computed from a collective's result is still freed, and backward does not repeat the collective."""
    torch.manual_seed(dist.get_rank())
    weight, data = torch.randn(4, WIDTH, requires_grad=True), torch.randn(4, WIDTH)
    with trial.scope():
        local = data.sin()
        before = local.cos()
        received = exchange(local)
        after = trial.watch(received.tanh())
    output = before * weight + received * weight + after * weight
    del local, before, received, after
    trial.backward(output)
    trial.note(weight.grad)


@scenario(saves=False)
def collective_after_scope(trial):
    """A collective writes to a tensor from the scope without incrementing the tensor's version counter."""
    torch.manual_seed(dist.get_rank())
    weight = torch.randn(4, WIDTH, requires_grad=True)
    with trial.scope():
        local = torch.randn(4, WIDTH).sin()
    output = all_reduce(local) * weight
    del local
    trial.backward(output)
    trial.note(weight.grad)


def fsdp():
    public = importlib.import_module("torch.distributed.fsdp")
    return public if hasattr(public, "fully_shard") else importlib.import_module("torch.distributed._composable.fsdp")


def shard(model, parts=(), **options):
    """Make an FSDP unit of each of `parts`, of each block and of the model, in that order."""
    mesh = importlib.import_module("torch.distributed.device_mesh").init_device_mesh("cpu", (2,))
    for module in [*parts, *model, model]:
        fsdp().fully_shard(module, mesh=mesh, **options)
    return model


@scenario(default={}, expensive={"keep": "expensive"}, verify={"verify": True})
def fsdp_blocks(trial, **options):
    model = blocks(trial)
    trial.apply(model, Block, **options)
    trial.train(shard(model))


@scenario(resharded={}, kept_gathered={"reshard_after_forward": False})
def fsdp_applied_after_sharding(trial, **options):
    model = shard(blocks(trial), **options)
    trial.apply(model, Block)
    trial.train(model)


@scenario
def fsdp_mixed_precision(trial):
    model = blocks(trial)
    trial.apply(model, Block)
    trial.train(shard(model, mp_policy=fsdp().MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)))


@scenario(saves=False)
def fsdp_inside_scope(trial):
    """The weights are gathered and freed while the scope is open."""
    model = shard(blocks(trial))
    trial.train(model, trial.scope()(model.__call__))


@scenario(saves=False)
def fsdp_result_used_by_next_unit(trial):
    """Each layer saves the previous layer's output, and runs backward while that layer's weights are still sharded."""
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4)))
    trial.apply(model, nn.Linear)
    trial.train(shard(model))


def fit_and_train(trial, model):
    """Plan with `fit`, then train. Rank 0 uses the lowest possible budget and rank 1 more, so their plans differ."""
    batch = torch.randn(256 * (1 + dist.get_rank()), WIDTH)

    def step():
        model(batch).float().square().mean().backward()
        trial.watched.clear()

    def planned(peak):
        before = jobs.snapshot(model)
        try:
            return checkpoint_scope.fit(model, step, peak=peak)
        finally:
            assert jobs.snapshot(model) == before, "planning left a trace"

    with pytest.raises(checkpoint_scope.BudgetError) as refusal:
        planned(1)
    step()
    plan = planned(refusal.value.floor * (1 + dist.get_rank() / 4))
    step()
    # In about one step in eight, the profiler misses a free in gloo's thread. So take the lowest of several peaks.
    peak = min(peak_of(step) for _ in range(5))
    assert plan.names and 0.97 * plan.peak <= peak <= plan.budget, f"the peak was {peak} under {plan}"
    if not trial.enabled:
        plan.remove()
    trial.train(model)


@scenario(
    saves=False,
    default={},
    static_graph={"static_graph": True},
    bucket_view={"gradient_as_bucket_view": True},
    unused={"find_unused_parameters": True},
)
def ddp_fit(trial, **options):
    fit_and_train(trial, nn.parallel.DistributedDataParallel(blocks(trial, norm=nn.BatchNorm1d), **options))


@scenario(saves=False)
def ddp_fit_with_a_communication_hook_and_an_optimizer(trial):
    """PowerSGD has state that `fit` must restore: a step count, and an error that it carries to the next step."""
    weights = []
    for is_planned in (False, True):
        torch.manual_seed(0)
        model, batch = nn.parallel.DistributedDataParallel(blocks(trial)), torch.randn(256, WIDTH) + dist.get_rank()
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        optimizer = torch.optim.Adam(model.parameters())

        def step(model=model, batch=batch):
            model(batch).square().mean().backward()
            trial.watched.clear()

        if is_planned:
            assert jobs.fit_at_floor(model, step, optimizer=optimizer).names
        for _ in range(4):
            step(), optimizer.step(), optimizer.zero_grad()
        weights.append(list(model.parameters()))
    assert state.error_dict and jobs.same(*weights)


@scenario(saves=False, resharded={}, kept_gathered={"reshard_after_forward": False})
def fsdp_fit(trial, **options):
    fit_and_train(trial, shard(blocks(trial), **options))


@scenario(saves=False)
def fsdp_fit_after_evaluation(trial):
    """A forward pass with no backward leaves the root's parameters gathered."""
    model = shard(blocks(trial).append(nn.Linear(WIDTH, WIDTH)), reshard_after_forward=False)
    with torch.no_grad():
        model(torch.ones(WIDTH))
    checkpoint_scope.fit(model, lambda: model(torch.ones(WIDTH)).sum().backward(), peak="1GiB")
    trial.train(model)


class Compilable(nn.Module):
    def __init__(self, communicates):
        super().__init__()
        self.up, self.down, self.communicates = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH), communicates
        self.register_buffer("load", torch.zeros(4 * WIDTH))

    def forward(self, x):
        hidden = F.gelu(self.up(x))
        if self.communicates:
            self.load += hidden.detach().mean(0)
            dist.all_reduce(self.load)
        return x + self.down(hidden)


def fit_compiled_blocks(trial, communicates, wrap):
    """Rank 0 plans near its floor, and rank 1 with a budget that needs no recomputation. Return the plan."""
    model, batch = nn.Sequential(*(Compilable(communicates) for _ in range(3))), torch.randn(512, WIDTH)
    for block in model:
        block.compile(backend="aot_eager")
    wrap(model)

    def step():
        model(batch).square().mean().backward()

    step()
    floor = jobs.refusal(model, step).floor
    plan = checkpoint_scope.fit(model, step, peak=floor * (1.05 + 2 * dist.get_rank()))
    if not trial.enabled:
        plan.remove()
    step()
    trial.note(*(parameter.grad for parameter in model.parameters()), *model.buffers())
    return plan


@scenario(saves=False, repeats_collectives=True)
def compiled_blocks_with_a_collective_are_recomputed_on_every_rank(trial):
    assert len(fit_compiled_blocks(trial, True, lambda model: None).names) == 3


@scenario(saves=False)
def fsdp_fit_compiled_blocks(trial):
    assert bool(fit_compiled_blocks(trial, False, shard).names) == (dist.get_rank() == 0)


@scenario(saves=False, repeats_collectives=True)
def fsdp_unit_within_a_block_that_is_called_again(trial):
    model = jobs.stack(kernel_blocks.Block, 3)
    if trial.enabled:
        checkpoint_scope.Plan.load(Path(sys.argv[2], "second-calls.json"), model)
    shard(model, [block.up for block in model])
    trial.backward(model(torch.randn(kernel_blocks.SHAPE)))
    trial.note(*(parameter.grad for parameter in model.parameters()), *model.buffers())


def observe(function, enabled):
    torch.manual_seed(0)
    trial, start = Trial(enabled), dist.group.WORLD._get_sequence_number_for_group()
    function(trial)
    trial.note(torch.get_rng_state())
    return trial, dist.group.WORLD._get_sequence_number_for_group() - start


def check(function, saves, repeats_collectives):
    plain, collectives = observe(function, enabled=False)
    scoped, scoped_collectives = observe(function, enabled=True)
    counts = f"{scoped_collectives} collectives against {collectives}"
    assert scoped_collectives >= collectives > 0 and (repeats_collectives or scoped_collectives == collectives), counts
    assert scoped.seen == plain.seen, "outputs, gradients, buffers or RNG state differ"
    if saves:
        assert plain.stored and all(plain.stored), "plain autograd must store what the scenario watches"
        assert not any(scoped.stored), f"{sum(scoped.stored)} of {len(scoped.stored)} tensors were not dropped"
    assert not hooks_are_on(), "saved-tensor hooks were left on"


def main(rank, folder, *names):
    torch.set_num_threads(1)
    gc.disable()
    store = dist.FileStore(str(Path(folder, "store")), 2)
    dist.init_process_group("gloo", store=store, rank=int(rank), world_size=2, timeout=datetime.timedelta(seconds=120))
    failures = {}
    for name in names:
        try:
            check(*SCENARIOS[name])
            failures[name] = None
        except Exception:
            failures[name] = traceback.format_exc()
        Path(folder, f"rank{rank}.json").write_text(json.dumps(failures))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
