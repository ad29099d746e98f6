"""Takes the place of pytest's setup, call and teardown for an isolated test, and logs the reports."""

from __future__ import annotations

import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import pytest

from ._channel import STREAMS, Channel, Event, read_text
from ._diagnosis import diagnose
from ._errors import IsolationError
from ._launch import ChildRun, run_child
from ._marker import limits_of

_When = Literal["setup", "call", "teardown"]

# Only these plugins hear of the test's setup and teardown in this process; the others hear of them in the child.
# They skip a test before a child is started for it, and get ready to judge a crash.
_JUDGES = ("skipping", "torch_test_utils.gates._plugin")
_CAPTURE = ("capturemanager", "logging-plugin")


@dataclass
class _Entry:
    report: pytest.TestReport
    raised: bool = False
    subtest: bool = False


def run_isolated(item: pytest.Item, nextitem: pytest.Item | None, environment: dict[str, str]) -> None:
    ihook = item.ihook
    ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    setup = _call("setup", lambda: _hook(item, "pytest_runtest_setup", *_JUDGES, *_CAPTURE)(item=item))
    reports = [_make_report(item, setup)] if setup.excinfo else _run(item, environment)
    teardowns: list[pytest.TestReport] = []
    while reports and reports[-1].when == "teardown":
        teardowns.insert(0, reports.pop())
    for report in reports:
        ihook.pytest_runtest_logreport(report=report)

    # Fixtures of wider scope that earlier tests set up in this process may be due for their teardown.
    if item.session.shouldfail or item.session.shouldstop:
        nextitem = None
    hook = _hook(item, "pytest_runtest_teardown", "runner", *_CAPTURE)
    teardown = _call("teardown", lambda: hook(item=item, nextitem=nextitem))
    if teardown.excinfo or not teardowns:
        own = _make_report(item, teardown)
        own.sections[:0] = (teardowns or reports)[-1].sections
        teardowns = [*(report for report in teardowns if not report.passed), own]
    for report in teardowns:
        ihook.pytest_runtest_logreport(report=report)
    ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)


def _hook(item: pytest.Item, name: str, *plugins: str) -> Callable[..., Any]:
    manager = item.config.pluginmanager
    others = [plugin for plugin_name, plugin in manager.list_name_plugin() if plugin and plugin_name not in plugins]
    return manager.subset_hook_caller(name, remove_plugins=others)


def _make_report(item: pytest.Item, call: pytest.CallInfo[None]) -> pytest.TestReport:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "A plugin raised an exception during an old-style hookwrapper")
            report = item.ihook.pytest_runtest_makereport(item=item, call=call)
    except Exception:  # a plugin has counted on its setup hook or on a fixture, and those ran in the child
        report = _hook(item, "pytest_runtest_makereport", "runner", *_JUDGES)(item=item, call=call)
    assert isinstance(report, pytest.TestReport)
    return report


def _call(when: _When, function: Callable[[], Any]) -> pytest.CallInfo[Any]:
    return pytest.CallInfo.from_call(function, when, reraise=(pytest.exit.Exception, KeyboardInterrupt))


def _run(item: pytest.Item, environment: dict[str, str]) -> list[pytest.TestReport]:
    with tempfile.TemporaryDirectory(prefix="isolated-", ignore_cleanup_errors=True) as folder:
        channel = Channel(Path(folder))
        call = _call("setup", lambda: run_child(item, limits_of(item), environment, channel))
        if call.excinfo is None:
            return _Relay(item, call.result, channel).reports()
        if isinstance(call.excinfo.value, IsolationError):
            return [_failure(item, "setup", call.excinfo.value)]
        return [pytest.TestReport.from_item_and_call(item, call)]


