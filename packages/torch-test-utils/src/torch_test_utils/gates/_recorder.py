"""Follows a run from its reports, for the summary of gates and the results file. Under xdist, on the controller."""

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
from .._common.text import counted
from .._core.build import PLATFORM, installed_build
from .._core.causes import split_message
from .._core.results import BAD_OUTCOMES, OUTCOMES, GateRecord, Result, Run, is_replaceable, now, write_run
from ._advice import revise
from ._devices import GPU_NAME, RUN_DEVICE
from ._reports import message_of, outcome_of
from ._warnings import WarningCollector

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter  # public only from pytest 8.4

_WORDING = {"xfailed": "failed as expected", "xpassed": "PASSED UNEXPECTEDLY", "skipped": "skipped", "passed": "passed"}


class Recorder:
    def __init__(self, config: pytest.Config, warnings: WarningCollector) -> None:
        self.config = config
        self.warnings = warnings
        self.started = now()
        self.tests: dict[str, Result] = {}
        self.running: dict[str, Result] = {}
        self.uncollected: list[str] = []
        self.unexpected_passes: list[pytest.TestReport] = []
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
        if report.when == "setup":  # a test that is run again starts afresh
            self.running[report.nodeid] = Result(parameters=getattr(report, "torch_parameters", None) or None)
        result = self.running.setdefault(report.nodeid, Result())
        outcome = outcome_of(report)
        if outcome is not None and OUTCOMES.index(outcome) > OUTCOMES.index(result.outcome):
            result.outcome = outcome
            # xdist reports the death of a worker with a phase of its own.
            result.phase = {"setup": None, "call": None, "teardown": "teardown"}.get(str(report.when), "crash")
            _describe(result, report)
        if hasattr(report, "torch_advice"):
            self.unexpected_passes.append(report)
        if report.when == "call" and outcome != "skipped":
            result.device = getattr(report, "torch_device", None)
        self.tests[report.nodeid] = result

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        yield  # other plugins may still change the exit status
        revise(self.unexpected_passes, self.tests)
        if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and any(r.gates for r in self.tests.values()):
            session.exitstatus = pytest.ExitCode.OK  # the tests are all in modules that are gated as a whole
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
            device=self.config.stash.get(RUN_DEVICE, self.config.getoption("torch_device")),
            gpu=self.config.stash.get(GPU_NAME, None),
            started=self.started,
            problems=problems,
            tests=dict(sorted(self.tests.items())),
            warnings=self.warnings.records,
            registry=self._unusual_registry(),
        )
        try:
            write_run(run, self.path)
        except OSError as error:
            raise pytest.UsageError(f"--torch-results: cannot write {self.path}: {error.strerror}") from error

    def _unusual_registry(self) -> str | None:
        path = self.config.rootpath / (self.config.getini("torch_registry") or DEFAULT_NAME)
        start = self.config.invocation_params.dir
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
    """Copy the message, the gates and the exception class from the report that decides a test's outcome."""
    result.message = message_of(report)
    result.gates = [GateRecord(**gate) for gate in getattr(report, "torch_gates", [])] or result.gates
    error = getattr(report, "torch_error", None) if result.outcome != "skipped" else None
    result.error_class = error["kind"] if error and error["kind"] != split_message(result.message)[0] else None
