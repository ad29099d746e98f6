"""Dividing the forward pass into segments, each of which backward recomputes as a unit.

A *cut* is the boundary between two segments. A tensor that is made before a cut and read after it has to be stored. So
few cuts mean few stored tensors, but also long segments, whose recomputed tensors are all in memory at once. The
estimate of peak memory in this module counts only those two things. It serves only to compare ways of cutting.

A `Layout` is a set of submodules that get checkpoint scopes, and the cuts within them. The *fine* layout has a scope on
each layer, so no segment is longer than a layer. The *coarse* layout has scopes on the outermost modules that the step
calls, so a segment can span several layers and the ops between them.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from .blocks import Block
from .survey import Place, Result, Survey

#: Roughly how many positions in the forward pass are considered as segment boundaries, besides the ends of layers.
_CANDIDATES = 120


@dataclass(frozen=True)
class Layout:
    blocks: Sequence[Block]
    #: For each submodule's name, the ops whose results are stored because a later segment reads them. An op is given by
    #: its name and the number of earlier ops with that name.
    kept: dict[str, set[tuple[str, int]]] = field(default_factory=dict)
    #: If `blocks` are outer modules, such as the whole model, these are the layers within them. Otherwise it is empty.
    inner: Sequence[Block] = ()


class _Span(NamedTuple):
    """A tensor's size, the index of the op that makes it, and the index of the last recomputed op that reads it."""

    size: int
    maker: int
    last_reader: int


class _Cutting(NamedTuple):
    estimate: int
    #: The boundaries between segments. A boundary at position i lies just before op i.
    cuts: list[int]


def layouts_to_try(survey: Survey, fine: Sequence[Block], outer: Sequence[Block], budget: int) -> list[Layout]:
    """Return the ways of dividing the model into recomputed segments, in the order in which to try them.

    `fine` has the model's layers, and `outer` their ancestors. A scope on each layer gives faster plans than scopes on
    the ancestors, so that layout comes first. It is left out if even measuring the step with it would need too much
    memory.
    """
    if not survey.results:
        return [Layout(fine)]
    names = {block.name for block in fine}
    in_fine = [next((place for place in places if place.block in names), None) for places in survey.ops]
    cutter = _Cutter(survey.results, in_fine, _ends(in_fine))

    # Plans come out best if each layer is one segment. So split layers only if that at least halves the estimated peak.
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
    """Finds where to cut the forward pass into recomputed segments, so that the estimated peak memory is lowest.

    Args:
        places: For each op, the checkpointed submodule that runs it. An entry is None for an op outside all such
            submodules, which is never recomputed.
        promising: Op indices to consider as segment boundaries, in addition to those that this class picks.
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

    def best(self, within: set[str]) -> _Cutting:
        """Return the segment boundaries with the lowest estimated peak.

        Each submodule call starts and ends a segment. Only the submodules named in `within` may be split further.
        """
        places, ends = self._places, _ends(self._places)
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
        return _Cutting(high, [positions[index] for index in _cut_within(high, segments) or ()])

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


def _ends(places: Sequence[Place | None]) -> list[int]:
    """Return the op indices at which a submodule call begins or ends, including the start and the end of the step."""
    changes = (at for at, (one, other) in enumerate(pairwise(map(_call_of, places)), start=1) if one != other)
    return [0, *changes, len(places)]