def _failure(item: pytest.Item, when: _When, error: BaseException) -> pytest.TestReport:
    def fail() -> None:
        raise error

    call = _call(when, fail)
    assert call.excinfo is not None
    if isinstance(error, IsolationError):  # no marker gets to turn this into an expected failure
        report = pytest.TestReport.from_item_and_call(item, call)
    else:
        report = _make_report(item, call)
    if hasattr(report.longrepr, "reprcrash"):
        # The traceback would show this function. The stack that matters is in the message.
        longrepr: Any = call.excinfo.getrepr(style="value")
        longrepr.sections = getattr(report.longrepr, "sections", [])
        path, line, _ = item.reportinfo()
        longrepr.reprcrash.path, longrepr.reprcrash.lineno = str(path), (line or 0) + 1
        longrepr.reprtraceback.reprentries[-1].lines = call.excinfo.exconly().splitlines()
        report.longrepr = longrepr
    return report


class _Relay:
    """Turns what a child has said and written into reports."""

    def __init__(self, item: pytest.Item, run: ChildRun, channel: Channel) -> None:
        self._item = item
        self._run = run
        self._channel = channel
        self._entries: list[_Entry] = []
        self._sections: list[tuple[str, str]] = []
        # Collecting the test has printed its share in this process already.
        self._offsets = next((event.offsets for event in run.events if event.kind == "phase"), (0,) * len(STREAMS))

    def reports(self) -> list[pytest.TestReport]:
        for event in self._run.events:
            if event.kind in ("report", "subtest"):
                self._add_report(event)
            elif event.kind == "warning":
                self._warn(*event.data)
        error = diagnose(self._run, self._channel)
        self._take_output(self._run.phase, self._run.offsets)
        if error is not None:
            self._add_failure(error)
        elif stops := [event.data for event in self._run.events if event.kind == "stop"]:
            pytest.exit(*stops[0])
        return [entry.report for entry in self._entries]

    def _add_report(self, event: Event) -> None:
        data, raised = event.data
        config = self._item.config
        data["nodeid"] = self._item.nodeid
        report = config.hook.pytest_report_from_serializable(config=config, data=data)
        self._take_output(report.when, event.offsets)
        report.sections[:0] = self._sections
        self._item.user_properties[:] = report.user_properties
        self._entries.append(_Entry(report, raised, event.kind == "subtest"))

    def _take_output(self, phase: str, offsets: tuple[int, ...]) -> None:
        for path, start, stop in zip(self._channel.streams, self._offsets, offsets, strict=True):
            if text := read_text(path, start, stop):
                self._sections.append((f"Captured {path.name} {phase}", text))
        self._offsets = offsets

    def _warn(self, text: str, module: str, name: str, filename: str, lineno: int) -> None:
        # The class may live in a module, such as torch, that this process is better off without.
        category = getattr(sys.modules.get(module), name, None)
        if not (isinstance(category, type) and issubclass(category, Warning)):
            category = type(name, (Warning,), {"__module__": module})
        message = warnings.WarningMessage(text, category, filename, lineno)
        self._item.ihook.pytest_warning_recorded.call_historic(
            kwargs={"warning_message": message, "when": "runtest", "nodeid": self._item.nodeid, "location": None}
        )

    def _add_failure(self, error: Exception) -> None:
        """Puts a crash or hang where it belongs among the reports.

        One that comes after a test which raised nothing is that test's outcome: memory that the test corrupted often
        shows only then. After a test which did raise, it is an error of the teardown, and hides nothing.
        """
        phases = {entry.report.when: entry for entry in self._entries if not entry.subtest}
        when: _When
        if "setup" not in phases:
            when = "setup"
        elif phases["setup"].report.passed and not ("call" in phases and phases["call"].raised):
            when = "call"
        else:
            when = "teardown"

        self._add_late_marks()
        report = _failure(self._item, when, error)
        report.duration = self._run.duration
        report.sections[:0] = self._sections
        if log := read_text(self._channel.log):
            report.sections.append((f"Captured log {when}", log.rstrip("\n")))
        replaced = phases.get(when)
        if replaced is not None and not replaced.raised:
            replaced.report = report
        else:
            self._entries.append(_Entry(report))

    def _add_late_marks(self) -> None:
        marks = [mark for event in self._run.events if event.kind == "xfail marks" for mark in event.data]
        for args, kwargs in marks:
            self._item.add_marker(pytest.mark.xfail(*args, **kwargs))
        if marks:
            _call("setup", lambda: _hook(self._item, "pytest_runtest_setup", "skipping")(item=self._item))
