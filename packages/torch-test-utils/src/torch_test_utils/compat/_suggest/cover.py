"""Finds a short selector that chooses some tests and no others."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from ..._common.selector import Parameters, Selector, function_of, lineage, parameter_id, pattern_for
from .evidence import EVERYTHING, Evidence

_VALUES_IN_CONDITION = 3
_CONDITIONS_TRIED = 8


class Cover:
    """Selects ``tests`` for a gate that applies in the setups ``applying``.

    Any other test is *forbidden*, unless the gate would change nothing for it because it is skipped in those setups.
    """

    def __init__(self, evidence: Evidence, tests: Collection[str], applying: int) -> None:
        self._evidence = evidence
        self._tests = set(tests)
        self._applying = applying
        self._lineages = {test: [EVERYTHING, *lineage(test)] for test in sorted(tests)}

    def selector(self) -> Selector:
        """Try each condition on parameters that all the tests meet, and take the one that needs the fewest patterns."""
        best = Selector(self.patterns(Parameters()))
        if _cost(best) > (1, 0):
            for condition in list(self._conditions())[:_CONDITIONS_TRIED]:
                best = min(best, Selector(self.patterns(condition), condition), key=_cost)
        for named in best.parameters.named:  # a condition that saves no pattern would only confine the gate
            fewer = Parameters(named=tuple(other for other in best.parameters.named if other != named))
            best = min(Selector(self.patterns(fewer), fewer), best, key=_cost)
        return best

    def patterns(self, condition: Parameters) -> tuple[str, ...]:
        return tuple(self._below(list(self._lineages), 0, condition))

    def _below(self, tests: list[str], depth: int, condition: Parameters) -> Iterator[str]:
        """Cover tests that share their first ``depth + 1`` holders, by the innermost holder that they all share."""
        holder = self._lineages[tests[0]][depth]
        if any(len(self._lineages[test]) == depth + 1 for test in tests):  # the holder is itself one of the tests
            yield pattern_for(holder)
            return
        children = defaultdict(list)
        for test in tests:
            children[self._lineages[test][depth + 1]].append(test)
        is_function = holder == function_of(tests[0])
        if (is_function or len(children) > 1) and not any(True for _ in self._forbidden(holder, condition)):
            yield holder if depth == 0 else pattern_for(holder)
        elif is_function:
            yield from _by_id_parts(holder, tests, list(self._forbidden(holder, condition)))
        else:
            for group in children.values():
                yield from self._below(group, depth + 1, condition)

    def _forbidden(self, holder: str, condition: Parameters) -> Iterator[str]:
        for test in self._evidence.under[holder]:
            history = self._evidence.tests[test]
            harmless = (history.unaffected | history.imported) & ~history.passed
            if test in self._tests or not self._applying & ~harmless:
                continue
            if not condition or condition.hold(test, history.parameters):
                yield test

    def _conditions(self) -> Iterator[Parameters]:
        """Yield conditions that all the tests meet. Those by name come first, since they say more to a reader."""
        values = [self._evidence.tests[test].parameters or {} for test in self._lineages]
        seen = {name: sorted({own[name] for own in values}) for name in values[0] if all(name in own for own in values)}
        few = {name: tuple(texts) for name, texts in seen.items() if len(texts) <= _VALUES_IN_CONDITION}
        names = sorted(few, key=lambda name: len(few[name]))
        yield from (Parameters(named=((name, few[name]),)) for name in names[:4])
        if len(names) > 1:
            yield Parameters(named=tuple((name, few[name]) for name in names))

        parts = [_id_parts(test) for test in self._lineages]
        functions = dict.fromkeys(map(function_of, self._lineages))
        siblings = (test for function in functions for test in self._forbidden(function, Parameters()))
        in_siblings = Counter(part for test in siblings for part in _id_parts(test))
        if telling := _greedy_cover([own - in_siblings.keys() for own in parts], _VALUES_IN_CONDITION):
            yield Parameters(id_parts=tuple(sorted(telling)))
        for part in sorted(set.intersection(*parts), key=lambda part: (in_siblings[part], part)):
            yield Parameters(id_parts=(part,))


def _cost(selector: Selector) -> tuple[int, int]:
    return len(selector.patterns), sum(pattern.endswith("]") for pattern in selector.patterns)


def _id_parts(test: str) -> set[str]:
    return set(parameter_id(test).split("-")) - {""}


def _greedy_cover(choices: list[set[str]], limit: int) -> list[str] | None:
    """Pick words until each set holds one, the commonest first. Return None if that takes more than ``limit``."""
    picked: list[str] = []
    while choices:
        if len(picked) == limit or not all(choices):
            return None
        counts = Counter(word for words in choices for word in words)
        picked.append(min(counts, key=lambda word: (-counts[word], word)))
        choices = [words for words in choices if picked[-1] not in words]
    return picked


def _by_id_parts(function: str, tests: list[str], forbidden: list[str]) -> Iterator[str]:
    """Cover some cases of one function. A wildcard stands in where it saves patterns.

    >>> list(_by_id_parts("m::f", ["m::f[a-x]", "m::f[b-x]", "m::f[b-y]"], forbidden=["m::f[a-y]"]))
    ['m::f[*-x]', 'm::f[b-y]']
    """
    unusable = {shape for test in forbidden for shape in _shapes(test)}
    matched = defaultdict(set)
    for test in tests:
        for shape in _shapes(test) - unusable:
            matched[shape].add(test)
    left = set(tests)
    for shape in sorted(matched, key=lambda shape: (-len(matched[shape]), shape)):
        if len(matched[shape] & left) > 1:
            left -= matched[shape]
            yield f"{pattern_for(function)}[{shape}]"
    yield from (pattern_for(lineage(test)[-1]) for test in sorted(left))


def _shapes(test: str) -> set[str]:
    """List the patterns for the brackets of this id that spell one or two neighbouring parts, and no more."""
    parts = pattern_for(parameter_id(test)).split("-")
    spans = [(start, stop) for start in range(len(parts)) for stop in (start + 1, start + 2) if stop <= len(parts)]
    return {
        "*-" * (start > 0) + "-".join(parts[start:stop]) + "-*" * (stop < len(parts))
        for start, stop in spans
        if stop - start < len(parts)
    }
