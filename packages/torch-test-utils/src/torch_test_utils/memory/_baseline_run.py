"""Manages the memory baselines of a pytest session: the file is read once, and written once at the end.

A test may run in another process, with xdist, pytest-forked or the `isolated` marker. All three send the test's pytest
reports back to the main process. So each test attaches its measurements to its reports, and only the main process
writes the file.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator
from typing import Any

import pytest

from .._common.text import counted, shown
from .._common.versions import parse_release
from ..isolation._channel import CHILD_PLUGIN
from ._baseline_file import BaselineFile, store
from ._baselines import (
    FALLBACK_SETTING,
    UPDATE_FLAG,
    MemoryBaseline,
    RunState,
    Tolerance,
    Use,
    torch_minor,
)
from ._errors import MeasurementError
from ._pruning import Evidence, prune

PRUNE_FLAG = "--torch-memory-prune"
FILE_SETTING = "torch_memory_baselines"
TOLERANCE_SETTING = "torch_memory_tolerance"

# _USES and _TEST are attributes that we add to test reports. _MEMBERS is a key in an xdist worker's `workeroutput`.
_USES = "torch_memory_uses"
_TEST = "torch_memory_test"
_MEMBERS = "torch_memory_members"


class BaselineRun:
    """The pytest plugin for memory baselines. It is registered in the main process and in every worker."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._file = BaselineFile(config.rootpath / config.getini(FILE_SETTING))
        try:
            self._tolerance = Tolerance(config.getini(TOLERANCE_SETTING))
        except ValueError as error:
            raise pytest.UsageError(f"{TOLERANCE_SETTING}: {error}") from None
        try:
            self._fallback: bool = config.getini(FALLBACK_SETTING)
        # The exception class depends on the pytest version.
        except (TypeError, ValueError, pytest.UsageError) as error:
            raise pytest.UsageError(f"{FALLBACK_SETTING} must be true or false: {error}") from None
        self._update: bool = config.getoption(UPDATE_FLAG)
        self._prune: bool = config.getoption(PRUNE_FLAG)
        self._unreported: list[Use] = []
        self._uses: dict[str, Use] = {}
        self._evidence = Evidence()
        self._summary: list[str] = []

    def baseline_of(self, item: pytest.Item) -> MemoryBaseline:
        return MemoryBaseline(
            self._file.path,
            _test_id(item),
            tolerance=self._tolerance,
            update=self._update,
            fallback=self._fallback,
            run=RunState(self._file, self._unreported),
        )

    def _is_main_process(self) -> bool:
        return not hasattr(self._config, "workerinput") and not self._config.pluginmanager.has_plugin(CHILD_PLUGIN)

    def pytest_sessionstart(self) -> None:
        if self._prune and self._config.getoption("lf", False):
            raise pytest.UsageError(f"{PRUNE_FLAG} cannot be used with --last-failed, which hides tests from it.")
        if (self._update or self._prune) and self._is_main_process():
            try:
                self._file.check_writable()  # Fail now, instead of after all the tests have run.
            except MeasurementError as error:
                raise pytest.UsageError(str(error)) from None

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if self._prune and report.passed and isinstance(collector, pytest.File | pytest.Class):
            # One file can have two collectors, such as one for its tests and one for its doctests.
            self._evidence.members.setdefault(collector.nodeid, set()).update(node.nodeid for node in report.result)
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._unreported:
            setattr(report, _USES, self._unreported.copy())
            self._unreported.clear()
        if self._prune:
            setattr(report, _TEST, _test_id(item))
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        uses: list[Use] = getattr(report, _USES, [])
        self._uses.update((use["name"], use) for use in uses)
        if test := getattr(report, _TEST, None):
            if report.when == "call" and report.passed and type(report) is pytest.TestReport:  # not a subtest
                self._evidence.passed.add(test)
            elif not report.passed:
                self._evidence.incomplete.add(test)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Merge in the tests that an xdist worker collected, since the main process does not collect under xdist."""
        for parent, members in getattr(node, "workeroutput", {}).get(_MEMBERS, {}).items():
            self._evidence.members.setdefault(parent, set()).update(members)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._prune and hasattr(self._config, "workeroutput"):
            self._config.workeroutput[_MEMBERS] = self._evidence.members
        if not self._is_main_process():
            return
        self._summary += self._describe_fallbacks()
        if self._prune or (self._update and self._uses):
            try:
                self._summary += self._save()
            except MeasurementError as error:
                self._summary.append(f"ERROR: {error}")
                session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def _save(self) -> list[str]:
        """Write the new measurements to the file, prune it if that was requested, and return lines for the summary."""
        lines = []
        minor, where = torch_minor(), shown(self._file.path, self._config.rootpath)
        with self._file.editing() as baselines:
            if self._update and self._uses:
                for name, use in self._uses.items():
                    store(baselines, name, minor, use["figures"])
                lines.append(f"recorded {counted(len(self._uses), 'baseline')} for torch {minor} in {where}")
            if self._prune:
                self._evidence.measured.update(self._uses)
                self._evidence.devices.update(device for use in self._uses.values() for device in use["figures"])
                removed = prune(baselines, self._evidence, self._config.rootpath, minor)
                lines.append(f"removed {counted(len(removed), 'stale baseline')} from {where}")
                lines += [f"  {line}" for line in removed]
        return lines

    def _describe_fallbacks(self) -> list[str]:
        counts = Counter(minor for use in self._uses.values() for minor in set(use["borrowed_from"]))
        return [
            f"{counted(counts[minor], 'check')} on torch {torch_minor()} used the baseline of torch {minor}"
            for minor in sorted(counts, key=parse_release)
        ]

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._summary:
            terminalreporter.write_sep("-", "memory baselines")
            for line in self._summary:
                terminalreporter.write_line(line)


def _test_id(item: pytest.Item) -> str:
    """Return the test's node id without the "@group" that xdist appends to it under --dist=loadgroup."""
    head, name, _ = item.nodeid.rpartition(item.name)
    return head + name or item.nodeid
