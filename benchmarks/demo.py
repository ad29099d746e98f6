"""Train a small transformer with and without checkpoint-scope, and compare memory and gradients."""

from __future__ import annotations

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


def train(model: nn.Module) -> Run:
    """Teach the model to give each token's successor in the vocabulary."""
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)

    def forward() -> Tensor:
        tokens = torch.randint(VOCABULARY, (4, 64))
        return F.cross_entropy(model(tokens).flatten(0, 1), (tokens.flatten() + 1) % VOCABULARY)

    losses, gradients = [], []
    for _ in range(STEPS):
        optimizer.zero_grad(set_to_none=False)
        loss = forward()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        gradients += [parameter.grad.clone() for parameter in model.parameters() if parameter.grad is not None]
    with measure_memory() as step:
        forward().backward()
    with measure_memory() as forward_only:
        awaiting_backward = forward()
    del awaiting_backward
    return Run(losses, gradients, forward_only.retained, step.peak)


def main() -> int:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler logs each start and stop.
    plain = train(new_model())
    runs = {"plain PyTorch": plain}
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
    print("\nEvery gradient of every step is equal to plain PyTorch's.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
