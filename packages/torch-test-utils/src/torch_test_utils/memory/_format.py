"""Formats allocations as text, grouped by op and source line, with the largest first."""

from __future__ import annotations

import linecache
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ._events import Location
from ._sizes import format_size
from ._usage import Allocation, DeviceUsage
from ._user_code import is_installed


class Origin(NamedTuple):
    """The op and the source lines that made an allocation. Allocations with one origin are listed together."""

    op: str | None
    stack: tuple[Location, ...]
    forward_stack: tuple[Location, ...]

    def label(self) -> str:
        where = _where(self.stack) if self.stack else "an unknown line"
        forward = f", for the op at {_where(self.forward_stack)}" if self.forward_stack else ""
        return f"{self.op or 'no op'} at {where}{forward}"

    def source(self) -> str:
        stack = self.forward_stack or self.stack
        return linecache.getline(stack[-1].file, stack[-1].line).strip() if stack else ""


def group(allocations: Iterable[Allocation]) -> dict[Origin, list[Allocation]]:
    """Group allocations by their origin."""
    by_stack: dict[Origin, list[Allocation]] = {}
    for allocation in allocations:
        by_stack.setdefault(Origin(allocation.op, allocation.stack, allocation.forward_stack), []).append(allocation)
    groups: dict[Origin, list[Allocation]] = {}
    for (op, stack, forward_stack), members in by_stack.items():
        groups.setdefault(Origin(op, _lines_to_show(stack), _lines_to_show(forward_stack)), []).extend(members)
    return groups


def totals(allocations: Iterable[Allocation]) -> Counter[Origin]:
    """Return the total size of ``allocations`` for each `Origin` (op and source line)."""
    return Counter({origin: sum(a.size for a in members) for origin, members in group(allocations).items()})


def format_figure(usage: DeviceUsage, figure: str) -> str:
    """List the largest allocations that make up ``figure``, which is "peak" or "retained", in a device's ``usage``."""
    if figure == "peak":
        return f"Largest allocations alive at the peak:\n{format_allocations(usage.alive_at_peak)}"
    return f"Largest allocations still alive at the end:\n{format_allocations(usage.alive_at_end)}"


def format_allocations(allocations: Iterable[Allocation], top: int = 10) -> str:
    """Format a table of ``allocations`` grouped by op and source line, showing the ``top`` largest groups."""
    groups = group(allocations)
    sizes = Counter({origin: sum(a.size for a in members) for origin, members in groups.items()})
    notes = {origin: f" ({len(members)} allocations)" for origin, members in groups.items() if len(members) > 1}
    return format_totals(sizes, notes, top)


def format_totals(sizes: Counter[Origin], notes: dict[Origin, str], top: int = 10) -> str:
    """Format the ``top`` largest ``sizes`` as a table, each with its op, its source line and any of ``notes``."""
    ranked = sizes.most_common()
    lines = []
    for origin, size in ranked[:top]:
        lines.append(f"  {format_size(size):>11}  {origin.label()}{notes.get(origin, '')}")
        if source := origin.source():
            lines.append(f"  {'':>11}    {source}")
    if rest := ranked[top:]:
        lines.append(f"  {format_size(sum(size for _, size in rest)):>11}  from {len(rest)} more")
    return "\n".join(lines) or "  nothing"


def _lines_to_show(stack: tuple[Location, ...]) -> tuple[Location, ...]:
    """Return the innermost line of ``stack``.

    If it is in an installed library, also return the project's calling line.
    """
    if stack and is_installed(stack[-1].file):
        for location in reversed(stack):
            if not is_installed(location.file):
                return location, stack[-1]
    return stack[-1:]


def _where(stack: tuple[Location, ...]) -> str:
    return " from ".join(f"{_short_path(location.file)}:{location.line}" for location in reversed(stack))


def _short_path(file: str) -> str:
    path = Path(file)
    for parent in path.parents:
        if is_installed(parent.name) or parent == Path.cwd():
            return str(path.relative_to(parent))
    return file
