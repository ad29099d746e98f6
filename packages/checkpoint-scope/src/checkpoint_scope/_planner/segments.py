"""Dividing the forward pass into segments, each of which backward recomputes as a unit.

A *cut* is the boundary between two segments. A tensor that is made before a cut and read after it has to be stored. So
few cuts mean few stored tensors, but also long segments, whose recomputed tensors are all in memory at once. The
estimate of peak memory in this module counts only those two things. It serves only to compare ways of cutting.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from .survey import Place, Result

#: Roughly how many positions in the forward pass are considered as segment boundaries, besides the ends of layers.
_CANDIDATES = 120


class _Span(NamedTuple):
    """A tensor's size, the index of the op that makes it, and the index of the last recomputed op that reads it."""

    size: int
    maker: int
    last_reader: int


class Cutting(NamedTuple):
    estimate: int
    #: The boundaries between segments. A boundary at position i lies just before op i.
    cuts: list[int]


class Cutter:
    """Finds where to cut the forward pass into recomputed segments, so that the estimated peak memory is lowest.

    Args:
        places: For each op, the checkpointed submodule that runs it. An entry is None for an op outside all such
            submodules, which is never recomputed.
        promising: Op indices to consider as segment boundaries, in addition to those that this class picks.
    """

    def __init__(self, results: Sequence[Result], places: Sequence[Place | None], promising: Sequence[int]) -> None:
        self._places = places
        self._results: list[_Span] = []
        self._saved_by_loss = list(_saved_after_last_call(results, places))
        saved, crossing, blocked = ([0] * (len(places) + 1) for _ in range(3))
        for result in results:
            last_reader = max((reader for reader in result.readers if places[reader]), default=result.maker)
            self._results.append(_Span(result.size, result.maker, last_reader))
            saved[result.maker + 1] += result.size if result.saved_at else 0
            changes, amount = (crossing, result.size) if result.keepable else (blocked, 1)
            changes[result.maker + 1] += amount
            changes[last_reader + 1] -= amount
        #: `_saved[i]` is the total bytes that the ops before op i save for backward.
        self._saved = list(accumulate(saved))
        # Pick evenly spread candidates for segment boundaries. Divide the ops into ranges that each save about the same
        # bytes for backward. From each range, take the position at which the fewest bytes pass from earlier ops to
        # later ones.
        narrowest: dict[int, tuple[int, int]] = {}
        overwritten = list(accumulate(blocked))
        for position, width in enumerate(accumulate(crossing)):
            band = self._saved[position] * _CANDIDATES // (self._saved[-1] + 1)
            if not overwritten[position]:
                narrowest[band] = min(narrowest.get(band, (width, position)), (width, position))
        self._candidates = {position for _, position in narrowest.values()}
        self._candidates.update(at for at in promising[:: len(promising) // _CANDIDATES + 1] if not overwritten[at])

    def best(self, within: set[str]) -> Cutting:
        """Return the segment boundaries with the lowest estimated peak.

        Each submodule call starts and ends a segment. Only the submodules named in `within` may be split further.
        """
        places, ends = self._places, call_ends(self._places)
        optional = (at for at in self._candidates - {len(places)} if (place := places[at]) and place.block in within)
        positions = sorted({*ends, *optional})
        crossing = self._crossing(positions)
        #: For each position, the segments that can end there. A segment is a triple: the index of its start in
        #: `positions`, the bytes that recomputing it allocates, and the bytes that it stores for later segments.
        segments: list[list[tuple[int, int, int]]] = [[]]
        for last, end in enumerate(positions[1:], start=1):
            makers, sizes = crossing[last]
            segments.append([])
            for first in range(bisect_left(positions, ends[bisect_left(ends, end) - 1]), last):
                start = positions[first]
                saved, stored = self._saved[end] - self._saved[start], sizes[-1] - sizes[bisect_left(makers, start)]
                segments[-1].append((first, saved, stored) if places[start] else (first, 0, max(saved, stored)))
        low, high = 0, 2 * sum(result.size for result in self._results) + 1
        while high - low > high // 200 + 1:
            middle = (low + high) // 2
            low, high = (low, middle) if _cut_within(middle, segments) is not None else (middle, high)
        return Cutting(high, [positions[index] for index in _cut_within(high, segments) or ()])

    def _crossing(self, positions: list[int]) -> list[tuple[list[int], list[int]]]:
        """For each of `positions`, list the tensors that are made before it and read after it.

        Each entry has the indices of the ops that make those tensors, and the running sum of the tensors' sizes.
        """
        crossing: list[tuple[list[int], list[int]]] = [([], [0]) for _ in positions]
        for result in self._results:
            for makers, sizes in crossing[_crossed(result, positions)]:
                makers.append(result.maker)
                sizes.append(sizes[-1] + result.size)
        return crossing

    def kept(self, cutting: Cutting) -> dict[str, set[tuple[str, int]]]:
        """Return the ops whose results `cutting` stores, by the name of their submodule.

        They include any output of the last submodule that the loss saves. Otherwise backward would recompute that whole
        submodule while the loss's own temporaries are alive.
        """
        places = self._places
        inner = sorted(set(cutting.cuts).difference(call_ends(places)))
        makers = list(self._saved_by_loss)
        for result in self._results:
            place = places[result.maker]
            if place is not None and any(_call_of(places[at]) == place.call for at in inner[_crossed(result, inner)]):
                makers.append(place)
        kept: dict[str, set[tuple[str, int]]] = {}
        for place in makers:
            kept.setdefault(place.block, set()).add((place.name, place.occurrence))
        return kept


def _saved_after_last_call(results: Sequence[Result], places: Sequence[Place | None]) -> Iterator[Place]:
    """Yield the ops in the last submodule call whose results autograd saves after that call, as the loss does."""
    end = max((index + 1 for index, place in enumerate(places) if place), default=0)
    for result in results:
        place = places[result.maker]
        if place is not None and place.call == _call_of(places[end - 1]) and result.saved_at >= end:
            yield place


def _cut_within(limit: int, segments: Sequence[Iterable[tuple[int, int, int]]]) -> list[int] | None:
    """Return the segment boundaries that store the fewest bytes while the estimated peak stays within `limit`.

    The boundaries are indices into `segments`. Return None if `limit` cannot be met.
    """
    # For each position: the fewest bytes stored up to there, and the previous boundary on the way to that minimum.
    best: list[tuple[int, int] | None] = [(0, 0)]
    for ending_here in segments[1:]:
        options = (
            (before[0] + stored, first)
            for first, saved, stored in ending_here
            if (before := best[first]) is not None and before[0] + max(saved, stored) <= limit
        )
        best.append(min(options, default=None))
    cuts = [len(best) - 1]
    while cuts[-1]:
        if (chosen := best[cuts[-1]]) is None:
            return None
        cuts.append(chosen[1])
    return cuts


def _crossed(result: _Span, positions: Sequence[int]) -> slice:
    """Return the slice of the sorted op indices `positions` that lie between making `result` and last reading it."""
    return slice(bisect_right(positions, result.maker), bisect_right(positions, result.last_reader))


def _call_of(place: Place | None) -> int | None:
    return None if place is None else place.call


def call_ends(places: Sequence[Place | None]) -> list[int]:
    """Return the op indices at which a submodule call begins or ends, including the start and the end of the step."""
    changes = (at for at, (one, other) in enumerate(pairwise(map(_call_of, places)), start=1) if one != other)
    return [0, *changes, len(places)]
