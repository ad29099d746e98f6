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
    """An index of the tests. Each method returns all that match and perhaps others, so the caller checks each."""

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
            # A word beside a wildcard may be only the end, the start or the middle of a word in an id.
            is_start, is_end = pattern[word.start() - 1 : word.start()] != "*", pattern[word.end() :][:1] != "*"
            groups = map(self._by_word.__getitem__, self._words_like(word[0], is_start, is_end))
            best = _if_fewer(groups, best)
        return best

    def meeting(self, holder: str, condition: Parameters) -> Sequence[str]:
        """List candidates for the tests in ``holder``, a folder, module, class or function, that meet the condition.

        The result is the shorter of two lists: all tests in the holder, or all tests that meet the condition.
        """
        best: Sequence[str] = self.under.get(holder, [])
        for name, values in condition.named:
            best = _if_fewer((self._by_value.get((name, value), []) for value in values), best)
        if condition.id_parts:
            first_parts = (part.partition("-")[0] for part in condition.id_parts)
            best = _if_fewer((self._by_value.get(("", part), []) for part in first_parts), best)
        return best

    def shape_counts(self, function: str) -> Counter[str]:
        """Count the cases of a function that have each of the `shapes`."""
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
        """The tests by a parameter's name and value. The empty name stands for a part of the id."""
        found = defaultdict(list)
        for test, values in self._parameters.items():
            for key in [*(values or {}).items(), *(("", part) for part in set(parameter_id(test).split("-")))]:
                found[key].append(test)
        return found


def holder_of(pattern: str) -> str:
    """Return the innermost folder, module, class or function that holds all that a pattern can match.

    >>> holder_of("tests/a.py::f[*-x]"), holder_of("tests/test_*.py"), holder_of("*::f"), holder_of("tests/a.py")
    ('tests/a.py::f', 'tests', '*', 'tests/a.py')
    """
    return literal_id(pattern) or [ROOT, *lineage(pattern.partition("*")[0])[:-1]][-1]


def id_parts(test: str) -> set[str]:
    return set(parameter_id(test).split("-")) - {""}


def shapes(test: str) -> set[str]:
    """List wildcard patterns for the brackets of this id.

    Each keeps one or two neighbouring parts, as separated by dashes, and has ``*`` for the rest.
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
    """Return the tests of all the groups as one list, or ``best`` if that has fewer."""
    chosen, count = [], 0
    for group in groups:
        if (count := count + len(group)) >= len(best):
            return best
        chosen.append(group)
    return chosen[0] if len(chosen) == 1 else list(dict.fromkeys(itertools.chain(*chosen)))
