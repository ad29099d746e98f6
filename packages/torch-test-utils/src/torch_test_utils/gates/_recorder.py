"""Follows a run from its reports, for the summary of gates and the results file. Under xdist, on the controller."""

from __future__ import annotations

import os
import platform
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from .._core.build import PLATFORM, installed_build
from .._core.results import BAD_OUTCOMES, OUTCOMES, GateRecord, Result, Run, is_replaceable, write_run
from .._core.text import counted
from ._devices import GPU_NAME
from ._reports import message_of, outcome_of

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter  # public only from pytest 8.4

_WORDING = {"xfailed": "failed as expected", "xpassed": "PASSED UNEXPECTEDLY", "skipped": "skipped"}


class Recorder:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.started = datetime.now(timezone.utc).isoformat(timespec="seconds")
        self.tests: dict[str, Result] = {}
        self.running: dict[str, Result] = {}
        self.uncollected: list[str] = []
        chosen = config.getoption("torch_results")
        self.path: Path | None = config.invocation_params.dir / os.path.expanduser(chosen) if chosen else None
        if self.path is not None and not is_replaceable(self.path):
            raise pytest.UsageError(
                f"--torch-results: {chosen} exists and is no results file; give a name like RUN.json"
            )
        # Written before anything can go wrong, so that neither a crash nor an earlier run's file reads as success.
        if not config.getoption("help", False):
            self._write(["pytest did not finish: it crashed, was killed or could not start"])

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.tests[report.nodeid] = Result("error" if report.failed else "skipped", message_of(report))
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
        if report.when == "setup":  # a test that is run again starts afresh
            self.running[report.nodeid] = Result()
        result = self.running.setdefault(report.nodeid, Result())
        outcome = outcome_of(report)
        if outcome is not None and OUTCOMES.index(outcome) > OUTCOMES.index(result.outcome):
            result.outcome, result.message = outcome, message_of(report)
            result.gates = [GateRecord(**gate) for gate in getattr(report, "torch_gates", [])] or result.gates
        if report.when == "call" and outcome != "skipped":
            result.device = getattr(report, "torch_device", None)
        self.tests[report.nodeid] = result

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        yield  # other plugins may still change the exit status
        self._write(self._problems(session.exitstatus))

    def _problems(self, status: int) -> list[str]:
        outcomes = Counter(result.outcome for result in self.tests.values())
        problems = [f"{name or 'the tests'} could not be collected" for name in dict.fromkeys(self.uncollected)]
        if status == pytest.ExitCode.INTERRUPTED and not problems:
            problems.append("the run was interrupted")
        elif status == pytest.ExitCode.NO_TESTS_COLLECTED:
            problems.append("no tests were collected")
        elif status in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.INTERNAL_ERROR):
            problems.append(f"pytest stopped on an error (exit status {int(status)})")
        elif status != pytest.ExitCode.OK and not any(outcomes[outcome] for outcome in BAD_OUTCOMES):
            problems.append(f"pytest ended with exit status {int(status)}")
        if outcomes["not run"]:
            problems.append(f"{counted(outcomes['not run'], 'test')} did not run")
        return problems

    def _write(self, problems: list[str]) -> None:
        if self.path is None:
            return
        run = Run(
            torch=installed_build(),
            python=platform.python_version(),
            platform=PLATFORM,
            machine=platform.machine(),
            device=self.config.getoption("torch_device"),
            gpu=self.config.stash.get(GPU_NAME, None),
            started=self.started,
            problems=problems,
            tests=dict(sorted(self.tests.items())),
        )
        try:
            write_run(run, self.path)
        except OSError as error:
            raise pytest.UsageError(f"--torch-results: cannot write {self.path}: {error.strerror}") from error

    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
        applied: defaultdict[GateRecord, Counter[str]] = defaultdict(Counter)
        for result in self.tests.values():
            for gate in result.gates:
                applied[gate][_WORDING.get(result.outcome, "FAILED IN ANOTHER WAY")] += 1
        if applied:
            terminalreporter.section("torch gates")
        for gate in sorted(applied, key=lambda gate: (gate.issue or "~", gate.scope, gate.reason)):
            outcomes = ", ".join(f"{number} {outcome}" for outcome, number in sorted(applied[gate].items()))
            terminalreporter.line(f"{', '.join(filter(None, [gate.issue, gate.scope]))}: {outcomes}")
            for detail in (gate.reason, gate.url):
                if detail and detail != gate.issue:
                    terminalreporter.line(f"    {detail}")
