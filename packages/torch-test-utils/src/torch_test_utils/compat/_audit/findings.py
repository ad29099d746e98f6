"""Lists a project's gates (version-dependent skips and xfails), and finds those that can be removed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..._common.gate import Gate
from ..._common.project import read_project
from ..._common.registry import Entry
from ..._common.support import required_torch
from ..._common.text import counted, natural_key
from ..._common.versions import Ranges
from .inventory import Inventory
from .usage import Usage

Citations = Mapping[str, list[str]]


def declared_support(root: Path) -> Ranges | None:
    """Return the torch versions that the dependencies of the project in ``root`` allow, or None if there is no
    limit.
    """
    support = required_torch(read_project(root))
    if support is None or not all(each.clauses for each in support.ranges.specifiers):
        return None
    every = support.ranges.specifiers
    # Drop any range that another range contains, since it would only make the messages longer.
    return Ranges(tuple(each for each in every if not any(o.includes(each) and not each.includes(o) for o in every)))


def findings(usage: Usage, citations: Citations, supported: Ranges | None) -> list[str]:
    inventory = usage.inventory

    def unreachable(gate: Gate) -> bool:
        return bool(supported and gate.torch and not any(map(gate.torch.overlaps, supported.specifiers)))

    found = []
    for gate in _all_gates(inventory):
        if unreachable(gate):
            found.append(f"{gate.place}: {gate.name}: no supported torch ({supported}) matches {gate.torch}; remove it")

    known = set()
    for issue, entry in inventory.registry.entries.items():
        known |= {issue, *entry.references}
        gates = [entry.gate, *entry.cases.values()]
        cited = _cited(entry, citations)
        ranged = [gate for gate in gates if gate.torch]
        if cited and ranged and all(map(unreachable, ranged)):
            found += [f"{place}: {issue} affects no supported torch, so this workaround can go" for place in cited]
        for gate in gates:
            found += [f"{gate.place}: {gate.name}: {text}; correct or remove it" for text in usage.stale_patterns(gate)]
        used = [gate for gate in gates if gate.selector or usage.is_marked(gate)]
        if not used and not cited:
            found.append(f"{entry.gate.place}: {issue}: nothing uses this entry; remove it, or mark a test with it")
        elif used:
            unused = [gate for gate in gates if gate not in used and (gate.case or gate.torch)]
            found += [f"{gate.place}: {gate.name}: no test uses this gate; remove it" for gate in unused]

    for issue in citations:
        if issue not in known:
            found += [f"{place}: {issue} is not in {inventory.registry.name}; add it" for place in citations[issue]]
    return list(dict.fromkeys(found))


def listing(inventory: Inventory, citations: Citations) -> Iterator[str]:
    by_issue: dict[str | None, list[Gate]] = {}
    for gate in _all_gates(inventory):
        by_issue.setdefault(gate.issue, []).append(gate)
    for issue in sorted(by_issue, key=lambda issue: natural_key(issue or "~")):
        entry = inventory.registry.entries.get(issue or "")
        first = by_issue[issue][0]
        yield "  ".join(filter(None, [issue or "(no issue)", entry.gate.reason if entry else None]))
        if first.url and first.url != issue:
            yield f"  {first.url}"
        for gate in by_issue[issue]:
            tests = inventory.tests.get(gate, [])
            if tests or gate.torch or gate.case:
                yield f"  {_described(gate, entry)}"
                yield from (f"    {test}" for test in _without_parameters(tests) or ["(no test)"])
        yield from (f"  cited at {place}" for place in (_cited(entry, citations) if entry else ()))
        yield ""


def _all_gates(inventory: Inventory) -> list[Gate]:
    return list(dict.fromkeys([*(gate.portable() for gate in inventory.registry.gates), *inventory.tests]))


def _cited(entry: Entry, citations: Citations) -> list[str]:
    issues = (entry.gate.issue or "", *entry.references)
    return list(dict.fromkeys(place for issue in issues for place in citations.get(issue, [])))


def _described(gate: Gate, entry: Entry | None) -> str:
    text = {"track": "tracked", "skip": f"skip on {gate.scope}"}.get(gate.action)
    text = text or f"xfail on {gate.scope}, with {gate.expectation}"
    reason = f": {gate.reason}" if gate.reason and not (entry and gate.reason == entry.gate.reason) else ""
    return (f"[{gate.case}] " if gate.case else "") + f"{text}{reason} ({gate.place})"


def _without_parameters(tests: list[str]) -> list[str]:
    """Shorten a list of test ids.

    A function with more than four parametrized cases becomes one line with their count.
    """
    stems = Counter(test.partition("[")[0] for test in tests)
    lines = []
    for test in tests:
        stem = test.partition("[")[0]
        lines.append(test if stems[stem] <= 4 else f"{stem} ({counted(stems[stem], 'case')})")
    return list(dict.fromkeys(lines))
