"""Writes the results file and the "torch gates" terminal summary. With xdist, this runs in the controller."""

from __future__ import annotations

import os
import platform
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from .._common.registry import DEFAULT_NAME
from .._common.text import clipped, counted
from .._core.build import PLATFORM, installed_build
from .._core.causes import first_line, split_message
from .._core.problems import Kind, Problem
from .._core.results import (
    BAD_OUTCOMES,
    OUTCOMES,
    GateRecord,
    LibraryUse,
    Result,
    Run,
    is_replaceable,
    now,
    write_run,
)
from .._core.sources import Snapshot, snapshot, stamps
from ._advice import revise
from ._devices import GPU_NAME, RUN_DEVICE
from ._reports import message_of, outcome_of
from ._selection import SelectionWatcher
from ._warnings import WarningCollector

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter  # pytest exports this class publicly only from 8.4.

RECORDER = "torch-test-utils-recorder"
"""The name under which the `Recorder` is registered with pytest."""
_WORDING = {"xfailed": "failed as expected", "xpassed": "PASSED UNEXPECTEDLY", "skipped": "skipped", "passed": "passed"}


class Recorder:
    def __init__(self, config: pytest.Config, warnings: WarningCollector, selection: SelectionWatcher) -> None:
        self.config = config
        self.warnings = warnings
        self.selection = selection
        self.records_sources = True
        """If true, the results file includes hashes of the project's files.

        `torch-compat run` turns this off and records the hashes itself, so that it can include local dependencies.
        """
        self.may_be_empty = False
        """If true, collecting no tests is not a problem.

        It is set for a shard, since there may be more shards than tests.
        """
        self._stamps: dict[str, str] | None = None
        # If pytest's settings are in tests/pytest.ini, its root directory is tests/. The project is then the folder
        # above.
        start = config.invocation_params.dir
        self._project = start if start == config.rootpath.parent and (start / ".git").exists() else config.rootpath
        self.started = now()
        self.tests: dict[str, Result] = {}
        self.running: dict[str, Result] = {}
        self.never_started: set[str] = set()
        """The tests that pytest reports as xfailed without running them, as it does for ``xfail(run=False)``."""
        self.uncollected: list[str] = []
        self.unexpected_passes: list[pytest.TestReport] = []
        chosen = config.getoption("torch_results")
        self.path: Path | None = config.invocation_params.dir / os.path.expanduser(chosen) if chosen else None
        if self.path is not None and not is_replaceable(self.path):
            raise pytest.UsageError(
                f"--torch-results: {chosen} exists and is no results file; give a name like RUN.json"
            )
        # Overwrite the results file right away with one that says "did not finish". Otherwise, if pytest crashed, an
        # older file that reports success would remain.
        if not config.getoption("help", False):
            self.write_unfinished()

    def write_unfinished(self) -> None:
        self._write([Problem("pytest did not finish: it crashed, was killed or could not start", Kind.UNFINISHED)])

    def pytest_sessionstart(self) -> None:
        if self.path is not None and self.records_sources:
            self._stamps = stamps(self._project)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.passed:
            return
        result = self.tests[report.nodeid] = Result("error" if report.failed else "skipped", phase="collect")
        if any(gate["action"] == "xfail" for gate in getattr(report, "torch_gates", [])):
            result.outcome = "xfailed"
        _describe(result, report)
        if report.failed:
            self.uncollected.append(report.nodeid)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._expect(item.nodeid for item in session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Iterable[str]) -> None:
        self._expect(ids)

    def _expect(self, names: Iterable[str]) -> None:
        for name in names:
            self.tests.setdefault(name, Result())

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "setup":  # If the test is rerun, discard its earlier result.
            self.running[report.nodeid] = Result(parameters=getattr(report, "torch_parameters", None) or None)
        result = self.running.setdefault(report.nodeid, Result())
        outcome = outcome_of(report)
        if outcome is not None and OUTCOMES.index(outcome) > OUTCOMES.index(result.outcome):
            result.outcome = outcome
            # When a worker dies, xdist sends a report whose phase is none of the usual three.
            result.phase = {"setup": None, "call": None, "teardown": "teardown"}.get(str(report.when), "crash")
            _describe(result, report)
        is_expected_by_gate = result.gates and not getattr(report, "wasxfail", "").startswith("[NOTRUN]")
        if report.when == "setup" and outcome == "xfailed" and not is_expected_by_gate:
            self.never_started.add(report.nodeid)
        if hasattr(report, "torch_advice"):
            self.unexpected_passes.append(report)
        if report.when == "call" and outcome != "skipped":
            result.device = getattr(report, "torch_device", None)
        self.tests[report.nodeid] = result

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        yield  # Let the other plugins run first, since they may change the exit status.
        revise(self.unexpected_passes, self.tests)
        if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and any(r.gates for r in self.tests.values()):
            # No tests were collected because the registry skips or xfails their whole modules. That is not an error.
            session.exitstatus = pytest.ExitCode.OK
        sources = None
        if self._stamps is not None:
            sources = snapshot(self._project, self._stamps, stamps(self._project), self._registry)
        self._write(self._problems(session.exitstatus), sources)

    def _problems(self, status: int) -> list[Problem]:
        outcomes = Counter(result.outcome for result in self.tests.values())
        names = dict.fromkeys(self.uncollected)
        problems = [Problem(f"{name or 'the tests'} could not be collected", Kind.COLLECTION, name) for name in names]
        if status == pytest.ExitCode.INTERRUPTED and not problems:
            problems.append(Problem("the run was interrupted", Kind.INTERRUPTED))
        elif reason := self._why_all_were_skipped():
            problems.append(Problem(f"every test was skipped: {reason}", Kind.NOTHING_TESTED))
        elif status == pytest.ExitCode.NO_TESTS_COLLECTED:
            problems.append(Problem("no tests were collected", Kind.NOTHING_TESTED))
        elif status in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.INTERNAL_ERROR):
            problems.append(Problem(f"pytest stopped on an error (exit status {int(status)})", Kind.PYTEST_ERROR))
        elif status != pytest.ExitCode.OK and not any(outcomes[outcome] for outcome in BAD_OUTCOMES):
            problems.append(Problem(f"pytest ended with exit status {int(status)}", Kind.EXIT_STATUS))
        # Check for an empty run ourselves, since a conftest file or plugin may turn pytest's "no tests" exit status
        # into 0.
        if not (self.tests or problems or self.may_be_empty):
            problems.append(Problem("no tests were collected", Kind.NOTHING_TESTED))
        if outcomes["not run"]:
            problems.append(Problem(f"{counted(outcomes['not run'], 'test')} did not run", Kind.NOT_RUN))
        return problems

    def _why_all_were_skipped(self) -> str | None:
        """If every test was skipped, return the most common reason.

        Return None if any test ran, or if all the skips came from our version markers or the registry.
        """
        results = self.tests.values()
        tried = (each for name, each in self.tests.items() if name not in self.never_started)
        if any(each.outcome != "skipped" and (each.outcome, each.phase) != ("xfailed", "collect") for each in tried):
            return None
        reasons = Counter(first_line(result.message) or "no reason given" for result in results if not result.gates)
        return clipped(reasons.most_common(1)[0][0], 160) if reasons else None

    def _write(self, problems: list[Problem], sources: Snapshot | None = None) -> None:
        if self.path is None:
            return
        run = Run(
            torch=installed_build(),
            python=platform.python_version(),
            platform=PLATFORM,
            machine=platform.machine(),
            device=self.config.stash.get(RUN_DEVICE, self.config.getoption("torch_device")),
            gpu=self.config.stash.get(GPU_NAME, None),
            started=self.started,
            problems=problems,
            tests=dict(sorted(self.tests.items())),
            warnings=self.warnings.records,
            registry=self._unusual_registry(),
            selected=self.selection.selected,
            sources=sources,
        )
        try:
            write_run(run, self.path)
        except OSError as error:
            raise pytest.UsageError(f"--torch-results: cannot write {self.path}: {error.strerror}") from error

    @property
    def _registry(self) -> Path:
        return self.config.rootpath / str(self.config.getini("torch_registry") or DEFAULT_NAME)

    def _unusual_registry(self) -> str | None:
        path, start = self._registry, self.config.invocation_params.dir
        if path == start / DEFAULT_NAME:
            return None
        return Path(os.path.relpath(path, start) if path.drive == start.drive else path).as_posix()

    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
        applied: defaultdict[GateRecord, Counter[str]] = defaultdict(Counter)
        for result in self.tests.values():
            for gate in result.gates:
                applied[replace(gate, via=None)][_WORDING.get(result.outcome, "FAILED IN ANOTHER WAY")] += 1
        if applied:
            terminalreporter.section("torch gates")
        for gate in sorted(applied, key=lambda gate: (gate.issue or "~", gate.scope, gate.reason)):
            outcomes = ", ".join(f"{number} {outcome}" for outcome, number in sorted(applied[gate].items()))
            terminalreporter.line(f"{', '.join(filter(None, [gate.issue, gate.scope]))}: {outcomes}")
            for detail in (gate.reason, gate.url):
                if detail and detail != gate.issue:
                    terminalreporter.line(f"    {detail}")


def _describe(result: Result, report: pytest.TestReport | pytest.CollectReport) -> None:
    """Copy the message, the applied gates and the exception class from pytest's ``report`` into ``result``."""
    result.message = message_of(report)
    result.gates = [GateRecord(**gate) for gate in getattr(report, "torch_gates", [])] or result.gates
    error = getattr(report, "torch_error", None) if result.outcome != "skipped" else None
    result.error_class = error["kind"] if error and error["kind"] != split_message(result.message)[0] else None
    result.missing_module = error["missing_module"] if error else None
    result.library_use = LibraryUse(**error["library_use"]) if error and error["library_use"] else None
