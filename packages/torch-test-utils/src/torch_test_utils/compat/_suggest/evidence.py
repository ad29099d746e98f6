"""Collects the outcome of each test in each setup, from the results of many pytest runs.

A *setup* is one combination of torch release, Python version, platform and device. These are all the conditions that a
registry entry can state. To save memory on large suites, each setup is assigned one bit, and a set of setups is stored
as an integer called a *mask*.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._common.gate import Gate
from ..._common.selector import Selector
from ..._common.versions import Ranges, Release, release_of
from ..._core.results import FAILURES, GateRecord, Result, Run
from .extent import Extent
from .failures import identity_of
from .lookup import Lookup

Failures = dict[str, list[tuple[int, Result]]]
"""Maps a test id to its failures. Each failure is the bit of the `Setup` in which it happened, and the result."""


class Setup(NamedTuple):
    torch: Release
    python: Release
    platform: str
    device: str


@dataclass(slots=True)
class History:
    """The outcomes of one test. Each integer field is a set of `Setup` values, with one bit for each.

    A module that failed to import in some run also gets a `History`.
    """

    present: int = 0
    passed: int = 0
    blocked: int = 0
    """The setups in which the test did not exist, because its module failed to import or was skipped."""
    imported: int = 0
    """For a module, class or folder: the setups in which pytest collected its tests."""
    failures: list[tuple[int, Result]] = field(default_factory=list)
    """Each failure, expected or not, paired with the bit of the `Setup` in which it happened."""
    parameters: dict[str, str] | None = None
    is_collector: bool = False

    @property
    def worked(self) -> int:
        return self.passed | self.imported

    @property
    def failed(self) -> int:
        return sum({bit for bit, _ in self.failures})


class Evidence:
    def __init__(self, runs: Iterable[Run]) -> None:
        self._runs = list(runs)
        self.setups: dict[Setup, int] = {}
        self.tests: dict[str, History] = {}
        self.gated: defaultdict[GateRecord, set[str]] = defaultdict(set)
        """Maps each skip or xfail rule in the results to the tests to which it applied in any run."""
        self.unexpected_passes: defaultdict[GateRecord | None, set[str]] = defaultdict(set)
        """Maps each xfail rule to the tests that passed despite it.

        The key None means pytest's own strict xfail marker.
        """
        self.unusable: list[Run] = []
        for run in self._runs:
            self._add(run)
        self.records: defaultdict[object, list[GateRecord]] = defaultdict(list)
        """The keys of `gated`, grouped by their `identity_of`."""
        for record in self.gated:
            self.records[identity_of(record)].append(record)
        self.lookup = Lookup({test: history.parameters for test, history in self.tests.items()})
        for name, history in self.tests.items():
            if history.is_collector:
                self._link_collector(name, history)
        self.extent = Extent(
            [run.selected for run in self._runs if run.selected and run.tests],
            [name for name, history in self.tests.items() if history.is_collector and not history.imported],
        )

    def including(self, run: Run) -> Evidence:
        return Evidence([*self._runs, run])

    def _add(self, run: Run) -> None:
        try:
            torch, python = release_of(run.torch.version if run.torch else ""), release_of(run.python)[:2]
        except ValueError:
            torch = python = ()
        if not (torch and run.tests):
            self.unusable.append(run)
            return
        for test, result in ((name, each) for name, own in run.tests.items() for each in own.attempts):
            setup = Setup(torch, python, run.platform, result.device or run.device)
            bit = self.setups.setdefault(setup, 1 << len(self.setups))
            history = self.tests.get(test) or self.tests.setdefault(test, History())
            history.present |= bit
            history.parameters = history.parameters or result.parameters
            history.is_collector |= result.phase == "collect" or "::" not in test
            if result.outcome in ("passed", "xpassed"):
                history.passed |= bit
            elif result.outcome in FAILURES or (result.outcome == "xfailed" and result.gates):
                history.failures.append((bit, result))
            for record in result.gates:
                self.gated[record].add(test)
            if result.outcome == "xpassed":
                for culprit in result.gates or (None,):
                    self.unexpected_passes[culprit].add(test)

    def _link_collector(self, name: str, collector: History) -> None:
        """Set ``imported`` on ``collector``, the history of the module, class or folder ``name``, and ``blocked`` on
        its tests.

        A module has a result of its own only where it failed to import or was skipped, so its tests were blocked there.
        Wherever its tests have results, the module was imported.
        """
        for test in self.lookup.under[name]:
            if test != name:
                collector.imported |= self.tests[test].present
                self.tests[test].blocked |= collector.present & ~self.tests[test].present

    def mask(self, condition: Callable[[Setup], bool]) -> int:
        return sum(bit for setup, bit in self.setups.items() if condition(setup))

    def setups_in(self, mask: int) -> list[Setup]:
        return [setup for setup, bit in self.setups.items() if bit & mask]

    def releases(self, mask: int = -1) -> list[Release]:
        return sorted({setup.torch for setup in self.setups_in(mask)})

    def fitting(self, gate: Gate) -> int:
        """Return the bit mask of the setups whose Python, platform and device match ``gate``, on any torch version."""
        return self.mask(lambda setup: gate.fits((*setup.python, 0), setup.platform, setup.device))

    def matching(self, ranges: Ranges) -> int:
        return self.mask(lambda setup: ranges.matches(setup.torch))

    def applying(self, gate: Gate) -> int:
        return self.fitting(gate) & self.matching(gate.torch) if gate.torch else 0

    def selected(self, selector: Selector) -> list[str]:
        found: dict[str, None] = {}
        for pattern in selector.patterns:
            single = Selector((pattern,), selector.parameters)
            candidates = self.lookup.matching(pattern, selector.parameters)
            found |= {test: None for test in candidates if single.selects(test, self.tests[test].parameters)}
        return list(found)
