"""Measure `checkpoint_scope.fit` with torch's profiler, and check its targets."""

from __future__ import annotations

import argparse
import os

import torch

from benchmarks import pages
from benchmarks.fit import architectures, curves, step_time

PLOT = "benchmarks-fit.png"
PAGE = pages.BENCHMARKS.with_name("benchmarks-fit.md")
CURVE, TIME = "curve", "time"


def parse() -> argparse.Namespace:
    cases = [CURVE, TIME, *architectures.KINDS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fit", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases, metavar="CASE", help="of %(choices)s")
    parser.add_argument("--budgets", type=int, default=5, help="for each model (default: %(default)s)")
    parser.add_argument("--write-docs", action="store_true", help="rewrite the results and the plot in docs/")
    options = parser.parse_args()
    if options.budgets < 2:
        parser.error("--budgets must be at least 2: the floor, and the peak of a plain step")
    if options.write_docs and set(options.cases) != set(cases):
        parser.error("--write-docs replaces all the results in docs/, so it cannot be used with a subset")
    return options


def main() -> None:
    options = parse()
    torch.set_num_threads(1)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # stop the profiler from logging each start and stop
    sections = [pages.hardware(["cpu"], ["transformers"])]
    verdicts: list[pages.Verdict] = []
    sweeps = []
    for name in options.cases:
        if name in architectures.KINDS:
            print(f"Planning for {name}", flush=True)
            sweeps.append(architectures.sweep(name, options.budgets))
    if CURVE in options.cases:
        print("Measuring the Llama's curves", flush=True)
        measured = curves.measure()
        verdicts += curves.verdicts(measured)
        picture = f"![Matmul FLOPs against peak memory for each method]({PLOT})"
        sections += ["## Peak against work", picture, curves.results(measured)]
        if options.write_docs:
            curves.plot(measured, pages.BENCHMARKS.with_name(PLOT))
    if TIME in options.cases:
        print("Timing the Llama's steps", flush=True)
        timings = step_time.measure()
        verdicts += step_time.verdicts(timings)
        sections += ["## Step time at equal memory", step_time.results(timings)]
    if sweeps:
        verdicts += architectures.verdicts(sweeps)
        sections += ["## Floors and budgets", architectures.summary(sweeps), architectures.results(sweeps)]
    print("", *sections, pages.target_table(verdicts), sep="\n\n")
    if options.write_docs:
        pages.rewrite(PAGE, "fit", "\n\n".join(sections))


if __name__ == "__main__":
    main()
