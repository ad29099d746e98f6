"""Formatting the summary that `print(plan)` shows."""

from collections import Counter
from collections.abc import Iterable
from itertools import groupby

from .._report import format_size
from .contents import Contents
from .flops import EXPENSIVE, RECURRENT
from .rule import COMPILED, SECOND_CALL


def flops(count: int) -> str:
    for unit, power in (("PFLOP", 15), ("TFLOP", 12), ("GFLOP", 9), ("MFLOP", 6), ("kFLOP", 3)):
        if count >= 10**power:
            return f"{count / 10**power:.1f} {unit}"
    return f"{count} FLOP"


def ops(names: Iterable[str]) -> str:
    """Summarise a list of ops for the printed plan, as in "2 matmuls, 12 cheap ops"."""
    counts = Counter(map(_kind_of, sorted(names, key=lambda name: (name not in EXPENSIVE, name))))
    if SECOND_CALL in counts:
        return "everything, by running its forward again"
    return ", ".join(f"{count} {kind}{'s' * (count > 1)}" for kind, count in counts.items()) or "nothing of its own"


def _kind_of(name: str) -> str:
    if name not in EXPENSIVE:
        return name if name in (COMPILED, SECOND_CALL) else "cheap op"
    if name in RECURRENT:
        return "recurrent layer"
    return "attention" if "attention" in name else "convolution" if "conv" in name else "matmul"


def _work(count: int, moved: int | None) -> str:
    parts = [flops(count)] * (count > 0 or not moved) + [f"{format_size(moved or 0)} moved"] * bool(moved)
    return " and ".join(parts)


def plan(contents: Contents) -> str:
    name, peak, budget = contents.model.name, format_size(contents.peak), format_size(contents.budget)
    if not contents.blocks:
        lines = [f"Plan for {name}: nothing is recomputed. The peak is {peak}, within the budget of {budget}."]
    else:
        work = _work(contents.extra_flops, sum(block.moved or 0 for block in contents.blocks))
        share = contents.extra_flops / contents.forward_flops if contents.forward_flops else 0
        lines = [
            f"Plan for {name}: peak {peak} (budget {budget}, {format_size(contents.curve[-1].peak)} without a plan)",
            f"Extra work: {work} in each step" + f". Those FLOPs are {share:.0%} of a forward pass" * bool(share),
        ]
        rows = [("block", "recomputes", "extra work")]
        same = groupby(contents.blocks, lambda b: (b.name.rpartition(".")[0], b.summary, _work(b.extra_flops, b.moved)))
        for (_, summary, each), group in same:
            names = [block.name or name for block in group]
            rows.append((_listed(names), summary, each + " each" * (len(names) > 1)))
        widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
        lines += [f"  {where:{widths[0]}}  {what:{widths[1]}}  {work}" for where, what, work in rows]
    if contents.is_iteration:
        lines.append("The peaks are those of a whole iteration, with the gradients and any optimizer.")
    if not contents.counts_workspace:
        lines.append("Another profiler was on during planning, so the peaks leave out the workspace of kernels.")
    return "\n".join(lines)


def _listed(names: list[str]) -> str:
    """Join the names of sibling modules, giving their common prefix only once.

    >>> _listed(["layers.0", "layers.1", "layers.2"]), _listed(["layers.0", "layers.2"])
    ('layers.0 to 2', 'layers.0, 2')
    """
    keys = [name.rpartition(".")[2] for name in names]
    if len(keys) > 2 and keys[0].isdecimal() and keys == [str(int(keys[0]) + step) for step in range(len(keys))]:
        return f"{names[0]} to {keys[-1]}"
    return ", ".join([names[0], *keys[1:]])
