"""Choosing the `Layout`s that `fit` tries: which submodules are recomputed, and in which segments.

- The *fine* layout has a checkpoint scope on each layer, so no segment is longer than a layer.
- The *coarse* layout has scopes on the outermost modules that the step calls, so a segment can span several layers and
  the ops between them.
- If a model has no clear layers, the fine layout has one scope around many members. A further layout then has a scope
  on each of those members instead.
- The layout with *second calls* is like the fine one, except for the layers in which a scope would have to store much,
  as after a custom kernel. Backward recomputes each of those layers by calling it again.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace

from .blocks import Block, as_called
from .segments import Cutter, call_ends
from .survey import Place, Survey

#: Estimated peaks leave out the temporaries of backward. So a layout may be the best although its estimate is this many
#: times that of another.
_ESTIMATE_ERROR = 1.3


@dataclass(frozen=True)
class Layout:
    blocks: Sequence[Block]
    #: For each submodule's name, the ops whose results are stored because a later segment reads them. An op is given by
    #: its name and the number of earlier ops with that name.
    kept: dict[str, set[tuple[str, int]]] = field(default_factory=dict)
    #: If `blocks` are outer modules, such as the whole model, these are the layers within them. Otherwise it is empty.
    inner: Sequence[Block] = ()
    #: The names of the submodules that get no scope, because backward recomputes them by calling them a second time.
    called_again: Set[str] = frozenset()
    #: If the layout with second calls is measured first, these are the layouts without any. They are tried if a
    #: submodule is unsafe to call twice, or if they may meet the budget too.
    fallbacks: Sequence["Layout"] = ()
    #: The estimated bytes by which the peak of the best of `fallbacks` is higher than the peak of this layout.
    saving: int = 0


def layouts_to_try(survey: Survey, fine: Sequence[Block], outer: Sequence[Block], budget: int) -> list[Layout]:
    """Return the ways of dividing the model into recomputed segments, in the order in which to try them.

    `fine` has the model's layers, and `outer` their ancestors. A scope on each layer gives faster plans than scopes on
    the ancestors, so that layout comes first. It is left out if even measuring the step with it would need too much
    memory.
    """
    if not survey.results:
        return [Layout(fine)]
    names = {block.name for block in fine}
    in_fine = _places_in(names, survey)
    cutter = Cutter(survey.results, in_fine, call_ends(in_fine))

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
    lowest = finest.estimate
    if not outermost <= names and not is_nested:
        cutter = Cutter(survey.results, [places[0] for places in survey.ops], call_ends(in_fine))
        coarsest = cutter.best(within=outermost)
        if coarsest.estimate <= 0.9 * finest.estimate:
            blocks = [Block(block.name, block.module) for block in (*outer, *fine) if block.name in outermost]
            coarse = Layout(blocks, cutter.kept(coarsest), [block for block in fine if block.name not in outermost])
            layouts = [coarse] if used.estimate > max(budget, 1.25 * coarsest.estimate) else [*layouts, coarse]
            lowest = coarsest.estimate

    # A module with `joints` has many members that do not look like layers. Try a scope on each member too.
    undivided = {block.name for block in fine if block.joints}
    members = [replace(block, joints=()) for block in as_called(fine, set(survey.calls) - undivided)]
    if (member_names := {block.name for block in members}) != names:
        places = _places_in(member_names, survey)
        cutter = Cutter(survey.results, places, call_ends(places))
        if (each_whole := cutter.best(within=set())).estimate <= _ESTIMATE_ERROR * lowest:
            layouts.append(Layout(members, cutter.kept(each_whole)))
    return _with_second_calls(layouts, lowest, survey, fine, budget)


def _with_second_calls(
    layouts: list[Layout], lowest: int, survey: Survey, fine: Sequence[Block], budget: int
) -> list[Layout]:
    """Add a layout with second calls to `layouts` if it may beat `lowest`, their best estimated peak."""
    # Calling the whole model again would save no memory. So if that is the only block, take the modules that it calls.
    layers = as_called(fine, set(survey.calls) - {""})
    names = {block.name for block in layers}
    places = _places_in(names, survey)
    starts = [index for index, name in enumerate(survey.calls) if name in names]
    excluded = _never_called_again(survey, starts)
    stored, copied = _stored_by_call(survey, starts, excluded), _copied_by_call(survey, places)
    if not stored and not copied:
        return layouts
    whole = Cutter(survey.results, places, call_ends(places)).best(within=set()).estimate
    with_scopes, with_second_calls = lowest + stored.total(), whole + max(stored.values(), default=0)
    calls = set(stored) if with_second_calls <= 0.98 * with_scopes else set()
    # Second calls run the user's Python code twice, so they come last. They are measured first only if the other
    # layouts may be far from the budget, since even measuring those would then need too much memory.
    comes_first = bool(calls) and with_scopes > max(budget / 2, 1.1 * with_second_calls)
    calls |= {call for call, size in copied.items() if size > 0.05 * whole}
    if not (called_again := {survey.calls[call] for call in calls} - excluded):
        return layouts
    again = Layout([replace(block, joints=()) for block in layers], called_again=called_again)
    if comes_first:
        return [replace(again, fallbacks=layouts, saving=with_scopes - with_second_calls)]
    return [*layouts, again]


def _places_in(names: Set[str], survey: Survey) -> list[Place | None]:
    """Return, for each op of `survey`, its place in the outermost of the submodules `names` that runs it, or None."""
    return [next((place for place in places if place.block in names), None) for places in survey.ops]


def _layer_at(calls: int, starts: Sequence[int]) -> int | None:
    """Return the last of `starts`, the calls of layers, that is among the first `calls` entries of `Survey.calls`."""
    position = bisect_left(starts, calls)
    return starts[position - 1] if position else None


def _never_called_again(survey: Survey, starts: Sequence[int]) -> set[str]:
    """Return the names of the layers that have an op which may not repeat bit for bit, and that of the whole model.

    The name of the whole model is the empty string.
    """
    calls = (_layer_at(count, starts) for count in survey.unrepeatable)
    return {"", *(survey.calls[call] for call in calls if call is not None)}


def _stored_by_call(survey: Survey, starts: Sequence[int], excluded: Set[str]) -> Counter[int]:
    """Sum the bytes that a scope would have to store for backward and that a second call of a layer would not.

    Return the sums by the index of the layer's call in `survey.calls`. A layer's output is stored in either case, so a
    tensor that a later layer needs does not count. Nor do the layers named in `excluded`.
    """
    sums: Counter[int] = Counter()
    for each in survey.stored_results:
        call = _layer_at(each.made, starts)
        if call is not None and call == _layer_at(each.needed or 0, starts) and survey.calls[call] not in excluded:
            sums[call] += each.size
    return sums


def _copied_by_call(survey: Survey, places: Sequence[Place | None]) -> Counter[int]:
    """Sum the bytes that a scope may have to copy while it recomputes a layer, by the index of the layer's call.

    If one op reads a tensor and a later op overwrites it, as in torch's GRU cell, a scope may recompute the later op
    first. It must then keep a copy of the tensor for the earlier op. A second call runs the ops in order, and need not.
    """
    sums: Counter[int] = Counter()
    for result in survey.results:
        if not result.keepable and len(set(result.readers)) > 1 and (place := places[result.maker]) is not None:
            sums[place.call] += result.size
    return sums
