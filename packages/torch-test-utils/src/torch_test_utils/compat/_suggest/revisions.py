"""Corrects an existing registry entry (a *gate*), so that it applies where its tests fail and not where they pass."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from itertools import pairwise

from ..._common.gate import Gate
from ..._common.selector import Selector
from ..._common.text import counted
from ..._common.versions import Ranges, Release, Specifier, dotted
from . import scopes
from .cover import Cover
from .evidence import Evidence, Failures
from .failures import cause_to_gate, expects, identity_of
from .lookup import holder_of


@dataclass
class Revision:
    """A change to one registry entry.

    ``old`` is None if the entry is new, and ``new`` is None if it is to be removed.
    """

    old: Gate | None
    new: Gate | None
    tests: set[str]
    """The tests that ``new`` covers."""
    marked: set[str] = field(default_factory=set)
    """The tests that refer to this entry with an ``upstream`` marker.

    Editing the registry cannot detach them from it.
    """
    reasons: list[str] = field(default_factory=list)


def trimmed(gate: Gate, evidence: Evidence) -> Revision:
    """Return a `Revision` of ``gate`` without the torch releases and the tests that passed although it expected
    failure.
    """
    selected = set(evidence.selected(gate.selector)) if gate.selector else set()
    records = [record for record in evidence.records[identity_of(gate)] if record.via != "selector"]
    marked = {test for record in records for test in evidence.gated[record]}
    revision = Revision(gate, gate, selected | marked, marked)
    if _is_checked(gate) and revision.tests:
        narrower = _narrow(gate, revision, evidence)
        revision.new = narrower and _drop_passing_tests(narrower, revision, evidence)
    return revision


def complete(revision: Revision, unexpected: Failures, evidence: Evidence) -> None:
    """Extend the gate in ``revision`` to the releases where ``unexpected`` has failures with the same error.

    Call this after `trimmed`. It also updates the gate's ``untested`` releases.
    """
    gate = revision.new
    if gate is not None and gate.action == "xfail" and revision.tests:
        wider = _widen(gate, revision, unexpected, evidence) if _is_checked(gate) else gate
        revision.new = _mark_untested(wider, revision, evidence)


def _is_checked(gate: Gate) -> bool:
    """Tell whether ``gate`` is a strict xfail. Only then does a passing test prove that the gate is wrong."""
    return gate.action == "xfail" and gate.strict


def _outcomes(gate: Gate, tests: set[str], evidence: Evidence) -> tuple[list[Release], list[Release]]:
    """Return two lists: the releases on which any of ``tests`` passed, and those on which any failed as ``gate``
    expects.
    """
    passed = failed = 0
    for history in map(evidence.tests.__getitem__, tests):
        passed |= history.passed
        for bit, result in history.failures:
            if not failed & bit and expects(gate, result):
                failed |= bit
    fitting = evidence.fitting(gate)
    return evidence.releases(passed & fitting), evidence.releases(failed & fitting)


def _narrow(gate: Gate, revision: Revision, evidence: Evidence) -> Gate | None:
    """Return ``gate`` without the releases on which its tests no longer fail, or None if no release is left."""
    assert gate.torch is not None
    passing, failing = _outcomes(gate, revision.tests, evidence)
    fixed = [release for release in passing if gate.torch.matches(release) and release not in failing]
    if not fixed:
        return gate
    torch = scopes.narrowed(gate.torch, fixed, failing)
    if torch is None and gate.selector and not all(_matches(gate.selector, evidence).values()):
        # Some of the gate's patterns match no test in these results, and those tests may still fail. Keep the gate, and
        # let `_drop_passing_tests` remove only the tests that passed.
        return gate
    revision.reasons.append(f"its tests pass on {', '.join(map(dotted, fixed))}")
    return replace(gate, torch=torch) if torch else None


def _drop_passing_tests(gate: Gate, revision: Revision, evidence: Evidence) -> Gate | None:
    """Return ``gate`` without the tests that pass on a release to which it applies, or None if no test is left."""
    applying = evidence.applying(gate)
    passing = {test for test in revision.tests - revision.marked if evidence.tests[test].passed & applying}
    if not passing or gate.selector is None:
        return gate
    revision.reasons.append(f"{counted(len(passing), 'test')} under it passed")
    patterns: list[str] = []
    for pattern, tests in _matches(gate.selector, evidence).items():
        if passing.isdisjoint(tests):
            patterns.append(pattern)
            continue
        histories = {test: evidence.tests[test] for test in tests}
        if failing := [test for test, own in histories.items() if own.failures and not own.worked & applying]:
            patterns += Cover(evidence, failing, gate).patterns(gate.selector.parameters)
    selector = replace(gate.selector, patterns=tuple(dict.fromkeys(patterns)))
    revision.tests = {*evidence.selected(selector), *revision.marked}
    return replace(gate, selector=selector if patterns else None) if patterns or revision.marked else None


def _matches(selector: Selector, evidence: Evidence) -> dict[str, list[str]]:
    return {pattern: evidence.selected(replace(selector, patterns=(pattern,))) for pattern in selector.patterns}


def _widen(gate: Gate, revision: Revision, unexpected: Failures, evidence: Evidence) -> Gate:
    """Return ``gate`` extended to the releases on which all of its tests failed with the error that it expects."""
    assert gate.torch is not None
    if gate.selector and not all(evidence.extent.has_all_of(holder_of(each)) for each in gate.selector.patterns):
        return gate
    histories = [evidence.tests[test] for test in revision.tests]
    failures = [failure for history in histories for failure in history.failures]
    applying, fitting = evidence.applying(gate), evidence.fitting(gate)
    # A gate without `match` accepts any error of its class, including unrelated ones. So extend it only for the same
    # errors that were seen on the releases where it already applies.
    causes = {cause_to_gate(result) for bit, result in failures if bit & applying and not gate.match}
    also = worked = 0
    for test in revision.tests:
        for bit, result in unexpected.get(test, ()) if evidence.tests[test].worked else ():
            is_new_setup = bit & fitting & ~(applying | also)
            if is_new_setup and expects(gate, result) and (gate.match or cause_to_gate(result) in causes):
                also |= bit
    for history in histories:
        worked |= history.passed
        if also:
            seen = sum({bit for bit, result in history.failures if expects(gate, result)})
            also &= seen | history.blocked | history.imported
    passing, failing = evidence.releases(worked & fitting), _outcomes(gate, revision.tests, evidence)[1]
    added = [release for release in evidence.releases(also) if release not in passing]
    torch = gate.torch
    for release in added:
        torch = scopes.widened(torch, release, passing, failing)
    if added:
        revision.reasons.append(f"its tests fail on {', '.join(map(dotted, added))} too")
    return replace(gate, torch=torch)


def _mark_untested(gate: Gate, revision: Revision, evidence: Evidence) -> Gate:
    """Return ``gate`` with its ``untested`` releases brought up to date.

    If an end of the gate's range has moved, the untested minor versions next to it are added. Versions that now have
    results are removed.
    """
    old = revision.old
    assert old is not None and old.torch is not None and gate.torch is not None
    if old.torch == gate.torch and old.untested is None:
        return gate
    tested = tested_releases(gate, revision.tests, evidence)
    if len(tested) < 2:
        return gate
    untested: list[Release] = []
    for low, high in pairwise(tested):
        if gate.torch.matches(low) != gate.torch.matches(high):
            moved = any(old.torch.matches(end) != gate.torch.matches(end) for end in (low, high))
            still_open = [minor for minor in scopes.between(low, high) if is_untested(old, minor)]
            untested += still_open or (scopes.between(low, high) if moved else [])
    # Versions older or newer than all the tested ones stay in `untested`, since these results say nothing about them.
    beyond = [] if old.untested is None else _beyond(old.untested, tested)
    found = scopes.as_ranges(untested)
    ranges = Ranges((*(found.specifiers if found else ()), *beyond))
    if old.untested and all(is_untested(old, m) == ranges.matches((*m, 0)) for m in _span(tested)):
        return gate
    if gate == old:
        revision.reasons.append("the results settle releases that were untested")
    return replace(gate, untested=ranges if ranges.specifiers else None)


def _beyond(ranges: Ranges, tested: list[Release]) -> list[Specifier]:
    ends = (("<", tested[0][:2]), (">", tested[-1][:2]))
    pieces = [(whole, Specifier((end,)), end) for whole in ranges.specifiers for end in ends]
    return list(filter(None, (whole if side.includes(whole) else whole.narrowed(*end) for whole, side, end in pieces)))


def _span(tested: list[Release]) -> list[Release]:
    return [tested[0][:2], *scopes.between(tested[0], tested[-1]), tested[-1][:2]]


def tested_releases(gate: Gate, tests: set[str], evidence: Evidence) -> list[Release]:
    """List the releases on which any of ``tests`` passed or failed, with a Python, platform and device that match
    ``gate``.
    """
    known = 0
    for history in map(evidence.tests.__getitem__, tests):
        known |= history.worked | history.failed
    return evidence.releases(known & evidence.fitting(gate))


def is_untested(gate: Gate, minor: Release) -> bool:
    return gate.untested is not None and gate.untested.matches((*minor, 0))
