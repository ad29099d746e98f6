"""Works out the changes to the registry that would have made every failure in the results an expected one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ..._common.gate import Gate
from ..._common.registry import Registry
from ..._core.results import LibraryUse, Result
from .additions import add_gates
from .boundaries import Boundary
from .evidence import Evidence, Failures
from .failures import expects, identity_of, obstacle
from .revisions import Revision, complete, trimmed


@dataclass
class Plan:
    evidence: Evidence
    revisions: list[Revision]
    """A `Revision` for each registry entry that has torch versions, whether it changes or not, and for each new
    entry.
    """
    gates_library: bool = False
    """True with ``--gate-library``: the failures in `library` then get registry entries like any other failure."""
    library: dict[LibraryUse, Failures] = field(default_factory=dict)
    """The failures that happen because the project's non-test code uses a name that some torch release lacks."""
    boundaries: dict[LibraryUse, Boundary] = field(default_factory=dict)
    never_pass: dict[str, Result] = field(default_factory=dict)
    """The tests that fail and were not seen to pass in any run, with one failure each."""
    ungatable: dict[str, dict[str, Result]] = field(default_factory=dict)
    """The remaining failures for which no registry entry can be written, grouped by the reason."""

    @property
    def changes(self) -> list[Revision]:
        return [revision for revision in self.revisions if revision.new != revision.old]


def make_plan(registry: Registry, evidence: Evidence, gates_library: bool = False) -> Plan:
    plan = Plan(evidence, [trimmed(gate, evidence) for gate in registry.gates if gate.torch], gates_library)
    unexpected = _unexpected_failures(plan.revisions, evidence)
    if not gates_library:
        unexpected = {test: [pair for pair in own if not pair[1].library_use] for test, own in unexpected.items()}
    for revision in plan.revisions:
        complete(revision, unexpected, evidence)
    failures: Failures = {}
    for test, own in _unexpected_failures(plan.revisions, evidence).items():
        for bit, result in own:
            if result.library_use:
                plan.library.setdefault(result.library_use, {}).setdefault(test, []).append((bit, result))
                if not gates_library:
                    continue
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


def adopt_boundaries(plan: Plan, boundaries: Mapping[LibraryUse, Boundary]) -> None:
    """Apply ``boundaries``, torch-api-check's ranges of the releases that lack a name, to ``plan``.

    A range is used only if it agrees with the test results. A new registry entry for failures caused by that missing
    name then gets this exact range, instead of one inferred from the tested releases.
    """
    evidence = plan.evidence
    by_test: defaultdict[str, list[Boundary]] = defaultdict(list)
    for use, failures in plan.library.items():
        if (boundary := boundaries.get(use)) is None:
            continue
        lacking = evidence.matching(boundary.lacking)
        if all(bit & lacking and not evidence.tests[t].worked & lacking for t in failures for bit, _ in failures[t]):
            plan.boundaries[use] = boundary
            for test in failures:
                by_test[test].append(boundary)
    for revision in plan.revisions:
        if revision.old is None and revision.new is not None and revision.new.torch is not None:
            shared = set.intersection(*({each.lacking for each in by_test[test]} for test in revision.tests))
            seen = evidence.matching(revision.new.torch)
            if exact := next((ranges for ranges in shared if evidence.matching(ranges) == seen), None):
                revision.new = replace(revision.new, torch=exact, untested=None)


def _unexpected_failures(revisions: list[Revision], evidence: Evidence) -> Failures:
    """Return the failures that are expected neither by a gate in ``revisions`` nor by a marker in the tests' source."""
    gates: defaultdict[str, list[tuple[Gate, int]]] = defaultdict(list)
    for revision in revisions:
        if revision.new is not None:
            pair = (revision.new, evidence.applying(revision.new))
            for test in revision.tests:
                gates[test].append(pair)
    # A recorded xfail is trusted only if a marker alone caused it. If it came from the registry, check it again below,
    # because the registry may have changed since the tests ran.
    changed = {identity_of(revision.old) for revision in revisions if revision.old and revision.new != revision.old}
    outdated = {record for record in evidence.gated if record.via or identity_of(record) in changed}
    failures: Failures = {}
    for test, history in evidence.tests.items():
        for bit, result in history.failures:
            if result.outcome == "xfailed" and outdated.isdisjoint(result.gates):
                continue
            if not any(bit & applying and expects(gate, result) for gate, applying in gates.get(test, ())):
                failures.setdefault(test, []).append((bit, result))
    return failures
