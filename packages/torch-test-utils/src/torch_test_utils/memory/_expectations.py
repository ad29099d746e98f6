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
    matched: list[int]  # for each entry that matched, the index of its event
    unexpected: int | None  # the index of the large allocation or free at which matching stopped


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
    """Match the expected entries to the events in order.

    Each entry takes the first event that fits it. Matching stops at an allocation or free of at least `threshold` bytes
    that does not fit the next entry.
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
    """The entry's fields that an event of the same kind does not satisfy."""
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
        # Brackets may be a shell-style set of characters, or the brackets of a shape such as "float32[*, 3]".
        return fnmatchcase(str(actual), wanted) or fnmatchcase(str(actual), wanted.replace("[", "[[]"))
    if isinstance(actual, list) and isinstance(wanted, list | tuple):
        return len(actual) == len(wanted) and all(map(_fits, actual, wanted))
    return bool(actual == wanted)
