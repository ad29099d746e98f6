"""Replaces pytest's setup, call and teardown for an isolated test, and logs the reports from its subprocess."""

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

# In the subprocess, every plugin gets the test's pytest_runtest_setup hook. In the parent, only these two groups do.
# The _JUDGES are pytest's skip/xfail plugin and our version markers. They can skip a test before a subprocess is
# started, and they decide whether a crash or hang was expected. The _CAPTURE plugins capture output and logs.
_JUDGES = ("skipping", "torch_test_utils.gates._plugin")
_CAPTURE = ("capturemanager", "logging-plugin")


@dataclass
class _Entry:
    """The pytest report of one test phase or subtest, plus some facts that the report itself does not hold."""

    report: pytest.TestReport
    # True if this phase raised an exception in the subprocess.
    raised: bool = False
    subtest: bool = False
    # The exception that caused the failure, if it is available in this process.
    error: BaseException | None = None


def run_isolated(item: pytest.Item, nextitem: pytest.Item | None, environment: dict[str, str]) -> None:
    def attempt_for_reruns() -> list[pytest.TestReport]:
        reports = []
        for entry in _attempt(item, nextitem, environment):
            # Like pytest's runtestprotocol, log subtests at once, and return only the setup, call and teardown reports.
            if entry.subtest:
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
    """Run the test ``item`` once in a subprocess, and yield its reports.

    The setup and call reports are yielded before this process tears down its own fixtures. The order matters because
    logging a failure may stop the session, as with -x. In that case all fixtures must be torn down, including those
    that ``nextitem`` would have used.
    """
    setup = _call("setup", lambda: _hook(item, "pytest_runtest_setup", *_JUDGES, *_CAPTURE)(item=item))
    entries = [_own_entry(item, setup)] if setup.excinfo else _run(item, environment)
    teardowns: list[_Entry] = []
    while entries and entries[-1].report.when == "teardown":
        teardowns.insert(0, entries.pop())
    yield from entries

    # Earlier, non-isolated tests may have set up module or session fixtures in this process, which now need teardown.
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
    """Pass the report in ``entry`` through the makereport hook of pytest-rerunfailures.

    The plugin applies filters such as ``only_rerun`` in that hook.
    """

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
    """Return a function that calls the pytest hook ``name`` on only the given ``plugins``."""
    manager = item.config.pluginmanager
    others = [plugin for plugin_name, plugin in manager.list_name_plugin() if plugin and plugin_name not in plugins]
    return manager.subset_hook_caller(name, remove_plugins=others)


def _make_report(item: pytest.Item, call: pytest.CallInfo[None]) -> pytest.TestReport:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "A plugin raised an exception during an old-style hookwrapper")
            report = item.ihook.pytest_runtest_makereport(item=item, call=call)
    # Some plugin relies on its setup hook or a fixture, which ran only in the subprocess. Retry without such plugins.
    except Exception:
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
    """Create the report for the phase ``when``, which failed with ``error``: a crash, a hang or an `IsolationError`."""
    call = _call_that_raised(when, error)
    assert call.excinfo is not None
    # Bypass the hooks, so that no xfail marker can turn this error into an expected failure.
    if isinstance(error, IsolationError):
        report = pytest.TestReport.from_item_and_call(item, call)
    else:
        report = _make_report(item, call)
    if hasattr(report.longrepr, "reprcrash"):
        # Leave out the traceback, which would show only this module. The subprocess's stack is already in the message.
        longrepr: Any = call.excinfo.getrepr(style="value")
        longrepr.sections = getattr(report.longrepr, "sections", [])
        path, line, _ = item.reportinfo()
        longrepr.reprcrash.path, longrepr.reprcrash.lineno = str(path), (line or 0) + 1
        longrepr.reprtraceback.reprentries[-1].lines = call.excinfo.exconly().splitlines()
        report.longrepr = longrepr
    return report


class _Relay:
    """Converts the events and output of a finished subprocess into pytest reports."""

    def __init__(self, item: pytest.Item, run: ChildRun, channel: Channel) -> None:
        self._item = item
        self._run = run
        self._channel = channel
        self._entries: list[_Entry] = []
        self._sections: list[tuple[str, str]] = []
        # Skip the output from the subprocess's collection phase, because this process has already printed the same.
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
        # Do not import the module of the warning's class. It may be torch, which this process may not have loaded.
        category = getattr(sys.modules.get(module), name, None)
        if not (isinstance(category, type) and issubclass(category, Warning)):
            category = type(name, (Warning,), {"__module__": module})
        message = warnings.WarningMessage(text, category, filename, lineno)
        self._item.ihook.pytest_warning_recorded.call_historic(
            kwargs={"warning_message": message, "when": "runtest", "nodeid": self._item.nodeid, "location": None}
        )

    def _add_failure(self, error: Exception) -> None:
        """Add ``error``, a crash or hang, to the reports as a failure of the right test phase.

        If the test passed and the process crashed during teardown or exit, the test itself is marked as failed, because
        memory corruption often causes a crash only later. If the test had raised an exception, its report is kept and
        the crash becomes a teardown error.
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
        """Add to the test the xfail marks that fixtures added in the subprocess, and have pytest evaluate them."""
        marks = [mark for event in self._run.events if event.kind == "xfail marks" for mark in event.data]
        for args, kwargs in marks:
            self._item.add_marker(pytest.mark.xfail(*args, **kwargs))
        if marks:
            _call("setup", lambda: _hook(self._item, "pytest_runtest_setup", "skipping")(item=self._item))
