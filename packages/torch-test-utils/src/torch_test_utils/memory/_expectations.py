"""Validates a `check_events` list and matches it against a profile's events."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from ._errors import unknown_name
from ._profile_events import FIELDS, ProfileEvent

_NUMBERS = ("id", "size", "total_alloc")


class Expectation(NamedTuple):
    kind: str
    fields: Mapping[str, Any]

    def __str__(self) -> str:
        return f"{self.kind} {dict(self.fields)}"


class Outcome(NamedTuple):
    matched: list[int]  # For each item of check_events that matched, the index of the profiler event that it matched.
    unexpected: int | None  # The index of the first large allocation or free that check_events did not expect, if any.


def parse_expectations(check_events: Iterable[Any]) -> list[Expectation]:
    """Convert a `check_events` list to `Expectation` records. Raise an error for an entry that could never match."""
    return [_parse(entry, f"check_events[{index}]") for index, entry in enumerate(check_events)]


def _parse(entry: Any, where: str) -> Expectation:
    if not (isinstance(entry, (tuple, list)) and len(entry) == 2 and isinstance(entry[1], (dict, Mapping))):
        raise ValueError(f"{where} is {entry!r}, but must be a pair such as ('alloc', {{'size': 400}}).")
    kind, fields = entry
    if not isinstance(kind, str) or kind not in FIELDS:
        raise ValueError(f"{where}: {unknown_name('event', kind, FIELDS)}")
    for name, value in fields.items():
        if name not in FIELDS[kind]:
            raise ValueError(f"{where}: {unknown_name(f'{kind} field', name, FIELDS[kind])}")
        if name in _NUMBERS and not hasattr(type(value), "__float__") and not _is_pattern(value):
            raise ValueError(f"{where}: {name} is {value!r}, but must be a number.")
    size = fields.get("size", "*")
    if not isinstance(size, str) and (size <= 0 if kind == "alloc" else size >= 0):
        raise ValueError(f"{where}: size is {size}, but is positive for an alloc and negative for a dealloc.")
    return Expectation(kind, fields)


def match(events: Sequence[ProfileEvent], expected: Sequence[Expectation], threshold: int) -> Outcome:
    """Match the ``expected`` items of ``check_events`` against the profiler's ``events``, in order.

    Each item takes the first remaining event that fits it, and other events are skipped. However, an allocation or free
    of at least ``threshold`` bytes may not be skipped: if it does not fit the next item, matching stops there.
    """
    matched: list[int] = []
    for index, event in enumerate(events):
        entry = expected[len(matched)] if len(matched) < len(expected) else None
        if entry is not None and entry.kind == event.kind and not differing_fields(entry, event, threshold):
            matched.append(index)
        elif "size" in event.fields and abs(event.fields["size"]) >= threshold:
            return Outcome(matched, index)
    return Outcome(matched, None)


def differing_fields(entry: Expectation, event: ProfileEvent, threshold: int) -> list[str]:
    """Return the names of the fields in which ``event`` differs from the expected ``entry`` of the same kind."""
    differing = []
    for name, wanted in entry.fields.items():
        actual = event.fields[name]
        if actual == wanted or _fits(actual, wanted):
            continue
        if name != "total_alloc" or _is_pattern(wanted) or abs(actual - wanted) >= threshold:
            differing.append(name)
    return differing


def _is_pattern(value: object) -> bool:
    return isinstance(value, str) and "*" in value


def _fits(actual: Any, wanted: Any) -> bool:
    if _is_pattern(wanted):
        # Try both meanings of brackets: a glob's set of characters, and literal brackets as in "float32[*, 3]".
        return fnmatchcase(str(actual), wanted) or fnmatchcase(str(actual), wanted.replace("[", "[[]"))
    if isinstance(actual, list) and isinstance(wanted, list | tuple):
        return len(actual) == len(wanted) and all(map(_fits, actual, wanted))
    return bool(actual == wanted)
