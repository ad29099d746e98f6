"""Compare checkpoint-scope with no checkpointing and with other libraries, and check its performance targets."""

from __future__ import annotations

import argparse
import os

import torch

from benchmarks import pages
from benchmarks.scope import measure, probes, report, targets
from benchmarks.scope.methods import METHODS
from benchmarks.scope.workloads import NETWORKS, SMALL_OPS, WORKLOADS, Case

PLOT = "benchmarks-scope.png"
PROBES = "probes"


def parse() -> argparse.Namespace:
    everything = {
        "cases": [*WORKLOADS, PROBES],
        "methods": list(METHODS),
        "precisions": ["fp32", "bf16"],
        "devices": ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"],
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scope", description=__doc__)
    for name, choices in everything.items():
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=choices, help="default: all")
    parser.add_argument("--rounds", type=int, default=9, help="timed steps for each method (default: %(default)s)")
    parser.add_argument("--write-docs", action="store_true", help="rewrite the results and the plot in docs/")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2, or the times have no spread")
    if options.write_docs and any(set(getattr(options, name)) != set(all_) for name, all_ in everything.items()):
        parser.error("--write-docs replaces all the results in docs/, so it cannot be used with a subset")
    return options


def cases(options: argparse.Namespace) -> list[Case]:
    emulated = measure.cpu_emulates_bf16()
    return [
        Case(model, precision, device, small=emulated and model in NETWORKS and (precision, device) == ("bf16", "cpu"))
        for device in options.devices
        for precision in options.precisions
        for model in options.cases
        if model != PROBES and (model not in SMALL_OPS or (precision, device) == ("fp32", "cpu"))
    ]


def main() -> None:
    options = parse()
    torch.set_num_threads(1)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # stop the profiler from logging each start and stop
    machine = pages.hardware(options.devices, ["transformers", "torch-remat", "returnn"])
    hardware = f"{machine} Each time is the median of {options.rounds} rounds."
    print(hardware, end="\n\n", flush=True)
    comparisons = []
    for case in cases(options):
        comparisons.append(measure.compare(case, options.methods, options.rounds))
        print(report.comparison_table(comparisons[-1]), end="\n\n", flush=True)
    probed = None
    if PROBES in options.cases:
        with measure.new_process(pristine=True) as process:
            probed = process.submit(probes.probe).result()
    print(pages.target_table(targets.verdicts(comparisons, probed)))
    if options.write_docs:
        picture = f"![Peak memory against step time for each method]({PLOT})"
        sections = [hardware, picture, *map(report.comparison_table, comparisons)]
        pages.rewrite(pages.BENCHMARKS, "scope", "\n\n".join(sections))
        report.plot(comparisons, pages.BENCHMARKS.with_name(PLOT))


if __name__ == "__main__":
    main()
