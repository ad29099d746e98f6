"""The result of checking one file, and the handling of fixes that depend on other fixes."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from .._findings import Finding, Need, Unchecked
from .._fixes.edits import Fix


@dataclass
class Outcome:
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[Unchecked] = field(default_factory=list)
    needs: list[tuple[str, Need]] = field(default_factory=list)
    failure: str | None = None
    fixes: list[tuple[Finding | None, Fix]] = field(default_factory=list)
    """Each fix with the finding that it repairs. The finding is None for the removal of an unused import."""

    def withdraw_fixes(self, findings: Collection[Finding | None]) -> None:
        self.findings = [replace(each, fix=None, risk="") if each in findings else each for each in self.findings]


def awaited(
    finding: Finding | None, fix: Fix, path: Path, outcomes: Mapping[Path, Outcome]
) -> Iterator[Finding | Path]:
    """Yield what must be handled before `fix` may make a variable such as ``NEW_TORCH`` a constant.

    That is each other dead check that reads the variable, and each file that may read it but was not checked. Once the
    variable no longer depends on torch's version, those checks would stop counting as guards, and the checker would
    report errors in the code under them.
    """
    if not fix.settles:
        return
    yield from fix.readers - outcomes.keys()
    for other in (other for reader in fix.readers & outcomes.keys() | {path} for other in outcomes[reader].findings):
        place = other.place
        if other.rule == "dead-check" and other != finding:
            is_inside = place.path == path and (place.cell, place.line) in fix.claims
            words = re.findall(r"\w+", place.source[place.column - 1 : place.end_column - 1])
            if not is_inside and fix.settles.intersection(words):
                yield other


def withdraw_blocked_fixes(outcomes: Mapping[Path, Outcome]) -> None:
    """Withdraw a finding's fix, or mark it unsafe, if it must wait for another fix that is missing or unsafe.

    Each finding's `fix` then says what ``--fix`` will really do. See `awaited` for which fixes wait.
    """
    is_changing = True
    while is_changing:  # Repeat until nothing changes, since one version variable may be computed from another.
        is_changing = False
        for path, outcome in outcomes.items():
            flags = {finding: fix for finding, fix in outcome.fixes if fix.settles}
            for index, finding in enumerate(outcome.findings if flags else ()):
                fix = flags.get(finding)
                others = list(awaited(finding, fix, path, outcomes)) if fix and finding.fix else []
                needs = {getattr(other, "fix", None) for other in others}
                if None in needs:
                    outcome.findings[index] = replace(finding, fix=None, risk="")
                elif "unsafe" in needs and finding.fix == "safe":
                    risk = "a check that reads this flag has to go first, and that could change behaviour"
                    outcome.findings[index] = replace(finding, fix="unsafe", risk=risk)
                is_changing |= outcome.findings[index] is not finding
