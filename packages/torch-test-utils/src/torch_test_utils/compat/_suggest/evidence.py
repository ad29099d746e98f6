"""What the runs say about each test.

A *setup* is all that a gate can tell apart: a torch release, a Python minor, a platform and a device. Setups are
numbered, and a set of them is an integer with one bit each, called a *mask*. That keeps a large suite small in memory.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._common.gate import Gate
from ..._common.selector import Selector, lineage, literal_id
from ..._common.versions import Release, release_of
from ..._core.results import FAILURES, GateRecord, Result, Run

EVERYTHING = "*"
"""The id that stands above all folders."""

Failures = dict[str, list[tuple[int, Result]]]
"""By test, each failure with the mask of its setup."""


class Setup(NamedTuple):
    torch: Release
    python: Release
    platform: str
    device: str


@dataclass(slots=True)
class History:
    """The setups in which one test had each kind of outcome. A module that once failed to import has one too."""

    present: int = 0
    passed: int = 0
    unaffected: int = 0
    """Where a gate would change nothing: the test was skipped, or pytest's own xfail marker expected its failure."""
    imported: int = 0
    """For a module, class or folder: where pytest collected its tests."""
    failures: list[tuple[int, Result]] = field(default_factory=list)
    """Each failure with its setup, including those that a gate expected."""
    parameters: dict[str, str] | None = None
    is_collector: bool = False

    @property
    def worked(self) -> int:
        return self.passed | self.imported


class Evidence:
    def __init__(self, runs: Iterable[Run]) -> None:
        self._runs = list(runs)
        self.setups: dict[Setup, int] = {}
        self.tests: dict[str, History] = {}
        self.gated: defaultdict[GateRecord, set[str]] = defaultdict(set)
        """The tests to which each gate applied in some run."""
        self.unexpected_passes: defaultdict[GateRecord | None, set[str]] = defaultdict(set)
        """By gate. The key is None for pytest's own strict xfail marker."""
        self.unusable: list[Run] = []
        self.under: defaultdict[str, list[str]] = defaultdict(list)
        """The tests in each folder, module, class and function. A test is also listed under its own id."""
        for run in self._runs:
            self._add(run)
        for test in self.tests:
            for name in (EVERYTHING, *lineage(test)):
                self.under[name].append(test)
        for name, history in self.tests.items():
            if history.is_collector:
                self._link_collector(name, history)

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
        for test, result in run.tests.items():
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
            elif result.outcome != "not run":
                history.unaffected |= bit
            for record in result.gates:
                self.gated[record].add(test)
            if result.outcome == "xpassed":
                for culprit in result.gates or (None,):
                    self.unexpected_passes[culprit].add(test)

    def _link_collector(self, name: str, collector: History) -> None:
        """Where a module's tests exist, it imported. Where it did not import, a gate on its tests changes nothing."""
        for test in self.under[name]:
            if test != name:
                collector.imported |= self.tests[test].present
                self.tests[test].unaffected |= collector.present & ~self.tests[test].present

    def mask(self, condition: Callable[[Setup], bool]) -> int:
        return sum(bit for setup, bit in self.setups.items() if condition(setup))

    def setups_in(self, mask: int) -> list[Setup]:
        return [setup for setup, bit in self.setups.items() if bit & mask]

    def releases(self, mask: int = -1) -> list[Release]:
        return sorted({setup.torch for setup in self.setups_in(mask)})

    def fitting(self, gate: Gate) -> int:
        """Return the setups that meet the gate's conditions, whatever their torch."""
        return self.mask(lambda setup: gate.fits((*setup.python, 0), setup.platform, setup.device))

    def applying(self, gate: Gate) -> int:
        return self.fitting(gate) & self.mask(lambda setup: bool(gate.torch and gate.torch.matches(setup.torch)))

    def selected(self, selector: Selector) -> list[str]:
        candidates: dict[str, None] = {}
        for pattern in selector.patterns:
            # Only the tests under the last whole name before a wildcard can match.
            holders = [literal_id(pattern)] if literal_id(pattern) else lineage(pattern.partition("*")[0])[:-1]
            candidates |= dict.fromkeys(self.under.get(holders[-1] or "" if holders else EVERYTHING, ()))
        return [test for test in candidates if selector.selects(test, self.tests[test].parameters)]
