"""Recognises failures that look like chance, so that they get no strict gate, which the next run would contradict."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

from ..._common.selector import Parameters, Selector, function_of, pattern_for
from ..._core.causes import Cause
from .evidence import Evidence, Failures
from .failures import cause_to_gate

# How torch.testing, NumPy, unittest and gradcheck say that numbers differ.
_TOLERANCE = re.compile(r"are not close|allclose|Not equal to tolerance|not almost equal|Jacobian mismatch")


def is_about_tolerance(text: str) -> bool:
    return bool(_TOLERANCE.search(text))


def wandering(failures: Failures, evidence: Evidence) -> Iterator[tuple[Cause, list[str], Selector]]:
    """Find the functions that miss a tolerance on every release, though each of the failing cases passes on some.

    That is how a test with unseeded random inputs behaves. Yield the cause, the cases that failed, and a selector for
    all the cases that may fail next.
    """
    found: defaultdict[tuple[str, Cause], dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for test, own in failures.items():
        for bit, result in own:
            if is_about_tolerance(result.message):
                found[function_of(test), cause_to_gate(result)][test] |= bit
    for (function, cause), cases in sorted(found.items(), key=lambda item: min(item[1])):
        failing = present = 0
        for test, mask in cases.items():
            failing |= mask
            present |= evidence.tests[test].present
        if len(set(cases.values())) == 1 or evidence.releases(failing) != evidence.releases(present):
            continue
        selector = Selector((pattern_for(function),), _shared(function, list(cases), evidence))
        selected = map(evidence.tests.__getitem__, evidence.selected(selector))
        if all(case.passed or not case.failures for case in selected):  # a case that never passes must not be hidden
            yield cause, sorted(cases), selector


def _shared(function: str, cases: list[str], evidence: Evidence) -> Parameters:
    """Return the values that all these cases have, and that some other case of the function lacks."""

    def common(tests: list[str]) -> set[tuple[str, str]]:
        return set.intersection(*(set((evidence.tests[test].parameters or {}).items()) for test in tests))

    telling = common(cases) - common(evidence.under[function])
    return Parameters(named=tuple((name, (value,)) for name, value in sorted(telling)))
