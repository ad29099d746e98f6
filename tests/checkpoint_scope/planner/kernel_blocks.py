"""Sample blocks with results that a scope has to store, so that `fit` considers calling them a second time.

Most are variants of `Block` that have one side effect each.
"""

import itertools
import random
import threading

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tests.checkpoint_scope.planner import collector, jobs

SHAPE = (1024, 16)
CALLS = 0
data = itertools.count()
SETTINGS = {"scale": 1.0}
LOG = []
BORROWED = nn.BatchNorm1d(64, affine=False)
GENERATOR = random.Random(0)
NOISE = np.random.default_rng(0).random  # a method written in C, whose generator no snapshot can reach
ADJACENCY = (torch.eye(1024) + torch.eye(1024).roll(1, 0)).to_sparse()


class Kernel(torch.autograd.Function):
    """Stands for a hand-written kernel: it touches a pointer, so `fit` cannot tell that it is plain torch code."""

    @staticmethod
    def forward(ctx, x):
        x.data_ptr()
        ctx.save_for_backward(y := x.tanh())
        return y

    @staticmethod
    def backward(ctx, grad):
        (y,) = ctx.saved_tensors
        return grad * (1 - y.square())


class Counting(Kernel):
    calls = 0

    @staticmethod
    def forward(ctx, x):
        Counting.calls += 1
        return Kernel.forward(ctx, x)


class NoisyGradient(Kernel):
    """Its result is the same in each call. What it saves is not."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.tanh() * NOISE())
        return x.tanh()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.BatchNorm1d(16), nn.Linear(16, 64), nn.Linear(64, 16)
        self.calls = 0

    def middle(self, x):
        return Kernel.apply(x) * SETTINGS["scale"]

    def forward(self, x):
        self.calls += 1
        return x + F.dropout(self.down(self.middle(self.up(self.norm(x)))), 0.1)


class Leaky(Block):
    def middle(self, x):
        return F.rrelu(x, training=True)


class Sparse(Block):
    def middle(self, x):
        return torch.sparse.mm(ADJACENCY, x).relu()


class Logging(Block):
    def middle(self, x):
        LOG.append(x.detach().mean())
        return super().middle(x)


class Counted(Block):
    def middle(self, x):
        return Counting.apply(x)


class Noisy(Block):
    def middle(self, x):
        return NoisyGradient.apply(x)


class Borrowing(Block):
    def middle(self, x):
        return super().middle(BORROWED(x))


class Averaging(Block):
    def __init__(self):
        super().__init__()
        self.average = nn.Parameter(torch.zeros(64), requires_grad=False)

    def middle(self, x):
        self.average.data.lerp_(x.detach().mean(0), 0.1)
        return super().middle(x)


class Binary(Block):
    def middle(self, x):
        full, self.up.bias.data = self.up.bias.data, self.up.bias.data.sign()
        x, self.up.bias.data = x * self.up.bias, full
        return super().middle(x)


class Drawing(Block):
    def middle(self, x):
        GENERATOR.random()
        return super().middle(x)


class Hooking(Block):
    def forward(self, x):
        if x.requires_grad:
            x.register_hook(lambda grad: grad / 2)
        return super().forward(x)


class Scaling(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(64))

    def middle(self, x):
        self.scale.lerp_(x.detach().std(0), 0.1)
        return super().middle(x / self.scale)


class InPlace(Block):
    def forward(self, x):
        return super().forward(x.mul_(0.5) if x.requires_grad else x)


class Registry:
    losses = 0

    @classmethod
    def add(cls):
        cls.losses += 1


class Registering(Block):
    def middle(self, x):
        Registry.add()
        return super().middle(x)


class Collecting(Block):
    def middle(self, x):
        collector.add(x.detach().mean())
        return super().middle(x)


class Tracker:
    def add(self, loss):
        from tests.checkpoint_scope.planner import collector as imported_late

        imported_late.LOSSES.append(loss)


class Tracking(Block):
    tracker = Tracker()

    def middle(self, x):
        self.tracker.add(x.detach().mean())
        return super().middle(x)


class Numbered(Block):
    """It uses an iterator only while it is built, and `.data` has the name of a global iterator."""

    def __init__(self):
        super().__init__()
        self.number = next(data)

    def middle(self, x):
        return super().middle(x + self.up.bias.data)


class Numbering(Block):
    def middle(self, x):
        next(data)
        return super().middle(x)


class Decorated(Block):
    @staticmethod
    @torch.no_grad()
    def count():
        global CALLS
        CALLS += 1

    def middle(self, x):
        self.count()
        return super().middle(x)


class Iterating(Block):
    def __init__(self):
        super().__init__()
        self.numbers = itertools.cycle([1, 2])

    def middle(self, x):
        next(self.numbers)
        return super().middle(x)


class LockedMeter:
    def __init__(self):
        self.count, self.lock = 0, threading.Lock()


class Metered(Block):
    def __init__(self):
        super().__init__()
        self.meter = LockedMeter()

    def middle(self, x):
        self.meter.count += 1
        return super().middle(x)


class AveragingLater(Averaging):
    def middle(self, x):
        return Averaging.middle(self, x) if self.calls > 1 else Block.middle(self, x)


class Reassigning(Averaging):
    def middle(self, x):
        self.average.data = self.average.data.lerp(x.detach().mean(0), 0.1)
        return Block.middle(self, x)


class Swapping(Block):
    """Its second call stops within the last matmul, before the layer has put the weight and the setting back."""

    def __init__(self):
        super().__init__()
        self.down.requires_grad_(False)

    def forward(self, x):
        hidden = self.middle(self.up(x)) * 2
        full, self.down.weight.data = self.down.weight.data, self.down.weight.data.sign()
        torch.set_default_dtype(torch.float64)
        y = hidden * self.up.bias @ self.down.weight.t()
        torch.set_default_dtype(torch.float32)
        self.down.weight.data = full
        return x + y / 100


class Freezing(Block):
    """Its second call stops before the layer has unfrozen its weights."""

    def forward(self, x):
        hidden = self.middle(self.up(x))
        y = self.down(hidden)
        self.down.requires_grad_(False)
        z = self.down(hidden.sin()).tanh()
        self.down.requires_grad_(True)
        return x + y + z


class DrawingGlobally(Block):
    def middle(self, x):
        np.random.seed(0)
        return super().middle(x * random.random() * np.random.rand())


class HookingNode(Block):
    def forward(self, x):
        if x.requires_grad:
            x.grad_fn.register_prehook(lambda grads: (grads[0] / 2,))
        return super().forward(x)


class ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, (grad * x).sum(0) * weight.multiplier


class WithWeightAttribute(Block):
    def middle(self, x):
        self.up.bias.multiplier = 10
        return ScaledGradient.apply(super().middle(x), self.up.bias)


class LookingUp(Block):
    """The op of an EmbeddingBag leaves parts of what it saves unwritten, so two calls would have different hashes."""

    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(2, 64)

    def middle(self, x):
        return super().middle(x + self.bag((x[:, :2] > 0).long()))


def job(kind=Block, device="cpu"):
    return jobs.job(jobs.stack(kind, 6), shape=SHAPE, device=device)


def calls_again(plan):
    return "running its forward again" in str(plan)
