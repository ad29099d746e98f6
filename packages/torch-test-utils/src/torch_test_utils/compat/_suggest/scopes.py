"""Says where a gate should apply: on which torch releases and, if needed, which Pythons, platforms and devices.

A *setup* is one combination of those four. A set of setups is a bit mask; see `evidence`.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from ..._common.gate import DEVICES, PLATFORMS, Gate
from ..._common.versions import Ranges, Release, Specifier
from .._bisect.search import minors
from .._errors import CommandError
from .evidence import Evidence

_CONDITIONS = ("device", "platform", "python")


def scoped(gate: Gate, evidence: Evidence, failing: int, excluded: int) -> Gate | None:
    """Make the gate apply in the setups ``failing`` and not in ``excluded``, with as few conditions as possible.

    Return None if one gate cannot do that.
    """
    setups = evidence.setups_in(failing)
    pythons = {setup.python for setup in setups}
    values = {
        "device": tuple(sorted({setup.device for setup in setups})),
        "platform": tuple(sorted({setup.platform for setup in setups})),
        "python": ranges_for(pythons, {setup.python for setup in evidence.setups_in(excluded)} - pythons),
    }
    known = {"device": DEVICES, "platform": PLATFORMS}
    usable = [key for key in _CONDITIONS if key == "python" or all(getattr(s, key) in known[key] for s in setups)]
    releases = evidence.releases(failing)
    for count in range(len(usable) + 1):
        for keys in itertools.combinations(usable, count):
            candidate = replace(gate, **{key: values[key] for key in keys})  # type: ignore[arg-type]
            others = evidence.releases(excluded & evidence.fitting(candidate))
            if set(releases).isdisjoint(others):
                torch = ranges_for(releases, others)
                return replace(candidate, torch=torch, untested=as_ranges(gaps(torch, [*releases, *others])))
    return None


def ranges_for(inside: Collection[Release], outside: Collection[Release]) -> Ranges:
    """Write ranges that hold the releases ``inside`` and none of those ``outside``.

    A range ends at the last release known to be inside. It is left open where no release beyond it is outside.

    >>> str(ranges_for([(2, 4, 1), (2, 9, 0), (2, 10, 0)], [(2, 7, 1), (2, 10, 1)]))
    '<=2.4 or >=2.9,<=2.10.0'
    """
    known = sorted({*inside, *outside})
    specifiers = []
    for is_inside, group in itertools.groupby(known, lambda release: release in inside):
        releases = list(group)
        if not is_inside:
            continue
        first, last = releases[0], releases[-1]
        low = _name(first, [release for release in outside if release < first])
        high = _name(last, [release for release in outside if release > last])
        specifiers.append(_specifier([(">=", low)] * (first != known[0]) + [("<=", high)] * (last != known[-1])))
    return Ranges(tuple(specifiers))


def _specifier(clauses: list[tuple[str, Release]]) -> Specifier:
    """Put the clauses in order, and write ``>=2.4,<=2.4`` as ``==2.4``."""
    match sorted(clauses):
        case [("<=", high), (">=", low)] if low == high:
            return Specifier((("==", low),))
    return Specifier(tuple(sorted(clauses, key=lambda clause: (not clause[0].startswith(">"), clause[1]))))


def narrowed(ranges: Ranges, passing: Collection[Release], failing: Collection[Release]) -> Ranges | None:
    """Cut the passing releases out. Of a range that is cut, keep only the pieces that hold a failing release.

    >>> str(narrowed(Ranges.parse("*"), passing=[(2, 10, 0)], failing=[(2, 4, 1)]))
    '<2.10'
    """
    pieces = list(ranges.specifiers)
    for release in passing:
        pieces = [piece for whole in pieces for piece in _cut(whole, release, failing)]
    return Ranges(tuple(pieces)) if pieces else None


def _cut(whole: Specifier, release: Release, failing: Collection[Release]) -> Iterator[Specifier]:
    if not whole.matches(release):
        yield whole
        return
    for sign in "<>":
        if (piece := whole.narrowed(sign, _name(release, failing))) and any(map(piece.matches, failing)):
            yield piece


def widened(ranges: Ranges, release: Release, passing: Collection[Release], failing: Collection[Release]) -> Ranges:
    """Add a release, by stretching the nearest range if no passing release lies in between.

    >>> str(widened(Ranges.parse("==2.4"), (2, 6, 0), passing=[(2, 10, 0)], failing=[(2, 4, 1)]))
    '>=2.4,<=2.6'
    """
    if ranges.matches(release):
        return ranges
    name = _name(release, passing)
    below = sorted((known for known in failing if known < release), reverse=True)
    for neighbour in below + sorted(known for known in failing if known > release):
        near, far = (">=", "<=") if neighbour < release else ("<=", ">=")
        for old in filter(lambda specifier: specifier.matches(neighbour), ranges.specifiers):
            clauses = [(near if sign == "==" else sign, at) for sign, at in old.clauses]
            kept = [clause for clause in clauses if Specifier((clause,)).matches(release)]
            new = _specifier([*kept, (far, name)])
            if new.includes(old) and not any(map(new.matches, passing)):
                return Ranges(tuple(new if specifier is old else specifier for specifier in ranges.specifiers))
    return Ranges((*ranges.specifiers, Specifier((("==", name),))))


def gaps(ranges: Ranges, tested: Iterable[Release]) -> list[Release]:
    """List the untested minors around each boundary of the ranges.

    >>> gaps(Ranges.parse("<=2.4"), [(2, 4, 1), (2, 7, 0), (2, 10, 0)])
    [(2, 5), (2, 6)]
    """
    pairs = itertools.pairwise(sorted(set(tested)))
    return [minor for old, new in pairs if ranges.matches(old) != ranges.matches(new) for minor in between(old, new)]


def between(old: Release, new: Release) -> list[Release]:
    try:
        return minors(old, new)[1:-1]
    except CommandError:  # the last minor of the older major is not known
        return []


def as_ranges(some_minors: Iterable[Release]) -> Ranges | None:
    """Write ranges that hold exactly these minors.

    >>> str(as_ranges([(2, 5), (2, 6), (2, 9)]))
    '>=2.5,<=2.6 or ==2.9'
    """
    specifiers = []
    numbered = enumerate(sorted(set(some_minors)))
    for _, group in itertools.groupby(numbered, lambda pair: (pair[1][0], pair[1][1] - pair[0])):
        first, *rest = (minor for _, minor in group)
        specifiers.append(Specifier(((">=", first), ("<=", rest[-1])) if rest else (("==", first),)))
    return Ranges(tuple(specifiers)) if specifiers else None


def _name(release: Release, others: Iterable[Release]) -> Release:
    """Name a release by its minor, unless another patch of that minor has to be told apart from it."""
    return release if any(other[:2] == release[:2] for other in others) else release[:2]
