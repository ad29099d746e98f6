"""The text of a printed plan and of a refused budget."""

from collections import Counter
from collections.abc import Mapping, Set
from itertools import groupby

from .._report import format_size
from .contents import Contents


def flops(count: int) -> str:
    for unit, power in (("PFLOP", 15), ("TFLOP", 12), ("GFLOP", 9), ("MFLOP", 6), ("kFLOP", 3)):
        if count >= 10**power:
            return f"{count / 10**power:.1f} {unit}"
    return f"{count} FLOP"


def ops(counts: Counter[str], expensive: Set[str]) -> str:
    """Names the expensive ops, and counts the others."""
    named: Counter[str] = Counter()
    for name in sorted(counts.keys() & expensive):
        named["attention" if "attention" in name else "convolution" if "conv" in name else "matmul"] += counts[name]
    named["cheap op"] = counts.total() - named.total()
    parts = [f"{count} {kind}{'s' * (count > 1)}" for kind, count in named.items() if count]
    return ", ".join(parts) or "casts"


def plan(contents: Contents) -> str:
    name, peak, budget = contents.model.name, format_size(contents.peak), format_size(contents.budget)
    if not contents.blocks:
        lines = [f"Plan for {name}: nothing is recomputed. The peak is {peak}, within the budget of {budget}."]
    else:
        share = (
            f", {contents.extra_flops / contents.forward_flops:.0%} of a forward pass" if contents.forward_flops else ""
        )
        lines = [
            f"Plan for {name}: peak {peak} (budget {budget}, {format_size(contents.curve[-1].peak)} without a plan)",
            f"Extra work: {flops(contents.extra_flops)} a step{share}",
        ]
        rows = [("block", "recomputes", "extra work")]
        same = groupby(contents.blocks, lambda block: (block.name.rpartition(".")[0], block.summary, block.extra_flops))
        for (_, summary, each), group in same:
            names = [block.name or name for block in group]
            rows.append((_listed(names), summary, flops(each) + " each" * (len(names) > 1)))
        widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
        lines += [f"  {where:{widths[0]}}  {what:{widths[1]}}  {work}" for where, what, work in rows]
    if not contents.counts_workspace:
        lines.append("Another profiler was on during planning, so the peaks leave out the workspace of kernels.")
    return "\n".join(lines)


def _listed(names: list[str]) -> str:
    """The names of some siblings.

    >>> _listed(["layers.0", "layers.1", "layers.2"]), _listed(["layers.0", "layers.2"])
    ('layers.0 to 2', 'layers.0, 2')
    """
    keys = [name.rpartition(".")[2] for name in names]
    if len(keys) > 2 and keys[0].isdecimal() and keys == [str(int(keys[0]) + step) for step in range(len(keys))]:
        return f"{names[0]} to {keys[-1]}"
    return ", ".join([names[0], *keys[1:]])


def refusal(budget: int, floor: int, occupants: Mapping[str, int], idle: str | None, ran_blocks: bool) -> str:
    lines = [
        f"no plan keeps the step within {format_size(budget)}. "
        f"The lowest budget that fit can meet is {format_size(floor)} (peak={floor}), which is taken up by:"
    ]
    lines += [f"  {format_size(size):>10}  {description}" for description, size in occupants.items()]
    if idle is not None:
        lines.append(f"Nothing could be recomputed in some blocks, which ran {idle}.")
    if ran_blocks:
        lines.append("Raise the budget or use a smaller batch. If you passed `to`, let it match more.")
    else:
        lines.append(
            "No block of the model ran in a scope. Check that the step calls this very model, as model(...) and not "
            "model.forward(...), and without torch.compile."
        )
    return "\n".join(lines)
