"""Chooses the conditions of a registry entry: its torch releases and, if needed, Pythons, platforms and devices.

A *setup* is one combination of those four. A set of setups is stored as a bit mask; see `evidence`.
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
    """Return ``gate`` with the fewest conditions that make it apply in all of ``failing`` and none of ``excluded``.

    Both are bit masks of `Setup` values. Return None if no single gate can separate them.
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
    """Return version ranges that include all the releases in ``inside`` and none of those in ``outside``.

    Each range stops at the last release that is known to be inside. If no release beyond that one is in ``outside``,
    the range has no bound on that side.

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
    """Remove the ``passing`` releases from ``ranges``.

    If that splits a range, keep only the parts that contain one of the ``failing`` releases.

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
    """Add ``release`` to ``ranges``.

    Extend the nearest range to it, unless that would take in a ``passing`` release.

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
    """List the minor versions that lie between two ``tested`` releases, of which only one is in ``ranges``.

    >>> gaps(Ranges.parse("<=2.4"), [(2, 4, 1), (2, 7, 0), (2, 10, 0)])
    [(2, 5), (2, 6)]
    """
    pairs = itertools.pairwise(sorted(set(tested)))
    return [minor for old, new in pairs if ranges.matches(old) != ranges.matches(new) for minor in between(old, new)]


def between(old: Release, new: Release) -> list[Release]:
    try:
        return minors(old, new)[1:-1]
    except CommandError:  # We do not know the last minor version of the older major version.
        return []


def as_ranges(some_minors: Iterable[Release]) -> Ranges | None:
    """Return version ranges that contain exactly the minor versions in ``some_minors``.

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
    """Shorten ``release`` to (major, minor), unless ``others`` has a patch of the same minor version to tell it
    from.
    """
    return release if any(other[:2] == release[:2] for other in others) else release[:2]
