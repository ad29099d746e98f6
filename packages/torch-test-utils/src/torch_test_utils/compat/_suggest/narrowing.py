"""Implements ``suggest --narrow``, which bisects untested torch releases to find where each failure starts or ends.

Each release is installed only once, and the tests of all unresolved registry entries run on it together.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from ..._common.gate import DEVICES, Gate
from ..._common.registry import Registry
from ..._common.text import counted
from ..._common.versions import Release, dotted
from ..._core.build import PLATFORM
from ..._core.results import Run
from .._command import say
from .._errors import NoResult
from .plan import Plan, make_plan
from .scopes import between

Probe = Callable[[Release, Collection[str], str | None, str | None], Run]
"""A function that runs tests while ignoring their skips and xfails.

It takes a torch minor version, the test ids, a Python version and a device.
"""


class _Place(NamedTuple):
    """The Python version and device on which to reproduce a failure. None means the project's default."""

    python: str | None
    device: str | None


def narrow(plan: Plan, registry: Registry, probe: Probe) -> Plan:
    """Run tests on untested torch versions with ``probe`` until every range in ``plan`` is exact.

    Return the new plan.
    """
    tests: defaultdict[_Place, set[str]] = defaultdict(set)
    tried: set[tuple[_Place, Release]] = set()
    while True:
        stretches = []
        for gate, own in _open_gates(plan):
            place = _place_of(gate, plan)
            # Keep running a test even after its own range is exact, so that all tests have results for the same
            # releases.
            tests[place] |= own
            stretches += [(place, [m for m in minors if (place, m) not in tried]) for minors in _untested(gate, plan)]
        place, minors = max(stretches, key=lambda stretch: len(stretch[1]), default=(_Place(None, None), []))
        if not minors:
            return plan
        minor = minors[len(minors) // 2]
        tried.add((place, minor))
        say(f"[{len(tried)}] torch {dotted(minor)}: trying {counted(len(tests[place]), 'test')}")
        try:
            run = probe(minor, tests[place], *place)
            if not run.tests:
                raise NoResult("; ".join(run.problems))
        except NoResult as problem:
            say(f"  no result, so it stays untested: {problem}")
        else:
            plan = make_plan(registry, plan.evidence.including(run), plan.gates_library)


def can_narrow(plan: Plan) -> int:
    """Count the registry entries in ``plan`` whose version range `narrow` could make more exact."""
    return sum(any(_untested(gate, plan)) for gate, _ in _open_gates(plan))


def _open_gates(plan: Plan) -> Iterator[tuple[Gate, set[str]]]:
    """Yield each gate that has ``untested`` releases which we can test on this machine, together with its tests."""
    for revision in plan.revisions:
        gate = revision.new
        if gate is None or gate.untested is None or not revision.tests or PLATFORM not in (gate.platform or [PLATFORM]):
            continue
        # Leave out non-strict gates, because one pass of a flaky test proves nothing. Also leave out skips that are
        # already in the registry, because `suggest` never changes those.
        if gate.strict and (gate.action == "xfail" or revision.old is None):
            yield gate, revision.tests.union(plan.evidence.selected(gate.selector) if gate.selector else ())


def _untested(gate: Gate, plan: Plan) -> list[list[Release]]:
    """Return a list of minor versions for each range in ``gate.untested``, within the span of the tested releases."""
    releases = plan.evidence.releases()
    span = between(releases[0], releases[-1])
    specifiers = gate.untested.specifiers if gate.untested else ()
    return [[minor for minor in span if specifier.matches((*minor, 0))] for specifier in specifiers]


def _place_of(gate: Gate, plan: Plan) -> _Place:
    setups = plan.evidence.setups_in(plan.evidence.applying(gate))
    device = min((setup.device for setup in setups if setup.device in DEVICES), key=DEVICES.index, default="cpu")
    python = dotted(max(setup.python for setup in setups)) if gate.python and setups else None
    return _Place(python, None if device == "cpu" else device)
