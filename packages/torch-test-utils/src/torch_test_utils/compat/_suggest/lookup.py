"""Finds the tests that a pattern or a condition may select, without looking at every test."""

from __future__ import annotations

import bisect
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from ..._common.selector import ROOT, Parameters, lineage, literal_id, parameter_id, pattern_for

_WORD = re.compile(r"\w+")


class Lookup:
    """An index of test ids. Its searches may return extra tests, so the caller must check each one that it gets."""

    def __init__(self, parameters: Mapping[str, Mapping[str, str] | None]) -> None:
        self._parameters = parameters
        self._shapes: dict[str, Counter[str]] = {}
        self._id_parts: dict[str, Counter[str]] = {}
        self.under: defaultdict[str, list[str]] = defaultdict(list)
        """The tests in each folder, module, class and function. A test is also listed under its own id."""
        for test in parameters:
            for name in (ROOT, *lineage(test)):
                self.under[name].append(test)

    def matching(self, pattern: str, condition: Parameters) -> Sequence[str]:
        if (name := literal_id(pattern)) is not None:
            return self.meeting(name, condition)
        best = self.meeting(holder_of(pattern), condition)
        for word in _WORD.finditer(pattern):
            # Next to a wildcard, a word in the pattern may be just part of a word in the id: `conv*` also matches
            # `conv2d`.
            is_start, is_end = pattern[word.start() - 1 : word.start()] != "*", pattern[word.end() :][:1] != "*"
            groups = map(self._by_word.__getitem__, self._words_like(word[0], is_start, is_end))
            best = _if_fewer(groups, best)
        return best

    def meeting(self, holder: str, condition: Parameters) -> Sequence[str]:
        """Return a superset of the tests that are in ``holder`` (a folder, module, class or function) and meet
        ``condition``.

        The result is the shorter of two lists: all tests in ``holder``, or all tests that meet the condition.
        """
        best: Sequence[str] = self.under.get(holder, [])
        for name, values in condition.named:
            best = _if_fewer((self._by_value.get((name, value), []) for value in values), best)
        if condition.id_parts:
            first_parts = (part.partition("-")[0] for part in condition.id_parts)
            best = _if_fewer((self._by_value.get(("", part), []) for part in first_parts), best)
        return best

    def shape_counts(self, function: str) -> Counter[str]:
        """Count how many parametrized cases of ``function`` match each wildcard pattern that `shapes` gives for
        them.
        """
        if function not in self._shapes:
            self._shapes[function] = Counter(shape for test in self.under[function] for shape in shapes(test))
        return self._shapes[function]

    def id_part_counts(self, function: str) -> Counter[str]:
        if function not in self._id_parts:
            self._id_parts[function] = Counter(part for test in self.under[function] for part in id_parts(test))
        return self._id_parts[function]

    def _words_like(self, word: str, is_start: bool, is_end: bool) -> Iterator[str]:
        if is_start and is_end:
            yield from self._by_word.keys() & {word}
        elif is_start:
            yield from _starting_with(word, self._words)
        elif is_end:
            yield from (found[::-1] for found in _starting_with(word[::-1], self._reversed_words))
        else:
            yield from (found for found in self._words if word in found)

    @cached_property
    def _by_word(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for test in self._parameters:
            for word in set(_WORD.findall(test)):
                found[word].append(test)
        return found

    @cached_property
    def _words(self) -> list[str]:
        return sorted(self._by_word)

    @cached_property
    def _reversed_words(self) -> list[str]:
        return sorted(word[::-1] for word in self._by_word)

    @cached_property
    def _by_value(self) -> dict[tuple[str, str], list[str]]:
        """Maps (parameter name, value) to the tests that have it. A dash-separated part of an id has the name ""."""
        found = defaultdict(list)
        for test, values in self._parameters.items():
            for key in [*(values or {}).items(), *(("", part) for part in set(parameter_id(test).split("-")))]:
                found[key].append(test)
        return found


def holder_of(pattern: str) -> str:
    """Return the id of the innermost folder, module, class or function that contains every match of ``pattern``.

    >>> holder_of("tests/a.py::f[*-x]"), holder_of("tests/test_*.py"), holder_of("*::f"), holder_of("tests/a.py")
    ('tests/a.py::f', 'tests', '*', 'tests/a.py')
    """
    return literal_id(pattern) or [ROOT, *lineage(pattern.partition("*")[0])[:-1]][-1]


def id_parts(test: str) -> set[str]:
    return set(parameter_id(test).split("-")) - {""}


def shapes(test: str) -> set[str]:
    """Return wildcard patterns that match the parameters in the id ``test``, such as ``a-*`` and ``*-b`` for
    ``f[a-b]``.

    Each pattern keeps one or two adjacent dash-separated parts, and has ``*`` for the rest.
    """
    parts = pattern_for(parameter_id(test)).split("-")
    spans = [(start, stop) for start in range(len(parts)) for stop in (start + 1, start + 2) if stop <= len(parts)]
    return {
        "*-" * (start > 0) + "-".join(parts[start:stop]) + "-*" * (stop < len(parts))
        for start, stop in spans
        if stop - start < len(parts)
    }


def _starting_with(start: str, words: list[str]) -> Iterator[str]:
    later = map(words.__getitem__, range(bisect.bisect_left(words, start), len(words)))
    return itertools.takewhile(lambda word: word.startswith(start), later)


def _if_fewer(groups: Iterable[list[str]], best: Sequence[str]) -> Sequence[str]:
    """Return the union of the tests in ``groups``, or ``best`` if that list is no longer than the groups together."""
    chosen, count = [], 0
    for group in groups:
        if (count := count + len(group)) >= len(best):
            return best
        chosen.append(group)
    return chosen[0] if len(chosen) == 1 else list(dict.fromkeys(itertools.chain(*chosen)))
