"""Takes the place of pytest's setup, call and teardown for an isolated test, and logs the reports."""

from __future__ import annotations

import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import pytest

from . import _neighbours
from ._channel import STREAMS, Channel, Event, read_text
from ._diagnosis import diagnose
from ._errors import IsolationError
from ._launch import ChildRun, run_child
from ._marker import limits_of
from ._portable import PackedError

_When = Literal["setup", "call", "teardown"]

# In the child, every plugin gets the test's setup hook. In the parent, only the two groups below get it. The judges are
# pytest's skip and xfail plugin and our gates: they can skip a test before a child is started for it, and they decide
# whether a crash or a hang was expected. The other group captures output.
_JUDGES = ("skipping", "torch_test_utils.gates._plugin")
_CAPTURE = ("capturemanager", "logging-plugin")


@dataclass
class _Entry:
    """The report of one phase or subtest, with the facts about it that a pytest report does not carry."""

    report: pytest.TestReport
    # Whether the phase raised an exception in the child.
    raised: bool = False
    subtest: bool = False
    # The exception behind the report, as far as the parent knows it.
    error: BaseException | None = None


def run_isolated(item: pytest.Item, nextitem: pytest.Item | None, environment: dict[str, str]) -> None:
    def attempt_for_reruns() -> list[pytest.TestReport]:
        reports = []
        for entry in _attempt(item, nextitem, environment):
            if entry.subtest:  # pytest, too, logs subtests at once and returns only the three phases
                item.ihook.pytest_runtest_logreport(report=entry.report)
            else:
                _show_to_rerun_plugin(item, entry)
                reports.append(entry.report)
        return reports

    if not _neighbours.run_with_reruns(item, nextitem, attempt_for_reruns):
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for entry in _attempt(item, nextitem, environment):
            item.ihook.pytest_runtest_logreport(report=entry.report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)


def _attempt(item: pytest.Item, nextitem: pytest.Item | None, environment: dict[str, str]) -> Iterator[_Entry]:
    """Runs the test once, and yields its reports.

    Those of setup and call are yielded before the parent tears down its own fixtures. Logging a failure may stop the
    session, as with -x, and then all fixtures must be torn down, not only those that the next test does not need.
    """
    setup = _call("setup", lambda: _hook(item, "pytest_runtest_setup", *_JUDGES, *_CAPTURE)(item=item))
    entries = [_own_entry(item, setup)] if setup.excinfo else _run(item, environment)
    teardowns: list[_Entry] = []
    while entries and entries[-1].report.when == "teardown":
        teardowns.insert(0, entries.pop())
    yield from entries

    # Earlier tests may have set up module or session fixtures in this process whose teardown is now due.
    if item.session.shouldfail or item.session.shouldstop:
        nextitem = None
    hook = _hook(item, "pytest_runtest_teardown", "runner", *_CAPTURE)
    teardown = _call("teardown", lambda: hook(item=item, nextitem=nextitem))
    if teardown.excinfo or not teardowns:
        own = _own_entry(item, teardown)
        own.report.sections[:0] = (teardowns or entries)[-1].report.sections
        teardowns = [*(entry for entry in teardowns if not entry.report.passed), own]
    yield from teardowns


def _own_entry(item: pytest.Item, call: pytest.CallInfo[None]) -> _Entry:
    return _Entry(_make_report(item, call), error=call.excinfo.value if call.excinfo else None)


def _show_to_rerun_plugin(item: pytest.Item, entry: _Entry) -> None:
    """Passes a finished report through pytest-rerunfailures' report hook, where it applies filters like only_rerun."""

    class Finished:
        def pytest_runtest_makereport(self) -> pytest.TestReport:
            return entry.report

    manager = item.config.pluginmanager
    names = [
        manager.get_name(_neighbours.plugin_of(item.config, _neighbours.RERUN_PLUGIN)),
        manager.register(Finished()),
    ]
    try:
        when = entry.report.when
        call = _call(when, lambda: None) if entry.error is None else _call_that_raised(when, entry.error)
        _hook(item, "pytest_runtest_makereport", *filter(None, names))(item=item, call=call)
    finally:
        manager.unregister(name=names[1])


def _hook(item: pytest.Item, name: str, *plugins: str) -> Callable[..., Any]:
    """Returns a caller of the hook that reaches only these plugins."""
    manager = item.config.pluginmanager
    others = [plugin for plugin_name, plugin in manager.list_name_plugin() if plugin and plugin_name not in plugins]
    return manager.subset_hook_caller(name, remove_plugins=others)


def _make_report(item: pytest.Item, call: pytest.CallInfo[None]) -> pytest.TestReport:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "A plugin raised an exception during an old-style hookwrapper")
            report = item.ihook.pytest_runtest_makereport(item=item, call=call)
    except Exception:  # some plugin needs its setup hook or a fixture to have run, and those ran only in the child
        report = _hook(item, "pytest_runtest_makereport", "runner", *_JUDGES)(item=item, call=call)
    assert isinstance(report, pytest.TestReport)
    return report


