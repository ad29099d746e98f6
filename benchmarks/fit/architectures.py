"""Benchmark `fit` on many small models.

For each model, compare the lowest peak memory that `fit` can reach (the *floor*) with that of ordinary checkpointing.
Then try budgets from the floor up to the peak without any checkpointing.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from benchmarks.fit import plain_models, transformers_models
from benchmarks.fit.measure import Fitted, Workload, fitted, seconds_of
from benchmarks.pages import MIB, Verdict, table

#: Maps each model's name to its category in the results table.
KINDS = {
    **{name: kind for kind, (_, names) in transformers_models.KINDS.items() for name in names.split()},
    "llama-48": "48 blocks",
    **dict.fromkeys(plain_models.MODELS, "plain torch"),
}


@dataclass(frozen=True)
class Sweep:
    name: str
    plain: int
    floor: int
    #: The peak memory with the checkpointing that the model's own library offers, or None if it offers none.
    checkpointed: int | None
    step_seconds: float
    fits: list[Fitted]

    @property
    def planning_seconds(self) -> float:
        return max(fit.planning_seconds for fit in self.fits)

    @property
    def worst_error(self) -> float:
        return max(abs(fit.predicted / fit.measured - 1) for fit in self.fits)


def build(name: str) -> Workload:
    torch.manual_seed(0)
    if name == "llama-48":
        return transformers_models.build("llama", num_hidden_layers=48)
    return plain_models.MODELS[name]() if name in plain_models.MODELS else transformers_models.build(name)


def sweep(name: str, budgets: int) -> Sweep:
    workload = build(name)
    workload.step()
    plain, gradients = workload.run()
    step_seconds = statistics.median(seconds_of(workload.step) for _ in range(3))
    floor = workload.floor()
    fits = [fitted(workload, floor + (plain - floor) * n // (budgets - 1), gradients) for n in range(budgets)]
    checkpointed = None
    if workload.use_checkpointing is not None:
        workload.use_checkpointing()
        checkpointed, _ = workload.run()
    return Sweep(name, plain, floor, checkpointed, step_seconds, fits)


def results(sweeps: Sequence[Sweep]) -> str:
    header = ["Model", "Kind", "Plain, MiB", "Checkpointed, MiB", "Floor, MiB", "Floor / checkpointed"]
    rows = [
        [
            each.name,
            KINDS[each.name],
            f"{each.plain / MIB:.1f}",
            "none" if each.checkpointed is None else f"{each.checkpointed / MIB:.2f}",
            f"{each.floor / MIB:.2f}",
            "" if each.checkpointed is None else f"{each.floor / each.checkpointed:.2f}",
            f"{each.step_seconds:.2f}",
            f"{each.planning_seconds:.1f}",
        ]
        for each in sweeps
    ]
    return table([*header, "Step, s", "Planning, s"], rows)


def summary(sweeps: Sequence[Sweep]) -> str:
    fits = [fit for each in sweeps for fit in each.fits]
    return (
        f"Of {len(fits)} plans for {len(sweeps)} models, {sum(fit.measured <= fit.budget for fit in fits)} stayed "
        f"within their budget and {sum(fit.is_exact for fit in fits)} gave bit-identical gradients. `plan.peak` was "
        f"at most {max(each.worst_error for each in sweeps):.1%} from the measured peak."
    )


def verdicts(sweeps: Sequence[Sweep]) -> Iterator[Verdict]:
    compared = [each for each in sweeps if each.checkpointed is not None]
    for target, among, holds in (
        ("Within every budget", sweeps, lambda s: all(fit.measured <= fit.budget for fit in s.fits)),
        ("Prediction within 3%", sweeps, lambda s: s.worst_error <= 0.03),
        ("Gradients bit-identical", sweeps, lambda s: all(fit.is_exact for fit in s.fits)),
        ("Never above plain", sweeps, lambda s: all(fit.measured <= s.plain for fit in s.fits)),
        ("Floor at most 1.03 of the usual checkpointing", compared, lambda s: s.floor <= 1.03 * s.checkpointed),
        ("Planning at most ten steps and a second", sweeps, lambda s: s.planning_seconds <= 10 * s.step_seconds + 1),
    ):
        failed = [each.name for each in among if not holds(each)]
        measured = f"{len(among) - len(failed)} of {len(among)}" + (f"; not {', '.join(failed)}" if failed else "")
        yield Verdict("Models", target, measured, not failed)
