"""Format the benchmark's results as Markdown tables, and plot them."""

from __future__ import annotations

import importlib
import statistics
from pathlib import Path

from benchmarks.pages import MIB, table
from benchmarks.scope.measure import Comparison
from benchmarks.scope.methods import BASELINE, METHODS
from benchmarks.scope.workloads import NETWORKS


def _quartiles(values: list[float]) -> list[float]:
    return statistics.quantiles(values, n=4, method="inclusive")


def comparison_table(comparison: Comparison) -> str:
    rows = []
    for name, result in comparison.results.items():
        low, middle, high = _quartiles(result.ratios(comparison.results[BASELINE]))
        fast, median, slow = (1000 * seconds for seconds in _quartiles(result.seconds))
        digits = 0 if median >= 100 else 1 if median >= 10 else 2
        rows.append(
            [
                METHODS[name].label,
                f"{result.held / MIB:.2f}",
                f"{result.peak / MIB:.2f}",
                f"{median:.{digits}f} ({fast:.{digits}f} to {slow:.{digits}f})",
                "1" if name == BASELINE else f"{middle:.2f} ({low:.2f} to {high:.2f})",
                f"no: {', '.join(result.differs)}" if result.differs else "yes",
            ]
        )
    rows += [[METHODS[name].label, *"----", f"fails: `{error[:100]}`"] for name, error in comparison.errors.items()]
    header = ["Method", "Held, MiB", "Peak, MiB", "Step, ms", "Relative time", "Exact"]
    return f"### {comparison.case}\n\n{table(header, rows)}"


def plot(comparisons: list[Comparison], path: Path) -> None:
    """Plot peak memory against relative step time, with one panel for each full-size network, and save it to `path`."""
    shown = [c for c in comparisons if c.case.model in NETWORKS and not c.case.small]
    rows = -(-len(shown) // 3)
    figure = importlib.import_module("matplotlib.figure").Figure(figsize=(12, 3.6 * rows + 1.2), layout="constrained")
    colours = {"checkpoint-scope": "#0072b2", "torch": "#d55e00", "torch-remat": "#009e73", "returnn": "#cc79a7"}
    legend = {}
    for position, comparison in enumerate(shown, start=1):
        axes = figure.add_subplot(rows, min(len(shown), 3), position)
        for (name, method), marker in zip(METHODS.items(), "Xos^soDv^", strict=True):
            if result := comparison.results.get(name):
                low, middle, high = _quartiles(result.ratios(comparison.results[BASELINE]))
                colour = "black" if name == BASELINE else colours[method.distribution]
                peak, style = result.peak / MIB, {"marker": marker, "color": colour, "markersize": 8, "linestyle": ""}
                axes.plot([low, high], [peak, peak], color=colour, linewidth=1, alpha=0.5)
                axes.plot(middle, peak, markerfacecolor="white" if result.differs else colour, **style)
                (legend[method.label],) = axes.plot([], [], **style)
        axes.set(title=str(comparison.case), xlabel="step time, relative to no checkpointing", ylabel="peak, MiB")
        axes.set_ylim(0, 1.08 * max(result.peak for result in comparison.results.values()) / MIB)
        axes.grid(alpha=0.25)
    note = "Lower left is better. Lines span the quartiles. A hollow marker is not bit-exact."
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=3, frameon=False, title=note)
    figure.savefig(path, dpi=100)
