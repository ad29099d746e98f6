"""Train a small transformer with and without checkpoint-scope, and compare memory and gradients."""

from __future__ import annotations

import functools
import os
import sys
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import checkpoint_scope
from torch_test_utils import measure_memory

STEPS, WIDTH, VOCABULARY = 5, 128, 64
MIB = 2**20


@dataclass(frozen=True)
class Run:
    losses: list[float]
    gradients: list[Tensor]
    held: int
    peak: int


def new_model() -> nn.Module:
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, activation="gelu", batch_first=True) for _ in range(6)]
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY))


def loss_of(model: nn.Module) -> Tensor:
    """Return the loss on a random batch. The toy task is to predict `token + 1` for each token."""
    tokens = torch.randint(VOCABULARY, (4, 64))
    return F.cross_entropy(model(tokens).flatten(0, 1), (tokens.flatten() + 1) % VOCABULARY)


def forward_and_backward(model: nn.Module) -> None:
    loss_of(model).backward()


def train(model: nn.Module) -> Run:
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    losses, gradients = [], []
    for _ in range(STEPS):
        optimizer.zero_grad(set_to_none=False)
        loss = loss_of(model)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        gradients += [parameter.grad.clone() for parameter in model.parameters() if parameter.grad is not None]
    with measure_memory() as step:
        forward_and_backward(model)
    with measure_memory() as forward_only:
        awaiting_backward = loss_of(model)
    del awaiting_backward
    return Run(losses, gradients, forward_only.retained, step.peak)


def main() -> int:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # stop the profiler from logging each start and stop
    plain = train(new_model())
    runs, plans = {"plain PyTorch": plain}, []
    for percent in (60, 30):
        model = new_model()
        step = functools.partial(forward_and_backward, model)
        plans.append(checkpoint_scope.fit(model, step, peak=plain.peak * percent // 100))
        runs[f"fit(model, step, peak={percent}% of plain)"] = train(model)
    for label, keep in (('apply(model, Layer, keep="expensive")', "expensive"), ("apply(model, Layer)", None)):
        model = new_model()
        checkpoint_scope.apply(model, nn.TransformerEncoderLayer, keep=keep)
        runs[label] = train(model)

    print(f"A 6-layer transformer with dropout, trained for {STEPS} steps on the CPU with torch {torch.__version__}.\n")
    print(f"{'':39}{'held after forward':>20}{'peak':>12}{'loss':>19}  gradients")
    equal = {
        label: all(torch.equal(a, b) for a, b in zip(run.gradients, plain.gradients, strict=True))
        for label, run in runs.items()
    }
    for label, run in runs.items():
        verdict = "" if run is plain else "equal" if equal[label] else "DIFFERENT"
        memory = f"{run.held / MIB:16.1f} MiB{run.peak / MIB:8.1f} MiB"
        print(f"{label:39}{memory}{run.losses[0]:9.4f} -> {run.losses[-1]:.4f}  {verdict}".rstrip())
    if not all(equal.values()):
        return 1
    print(f"\nEvery gradient of every step is equal to plain PyTorch's. The second plan:\n\n{plans[-1]}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