def _call(when: _When, function: Callable[[], Any]) -> pytest.CallInfo[Any]:
    return pytest.CallInfo.from_call(function, when, reraise=(pytest.exit.Exception, KeyboardInterrupt))


def _call_that_raised(when: _When, error: BaseException) -> pytest.CallInfo[Any]:
    def fail() -> None:
        raise error

    return _call(when, fail)


def _run(item: pytest.Item, environment: dict[str, str]) -> list[_Entry]:
    with tempfile.TemporaryDirectory(prefix="isolated-", ignore_cleanup_errors=True) as folder:
        channel = Channel(Path(folder))
        call = _call("setup", lambda: run_child(item, limits_of(item), environment, channel))
        if call.excinfo is None:
            return _Relay(item, call.result, channel).entries()
        if isinstance(call.excinfo.value, IsolationError):
            return [_Entry(_failure(item, "setup", call.excinfo.value), error=call.excinfo.value)]
        return [_Entry(pytest.TestReport.from_item_and_call(item, call), error=call.excinfo.value)]


def _failure(item: pytest.Item, when: _When, error: BaseException) -> pytest.TestReport:
    """Makes the report of a phase that has failed with an error of ours."""
    call = _call_that_raised(when, error)
    assert call.excinfo is not None
    if isinstance(error, IsolationError):  # no marker gets to turn this into an expected failure
        report = pytest.TestReport.from_item_and_call(item, call)
    else:
        report = _make_report(item, call)
    if hasattr(report.longrepr, "reprcrash"):
        # Leave out the traceback, which shows only this module. The child's stack is in the message.
        longrepr: Any = call.excinfo.getrepr(style="value")
        longrepr.sections = getattr(report.longrepr, "sections", [])
        path, line, _ = item.reportinfo()
        longrepr.reprcrash.path, longrepr.reprcrash.lineno = str(path), (line or 0) + 1
        longrepr.reprtraceback.reprentries[-1].lines = call.excinfo.exconly().splitlines()
        report.longrepr = longrepr
    return report


class _Relay:
    """Turns a finished child's events and output into pytest reports."""

    def __init__(self, item: pytest.Item, run: ChildRun, channel: Channel) -> None:
        self._item = item
        self._run = run
        self._channel = channel
        self._entries: list[_Entry] = []
        self._sections: list[tuple[str, str]] = []
        # Skip what the child printed while it collected the test, because the parent has printed the same.
        self._offsets = next((event.offsets for event in run.events if event.kind == "phase"), (0,) * len(STREAMS))

    def entries(self) -> list[_Entry]:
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
        return self._entries

    def _add_report(self, event: Event) -> None:
        packed: PackedError | None
        data, raised, packed = event.data
        config = self._item.config
        data["nodeid"] = self._item.nodeid
        report = config.hook.pytest_report_from_serializable(config=config, data=data)
        self._take_output(report.when, event.offsets)
        report.sections[:0] = self._sections
        self._item.user_properties[:] = report.user_properties
        self._entries.append(_Entry(report, raised, event.kind == "subtest", packed.unpack() if packed else None))

    def _take_output(self, phase: str, offsets: tuple[int, ...]) -> None:
        for path, start, stop in zip(self._channel.streams, self._offsets, offsets, strict=True):
            if text := read_text(path, start, stop):
                self._sections.append((f"Captured {path.name} {phase}", text))
        self._offsets = offsets

    def _warn(self, text: str, module: str, name: str, filename: str, lineno: int) -> None:
        # Do not import the warning's class: its module may be torch, which the parent may not have loaded.
        category = getattr(sys.modules.get(module), name, None)
        if not (isinstance(category, type) and issubclass(category, Warning)):
            category = type(name, (Warning,), {"__module__": module})
        message = warnings.WarningMessage(text, category, filename, lineno)
        self._item.ihook.pytest_warning_recorded.call_historic(
            kwargs={"warning_message": message, "when": "runtest", "nodeid": self._item.nodeid, "location": None}
        )

    def _add_failure(self, error: Exception) -> None:
        """Puts a crash or hang where it belongs among the reports.

        A crash during teardown or exit replaces the report of a test that passed, because memory that a test corrupts
        often causes a crash only later. If the test raised, that report stays and the crash is a teardown error.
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
            replaced.report, replaced.error = report, error
        else:
            self._entries.append(_Entry(report, error=error))

    def _add_late_marks(self) -> None:
        """Applies the xfail marks that fixtures added in the child, and has pytest evaluate them."""
        marks = [mark for event in self._run.events if event.kind == "xfail marks" for mark in event.data]
        for args, kwargs in marks:
            self._item.add_marker(pytest.mark.xfail(*args, **kwargs))
        if marks:
            _call("setup", lambda: _hook(self._item, "pytest_runtest_setup", "skipping")(item=self._item))
