"""Choosing how to cut a step into segments, each of which backward recomputes at once.

A cut stores the results that cross it. Few cuts store little, but bring back much at once. The estimate of a peak here
counts those two things and nothing else, so it only serves to compare ways of cutting.

A *layout* is a set of blocks and the cuts within them. The *fine* layout has the blocks of `blocks.py`, and each end of
a block is a cut. The *coarse* layout has the outermost modules that the step calls, so a segment can be a run of
neighbouring blocks, together with the ops between them.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from .blocks import Block
from .survey import Place, Result, Survey

#: Roughly how many positions are considered for a cut, besides the ends of blocks.
_CANDIDATES = 120


@dataclass(frozen=True)
class Layout:
    blocks: Sequence[Block]
    #: For each block's name, the ops whose results cross a cut and so are stored, as pairs of name and occurrence.
    kept: dict[str, set[tuple[str, int]]] = field(default_factory=dict)
    #: In the coarse layout: the blocks of the fine layout that lie within `blocks`.
    inner: Sequence[Block] = ()


class _Span(NamedTuple):
    """A result, and the last op that would need it in a replay."""

    size: int
    maker: int
    last_reader: int


class _Cutting(NamedTuple):
    estimate: int
    #: A cut at position i lies just before op i.
    cuts: list[int]


def layouts_to_try(survey: Survey, fine: Sequence[Block], outer: Sequence[Block], budget: int) -> list[Layout]:
    """The layouts to plan with, in order.

    The fine layout gives faster plans, so it comes first, unless even tracing it would need too much memory.
    """
    if not survey.results:
        return [Layout(fine)]
    names = {block.name for block in fine}
    in_fine = [next((place for place in places if place.block in names), None) for places in survey.ops]
    cutter = _Cutter(survey.results, in_fine, _ends(in_fine))

    # Planning works best on whole layers, so a layer is cut only if that at least halves the estimate.
    used = whole = cutter.best(within=set())
    finest = cutter.best(within=names)
    if whole.estimate > 2 * finest.estimate:
        used = finest
    elif long := {block.name for block in fine if block.joints}:
        used = cutter.best(within=long)
    layouts = [Layout([replace(block, joints=()) for block in fine], cutter.kept(used))]

    outermost = {places[0].block for places in survey.ops}
    is_nested = any(place.block in outermost for places in survey.ops for place in places[1:])
    if outermost <= names or is_nested:
        return layouts
    cutter = _Cutter(survey.results, [places[0] for places in survey.ops], _ends(in_fine))
    coarsest = cutter.best(within=outermost)
    if coarsest.estimate > 0.9 * finest.estimate:
        return layouts
    blocks = [Block(block.name, block.module) for block in (*outer, *fine) if block.name in outermost]
    coarse = Layout(blocks, cutter.kept(coarsest), [block for block in fine if block.name not in outermost])
    return [coarse] if used.estimate > max(budget, 1.25 * coarsest.estimate) else [*layouts, coarse]


class _Cutter:
    """Finds where to cut a step into recomputed segments, so that its estimated peak memory is lowest.

    It works on one `Layout`, that is, one choice of the submodules (blocks) that may be recomputed.

    Args:
        places: Each op's place in the layout's blocks. None for an op outside them, which is never recomputed.
        promising: Positions that are worth weighing for a cut.
    """

    def __init__(self, results: Sequence[Result], places: Sequence[Place | None], promising: Sequence[int]) -> None:
        self._places = places
        self._results: list[_Span] = []
        saved, crossing, blocked = ([0] * (len(places) + 1) for _ in range(3))
        for result in results:
            last_reader = max((reader for reader in result.readers if places[reader]), default=result.maker)
            self._results.append(_Span(result.size, result.maker, last_reader))
            saved[result.maker + 1] += result.size * result.is_saved
            changes, amount = (crossing, result.size) if result.keepable else (blocked, 1)
            changes[result.maker + 1] += amount
            changes[last_reader + 1] -= amount
        #: For each position, the bytes of the saved results that were made before it.
        self._saved = list(accumulate(saved))
        # Pick candidates that are spread evenly: divide the step into stretches that save equally many bytes, and take
        # from each stretch the position that the fewest bytes cross.
        narrowest: dict[int, tuple[int, int]] = {}
        overwritten = list(accumulate(blocked))
        for position, width in enumerate(accumulate(crossing)):
            band = self._saved[position] * _CANDIDATES // (self._saved[-1] + 1)
            if not overwritten[position]:
                narrowest[band] = min(narrowest.get(band, (width, position)), (width, position))
        self._candidates = {position for _, position in narrowest.values()}
        self._candidates.update(at for at in promising[:: len(promising) // _CANDIDATES + 1] if not overwritten[at])

    def best(self, within: set[str]) -> _Cutting:
        """Cut at the ends of the blocks, and within the named ones wherever that lowers the estimate."""
        places, ends = self._places, _ends(self._places)
        optional = (at for at in self._candidates - {len(places)} if (place := places[at]) and place.block in within)
        positions = sorted({*ends, *optional})
        crossing = self._crossing(positions)
        #: For each position, the segments that can end there: their start, the bytes that they bring back, and the
        #: bytes that they leave stored.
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
        return _Cutting(high, [positions[index] for index in _cut_within(high, segments) or ()])

    def _crossing(self, positions: list[int]) -> list[tuple[list[int], list[int]]]:
        """For each position: the ops whose results cross it, and the running sums of those results' sizes."""
        crossing: list[tuple[list[int], list[int]]] = [([], [0]) for _ in positions]
        for result in self._results:
            for makers, sizes in crossing[_crossed(result, positions)]:
                makers.append(result.maker)
                sizes.append(sizes[-1] + result.size)
        return crossing

    def kept(self, cutting: _Cutting) -> dict[str, set[tuple[str, int]]]:
        places = self._places
        inner = sorted(set(cutting.cuts).difference(_ends(places)))
        kept: dict[str, set[tuple[str, int]]] = {}
        for result in self._results:
            place = places[result.maker]
            if place is not None and any(_call_of(places[at]) == place.call for at in inner[_crossed(result, inner)]):
                kept.setdefault(place.block, set()).add((place.name, place.occurrence))
        return kept


def _cut_within(limit: int, segments: Sequence[Iterable[tuple[int, int, int]]]) -> list[int] | None:
    """The indices of the cuts that store least while no segment takes the estimate over `limit`. None if none do."""
    best: list[tuple[int, int] | None] = [(0, 0)]  # the bytes stored up to each position, and the cut before it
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
    """The slice of the sorted `positions` that lie between the result's op and its last reader."""
    return slice(bisect_right(positions, result.maker), bisect_right(positions, result.last_reader))


def _call_of(place: Place | None) -> int | None:
    return None if place is None else place.call


def _ends(places: Sequence[Place | None]) -> list[int]:
    """The positions at which a block's call begins or ends, and those of the start and the end of the step."""
    changes = (at for at, (one, other) in enumerate(pairwise(map(_call_of, places)), start=1) if one != other)
    return [0, *changes, len(places)]
