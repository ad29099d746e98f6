"""Finds a short selector (the ``tests`` and ``parameters`` of a registry entry) for exactly the given tests.

A *holder* of a test is a folder, module, class or function that contains it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from ..._common.gate import Gate
from ..._common.selector import ROOT, Parameters, Selector, function_of, lineage, pattern_for
from .evidence import Evidence
from .lookup import id_parts, shapes

_VALUES_IN_CONDITION = 3
_CONDITIONS_TRIED = 8


class Cover:
    """Builds a `Selector` that matches exactly ``tests``, for the registry entry ``gate``.

    Every other test is *forbidden*: the selector must not match it, even if that test was skipped or never ran.
    """

    def __init__(self, evidence: Evidence, tests: Collection[str], gate: Gate) -> None:
        self._evidence = evidence
        self._tests = set(tests)
        self._applying = evidence.applying(gate)
        self._lineages = {test: [ROOT, *lineage(test)] for test in sorted(tests)}
        # A pattern that names a whole module or folder will also match tests that are added there later. That is safe
        # only if the expected error is specific to the bug. An AssertionError is not specific, and a skip hides every
        # error, so for those we name nothing larger than a test function.
        self._stays_in_functions = gate.action == "skip" or not gate.match or "AssertionError" in gate.raised_names

    def selector(self) -> Selector:
        """Return the selector with the fewest patterns, after trying several conditions on the tests' parameters."""
        best = Selector(self.patterns(Parameters()))
        if _cost(best) > (1, 0):
            for condition in list(self._conditions())[:_CONDITIONS_TRIED]:
                best = min(best, Selector(self.patterns(condition), condition), key=_cost)
        # Drop any parameter condition that does not reduce the number of patterns, since it would only restrict the
        # entry for no gain.
        for named in best.parameters.named:
            fewer = Parameters(named=tuple(other for other in best.parameters.named if other != named))
            best = min(Selector(self.patterns(fewer), fewer), best, key=_cost)
        return best

    def patterns(self, condition: Parameters) -> tuple[str, ...]:
        return tuple(self._below(list(self._lineages), 0, condition))

    def _below(self, tests: list[str], depth: int, condition: Parameters) -> Iterator[str]:
        """Yield patterns that match ``tests``, which are all in the same folder, module, class or function.

        ``depth`` is the index of that container in their `_lineages`. It is used as a single pattern if that is safe.
        Otherwise this method recurses into its children.
        """
        holder = self._lineages[tests[0]][depth]
        # The container itself failed, as when a module does not import.
        if any(len(self._lineages[test]) == depth + 1 for test in tests):
            yield pattern_for(holder)
            return
        children = defaultdict(list)
        for test in tests:
            children[self._lineages[test][depth + 1]].append(test)
        is_function = holder == function_of(tests[0])
        is_known = self._evidence.extent.has_all_of(holder)
        is_wanted = is_function or (len(children) > 1 and not self._stays_in_functions)
        if is_wanted and is_known and not self._holds_forbidden(holder, condition):
            yield holder if depth == 0 else pattern_for(holder)
        elif is_function and is_known and len(tests) > 1:
            yield from _by_id_parts(holder, tests, self._evidence.lookup.shape_counts(holder))
        else:
            for group in children.values():
                yield from self._below(group, depth + 1, condition)

    def _holds_forbidden(self, holder: str, condition: Parameters) -> bool:
        for test in self._evidence.lookup.meeting(holder, condition):
            history = self._evidence.tests[test]
            if test in self._tests or not condition.hold(test, history.parameters):
                continue
            # Modules and their tests never both have a result. If a module imported, only its tests have results, and
            # if it failed to import, only the module has one. A pattern may safely match the one that has no result
            # wherever the gate applies.
            is_judged_elsewhere = not (condition or self._applying & ~(history.imported | history.blocked))
            if not is_judged_elsewhere and (holder == ROOT or holder in lineage(test)):
                return True
        return False

    def _conditions(self) -> Iterator[Parameters]:
        """Yield conditions on parameters that all the tests satisfy.

        Conditions by name, such as ``dtype = "float16"``, come before those on parts of the id, since they are easier
        to read.
        """
        values = [self._evidence.tests[test].parameters or {} for test in self._lineages]
        seen = {name: sorted({own[name] for own in values}) for name in values[0] if all(name in own for own in values)}
        few = {name: tuple(texts) for name, texts in seen.items() if len(texts) <= _VALUES_IN_CONDITION}
        names = sorted(few, key=lambda name: len(few[name]))
        yield from (Parameters(named=((name, few[name]),)) for name in names[:4])
        if len(names) > 1:
            yield Parameters(named=tuple((name, few[name]) for name in names))

        parts = [id_parts(test) for test in self._lineages]
        own_counts = Counter(part for own in parts for part in own)
        counts = [self._evidence.lookup.id_part_counts(name) for name in set(map(function_of, self._lineages))]
        in_siblings = Counter({part: -count for part, count in own_counts.items()})
        for of_function in counts:
            in_siblings.update({part: of_function[part] for part in of_function.keys() & own_counts.keys()})
        if telling := _greedy_cover([{p for p in own if not in_siblings[p]} for own in parts], _VALUES_IN_CONDITION):
            yield Parameters(id_parts=tuple(sorted(telling)))
        for part in sorted(set.intersection(*parts), key=lambda part: (in_siblings[part], part)):
            yield Parameters(id_parts=(part,))


def _cost(selector: Selector) -> tuple[int, int]:
    return len(selector.patterns), sum(pattern.endswith("]") for pattern in selector.patterns)


def _greedy_cover(choices: list[set[str]], limit: int) -> list[str] | None:
    """Pick words until every set in ``choices`` contains a picked word, taking the most common word each time.

    Return None if that is impossible with ``limit`` words.
    """
    picked: list[str] = []
    while choices:
        if len(picked) == limit or not all(choices):
            return None
        counts = Counter(word for words in choices for word in words)
        picked.append(min(counts, key=lambda word: (-counts[word], word)))
        choices = [words for words in choices if picked[-1] not in words]
    return picked


def _by_id_parts(function: str, tests: list[str], shape_counts: Counter[str]) -> Iterator[str]:
    """Yield patterns that match exactly ``tests``, which are some of the parametrized cases of ``function``.

    A wildcard is used if it replaces several patterns and matches no other case. ``shape_counts`` says how many of the
    function's cases each wildcard pattern matches.

    >>> counts = Counter(shape for case in ("a-x", "a-y", "b-x", "b-y") for shape in shapes(f"m::f[{case}]"))
    >>> list(_by_id_parts("m::f", ["m::f[a-x]", "m::f[b-x]", "m::f[b-y]"], counts))
    ['m::f[*-x]', 'm::f[b-y]']
    """
    matched = defaultdict(set)
    for test in tests:
        for shape in shapes(test):
            matched[shape].add(test)
    left = set(tests)
    for shape in sorted(matched, key=lambda shape: (-len(matched[shape]), shape)):
        if len(matched[shape]) == shape_counts[shape] and len(matched[shape] & left) > 1:
            left -= matched[shape]
            yield f"{pattern_for(function)}[{shape}]"
    yield from (pattern_for(lineage(test)[-1]) for test in sorted(left))
