"""Works out how the registry must change so that the runs would have been clean."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from ..._common.gate import Gate
from ..._common.registry import Registry
from ..._core.results import Result
from .additions import add_gates
from .evidence import Evidence, Failures
from .failures import expects, is_record_of, obstacle
from .revisions import Revision, complete, trimmed


@dataclass
class Plan:
    evidence: Evidence
    revisions: list[Revision]
    """One for each gate of the registry that names versions, changed or not, and one for each new entry."""
    never_pass: dict[str, Result] = field(default_factory=dict)
    """The tests that fail and were not seen to pass in any run, with one failure each."""
    ungatable: dict[str, dict[str, Result]] = field(default_factory=dict)
    """The other failing tests that stay without a gate, by the reason."""

    @property
    def changes(self) -> list[Revision]:
        return [revision for revision in self.revisions if revision.new != revision.old]


def make_plan(registry: Registry, evidence: Evidence) -> Plan:
    plan = Plan(evidence, [trimmed(gate, evidence) for gate in registry.gates if gate.torch])
    unexpected = _unexpected_failures(plan.revisions, evidence)
    for revision in plan.revisions:
        complete(revision, unexpected, evidence)
    failures: Failures = {}
    for test, own in _unexpected_failures(plan.revisions, evidence).items():
        for bit, result in own:
            if not evidence.tests[test].worked:
                plan.never_pass[test] = result
            elif reason := obstacle(test, result):
                plan.ungatable.setdefault(reason, {})[test] = result
            else:
                failures.setdefault(test, []).append((bit, result))
    for test in add_gates(failures, plan.revisions, registry.entries, evidence):
        reason = "the outcome depends on a platform or device that gates do not know"
        plan.ungatable.setdefault(reason, {})[test] = failures[test][0][1]
    return plan


def _unexpected_failures(revisions: list[Revision], evidence: Evidence) -> Failures:
    """Find the failures that neither a revised gate nor a marker in the source expects."""
    gates: defaultdict[str, list[tuple[Gate, int]]] = defaultdict(list)
    for revision in revisions:
        if revision.new is not None:
            pair = (revision.new, evidence.applying(revision.new))
            for test in revision.tests:
                gates[test].append(pair)
    # A failure that a marker in the source expected stays expected. The registry may have changed since the run.
    changed = [revision.old for revision in revisions if revision.old and revision.new != revision.old]
    outdated = {record for record in evidence.gated if record.via or any(is_record_of(record, g) for g in changed)}
    failures: Failures = {}
    for test, history in evidence.tests.items():
        for bit, result in history.failures:
            if result.outcome == "xfailed" and outdated.isdisjoint(result.gates):
                continue
            if not any(bit & applying and expects(gate, result) for gate, applying in gates.get(test, ())):
                failures.setdefault(test, []).append((bit, result))
    return failures
