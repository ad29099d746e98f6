"""`report_profile`: prints a profile, checks its allocations, and formats the failure messages."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ._errors import MemoryCheckError, require_torch
from ._events import collector_paused
from ._expectations import Expectation, Outcome, differing_fields, match, parse_expectations
from ._profile_events import ProfileEvent, read_profile
from ._sizes import format_exact, parse_size
from ._user_code import UserCode, user_code_filter

if TYPE_CHECKING:
    import torch

_CONTEXT = 5
_LISTED = 10


def report_profile(
    prof: torch.profiler.profile,
    check_events: Iterable[tuple[str, Mapping[str, Any]]] | None = None,
    *,
    allow_remaining_allocs: bool = False,
    size_threshold: int | str = 100,
    device: str | torch.device | None = None,
    user_code: UserCode = None,
    _size_threshold: int | None = None,
) -> None:
    """Print a finished profile as an indented tree in time order, and check its allocations.

    Args:
        prof: A profile taken with CPU activity, `profile_memory=True`, `with_stack=True` and `record_shapes=True`.
        check_events: The expected events in order, as `(event, fields)` pairs. Strings may contain the wildcard `*`.
            Every allocation or free of at least `size_threshold` bytes must match the next pair, while other events may
            be skipped. The events and their fields are `alloc` and `dealloc` (`id`, `name`, `size`, `total_alloc`),
            `torchop` (`name`, `inputs`), `pycall` (`caller_loc`, `caller_name`, `callsite_name`) and `pyccall`
            (`caller_loc`, `caller_name`).
        allow_remaining_allocs: Accept allocations that are still alive at the end.
        size_threshold: Smaller allocations need not be listed, and `total_alloc` may be off by less than this.
        device: Show and check only the allocations and frees on this device. "cuda" means all GPUs.
        user_code: The source files whose calls are shown, as for `measure_memory`.
        _size_threshold: An alias of `size_threshold`, for code written for RETURNN's version of this function.

    Raises:
        MemoryCheckError: An event or an entry found no match, or an allocation remained.
        MeasurementError: The profile is unfinished, lacks a flag, saw nothing, or cannot see a device's memory.
        ValueError: An entry is malformed.
    """
    __tracebackhide__ = True
    require_torch()
    threshold = parse_size(size_threshold if _size_threshold is None else _size_threshold, "size_threshold")
    # This is for speed: the garbage collector would rescan the growing list of events many times.
    with collector_paused():
        expected = None if check_events is None else parse_expectations(check_events)
        events, remaining = read_profile(prof, user_code_filter(user_code), device)
        outcome = None if expected is None else match(events, expected, threshold)
        print("\n".join(_tree(events, outcome)))

    problems = []
    if expected is not None and outcome is not None:
        if outcome.unexpected is not None:
            problems.append(_unexpected_event(events, expected, outcome, threshold))
        elif len(outcome.matched) < len(expected):
            problems.append(_unmatched_entries(events, expected, outcome))
    if remaining and allow_remaining_allocs:
        print(_remaining(remaining, len(remaining)))
    elif remaining:
        problems.append(f"{_remaining(remaining, _LISTED)}\nFree them, or pass allow_remaining_allocs=True.")
    if problems:
        raise MemoryCheckError("\n\n".join(problems))


def _tree(
    events: Sequence[ProfileEvent], outcome: Outcome | None, start: int = 0, stop: int | None = None
) -> list[str]:
    """Format ``events[start:stop]`` as indented lines, and mark those that ``outcome`` matched or did not expect.

    The marks are plain ASCII, since some consoles cannot print other characters.
    """
    marks: dict[int | None, str] = {}
    if outcome is not None:
        marks = {index: f"  <- matches check_events[{entry}]" for entry, index in enumerate(outcome.matched)}
        marks[outcome.unexpected] = "  <- UNEXPECTED"
    shown = events[start:stop]
    indent = min((event.depth for event in shown), default=0)
    return [f"{'  ' * (event.depth - indent)}{event!s}{marks.get(i, '')}" for i, event in enumerate(shown, start)]


def _unexpected_event(
    events: Sequence[ProfileEvent], expected: Sequence[Expectation], outcome: Outcome, threshold: int
) -> str:
    assert outcome.unexpected is not None
    event, position = events[outcome.unexpected], len(outcome.matched)
    if position == len(expected):
        lines = [
            f"check_events has no entry left for this {event.kind}.",
            f"  expected: no more allocations or frees of {threshold} bytes or more",
            f"  actual:   {event}",
        ]
    else:
        entry = expected[position]
        lines = [f"check_events[{position}] does not match.", f"  expected: {entry}", f"  actual:   {event}"]
        if entry.kind == event.kind:
            differing = differing_fields(entry, event, threshold)
            lines += [f"  {name}: expected {entry.fields[name]!r}, got {event.fields[name]!r}" for name in differing]
    if position:
        lines.append(f"  last match: check_events[{position - 1}], {events[outcome.matched[-1]]}")
    context = _tree(events, outcome, max(0, outcome.unexpected - _CONTEXT), outcome.unexpected + _CONTEXT + 1)
    return "\n".join([*lines, "Events around it:", *(f"  {line}" for line in context)])


def _unmatched_entries(events: Sequence[ProfileEvent], expected: Sequence[Expectation], outcome: Outcome) -> str:
    position = len(outcome.matched)
    lines = [f"The profile ended with {len(expected) - position} of {len(expected)} entries unmatched."]
    lines += [f"  expected: check_events[{i}], {expected[i]}" for i in range(position, len(expected))[:_LISTED]]
    start = outcome.matched[-1] if position else 0
    lines.append(f"Actual events, from the {'last match' if position else 'start'}:")
    return "\n".join([*lines, *(f"  {line}" for line in _tree(events, outcome, start, start + 2 * _CONTEXT))])


def _remaining(allocations: Sequence[ProfileEvent], listed: int) -> str:
    largest = sorted(allocations, key=lambda event: -event.fields["size"])
    total = sum(event.fields["size"] for event in largest)
    lines = [f"Remaining allocations: {len(largest)} still alive at the end, {format_exact(total)} in all."]
    lines += [f"  {event}" for event in largest[:listed]]
    if len(largest) > listed:
        lines.append(f"  and {len(largest) - listed} more")
    return "\n".join(lines)
