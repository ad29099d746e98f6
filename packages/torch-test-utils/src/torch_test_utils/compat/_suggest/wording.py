"""Formats the output of ``suggest``, which is valid TOML: new registry entries in full, and all else as comments."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from ..._common.gate import Gate
from ..._common.text import clipped, counted, listed, natural_key, printable
from ..._common.versions import Release, dotted
from ..._core.causes import Cause, first_line
from ..._core.results import GateRecord, Result
from .._report.runs import name_of
from .evidence import Evidence
from .failures import identity_of
from .plan import Plan
from .revisions import Revision
from .scopes import ranges_for
from .spelling import entry_text, heading, settings_of

_TESTS_LISTED = 10
_CAUSES_LISTED = 50
_REMEDY = 'Fix them, or leave them out with "--deselect=ID" or "--ignore=MODULE" in pytest-args.'
_IF_BY_CHANCE = "Numbers may miss a tolerance by chance. `torch-compat run --repeat-failures 10` shows whether they do."
# Matches the messages with which torch.testing, NumPy, unittest and gradcheck report a numerical mismatch. It is only
# used to print a hint that the test may be flaky.
_TOLERANCE = re.compile(r"are not close|allclose|Not equal to tolerance|not almost equal|Jacobian mismatch")


def describe(plan: Plan) -> Iterator[str]:
    """Yield the paragraphs of text that describe the plan to the user."""
    evidence = plan.evidence
    yield _comment(_extent(evidence))
    for change in plan.changes:
        yield _comment(_revision(change)) if change.old else _addition(change, evidence)
    yield from map(_comment, _stale_markers(plan))
    if plan.library:
        yield _comment(_library(plan))
    if plan.never_pass:
        lead = [
            f"Not gated: {counted(len(plan.never_pass), 'test')} failed on every release that ran them.",
            "That points to the project or its environment, and a gate would hide it.",
        ]
        yield _comment([*lead, *_by_cause(plan.never_pass), _REMEDY])
    for reason, tests in plan.ungatable.items():
        yield _comment([f"Not gated, because {reason}:", *_by_cause(tests), _REMEDY])


def _comment(lines: Iterable[str]) -> str:
    return "".join(f"# {printable(line)}\n" for line in lines)


def _extent(evidence: Evidence) -> Iterator[str]:
    releases = evidence.releases()
    yield f"{counted(len(evidence.tests), 'test')} on torch {_releases(releases)}."
    for run in evidence.unusable:
        yield f"Left out, as it has no results: {name_of(run)}{': ' + run.problems[0] if run.problems else ''}"
    if len(releases) == 1:
        yield "One release cannot show what depends on torch. Run the tests on at least two."


def _library(plan: Plan) -> Iterator[str]:
    evidence = plan.evidence
    tests = counted(len({test for failures in plan.library.values() for test in failures}), "test")
    lead = "Gated as you asked" if plan.gates_library else "Not gated"
    yield f"{lead}: {tests} failed because the library itself uses something that a release lacks."
    yield "Its users get the same error on that release."
    for use, failures in sorted(plan.library.items(), key=lambda item: natural_key(item[0].place)):
        failed = sum({bit for own in failures.values() for bit, _ in own})
        yield f"  {use.place}: `{use.name}` is missing in torch {_releases(evidence.releases(failed))}."
        if boundary := plan.boundaries.get(use):
            yield f"    {boundary.advice}"
        yield f"    {listed(sorted(failures), 2)}"
    yield "Fix these lines, or limit torch in the project's requirements."
    if not plan.gates_library:
        yield "To gate the tests all the same, add --gate-library."


def _releases(releases: Iterable[Release]) -> str:
    return ", ".join(map(dotted, releases))


def _masks(tests: Iterable[str], evidence: Evidence) -> tuple[int, int]:
    """Return two bit masks of `Setup` values: those in which any of ``tests`` passed, and those in which any failed."""
    worked = failed = 0
    for history in map(evidence.tests.__getitem__, tests):
        worked |= history.worked
        failed |= history.failed
    return worked, failed


def _addition(change: Revision, evidence: Evidence) -> str:
    assert change.new is not None
    worked, failed = _masks(change.tests, evidence)
    modules = sum(evidence.tests[test].is_collector for test in change.tests)
    counts = [(len(change.tests) - modules, "test"), (modules, "module")]
    subject = " and ".join(counted(*count) for count in counts if count[0])
    failing = _releases(evidence.releases(failed & evidence.applying(change.new)))
    lead = f"Add: {subject} failed on {failing}, and not on {_releases(evidence.releases(worked))}."
    if not change.new.strict:
        lead = f"Add: {subject} failed only some of the time on {failing}, so the gate is not strict."
    return _comment([lead, *_caution(change.new)]) + entry_text(change.new)


def _caution(gate: Gate) -> list[str]:
    return [_IF_BY_CHANCE] if gate.strict and gate.match and _TOLERANCE.search(gate.match.pattern) else []


def _revision(change: Revision) -> Iterator[str]:
    assert change.old is not None
    old, new = change.old, change.new
    if new is None:
        what = "the gate of " if old.selector is None else ""
        yield f"Remove {what}{heading(old)} at {old.place}: {'; '.join(change.reasons)}."
        yield from _caution(old)
        return
    verb = "Narrow" if all("pass" in reason for reason in change.reasons) else "Change"
    yield f"{verb} {heading(old)} at {old.place}: {'; '.join(change.reasons)}."
    before, after = settings_of(old), settings_of(new)
    for key in dict.fromkeys([*before, *after]):
        if before.get(key) != after.get(key):
            lines = [f"{key} = {values[key]}".split("\n") if key in values else [] for values in (before, after)]
            shared = set(lines[0][1:-1]) & set(lines[1][1:-1])
            for sign, own in zip("-+", lines, strict=True):
                yield from (f"  {sign} {line}" for line in own if line not in shared)


def _stale_markers(plan: Plan) -> Iterator[list[str]]:
    """Yield advice for the unexpected passes that come from markers, which ``suggest`` cannot fix by editing the
    registry.
    """
    evidence = plan.evidence
    revisions = {identity_of(revision.old): revision for revision in plan.revisions if revision.old}
    for record, passing in evidence.unexpected_passes.items():
        if record is not None and record.via == "selector":
            continue
        if record is None:
            yield ["Edit by hand: these passed under pytest's own strict xfail marker.", *_tests(passing)]
            continue
        revision = revisions.get(identity_of(record))
        if revision or record.via:
            applying = evidence.applying(revision.new) if revision and revision.new else 0
            passing = {test for test in passing if evidence.tests[test].passed & applying}
        if passing:
            yield [f"Edit by hand: {_marker_advice(record, passing, evidence)}", *_tests(passing)]


def _marker_advice(record: GateRecord, passing: set[str], evidence: Evidence) -> str:
    marker = f"the marker for {record.issue} ({record.scope})"
    worked, failed = map(evidence.releases, _masks(evidence.gated[record], evidence))
    if not failed:
        return f"remove {marker}. Its tests pass on {_releases(worked)}."
    if set(worked).isdisjoint(failed):
        return f"narrow {marker} to {ranges_for(failed, worked).spelling!r}. Its tests pass on {_releases(worked)}."
    return f"take these out of {marker}. They pass where its other tests fail; pytest.param marks single parameters."


def _by_cause(tests: Mapping[str, Result]) -> Iterator[str]:
    groups: defaultdict[Cause, list[str]] = defaultdict(list)
    for test, result in tests.items():
        groups[result.cause].append(test)
    ordered = sorted(groups.values(), key=len, reverse=True)
    for group in ordered[:_CAUSES_LISTED]:
        yield f"  {clipped(first_line(tests[group[0]].message), 160) or '(no message)'}"
        yield from _tests(group)
    if rest := [test for group in ordered[_CAUSES_LISTED:] for test in group]:
        yield f"  With other causes: {listed(rest, 3)}"


def _tests(tests: Collection[str]) -> Iterator[str]:
    yield from (f"    {test}" for test in sorted(tests)[:_TESTS_LISTED])
    if len(tests) > _TESTS_LISTED:
        yield f"    and {len(tests) - _TESTS_LISTED:,} more"
