"""The pytest plugin inside an isolated test's subprocess. It runs that one test and reports to the parent process."""

from __future__ import annotations

import faulthandler
import io
import os
import pickle
import sys
import warnings
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from ..processes._family import join_family
from . import _neighbours
from ._channel import FOLDER_VARIABLE, Channel, Job, Sender
from ._clock import Clock
from ._portable import PackedError, can_pickle, portable
from ._pytest_internals import terminal_output_to


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    """Set up the subprocess. We use this hook because pytest calls it first, before any user code can crash."""
    pluginmanager.register(_Setup(Channel(Path(os.environ.pop(FOLDER_VARIABLE)))))


class _Setup:
    """Adjusts the pytest command line inherited from the parent process, so that only the isolated test runs."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._job: Job = pickle.loads(channel.job.read_bytes())
        # Use a raw file descriptor. A file object would be closed during interpreter shutdown, and faulthandler could
        # then not record a crash that happens at exit.
        self._crash_fd = os.open(channel.crash_stack, os.O_WRONLY)
        join_family(self._job.mark, self._job.parent_pid)
        self._record_crashes()
        if self._job.captured:
            for stream in (sys.stdout, sys.stderr):
                assert isinstance(stream, io.TextIOWrapper)
                stream.reconfigure(encoding="utf-8", errors="replace")

    def _record_crashes(self) -> None:
        faulthandler.enable(self._crash_fd)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, None, None]:
        # Override the options in this early copy of the parsed arguments too, because pytest-cov reads them from there.
        vars(early_config.known_args_namespace).update(self._job.options)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        job = self._job
        # Collect only the test's file. Until now we kept the parent's path arguments, so that pytest would pick the
        # same ini file and initial conftest files as the parent.
        config.args = [job.path]
        # Use a separate basetemp and log file, because pytest empties both at start-up and would wipe the parent's.
        vars(config.option).update(job.options, basetemp=job.basetemp, log_file=str(self._channel.log))
        if job.workerinput is not None:
            vars(config).update(workerinput=job.workerinput, workeroutput={})
        config.pluginmanager.register(_Reporter(config, job, self._channel))
        # pytest's faulthandler plugin disables faulthandler when the session ends, so enable it again then.
        config.add_cleanup(self._record_crashes)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        # pytest's faulthandler plugin has just redirected faulthandler to stderr, so point it back at our file.
        self._record_crashes()
        _neighbours.unregister_in_child(session.config)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        collected = list(items)
        yield
        item = self._job.address.find(items + collected)
        items[:] = [item] if item else []
        if item is not None and self._job.attempt is not None:
            # Tests read the attempt number of pytest-rerunfailures from this attribute.
            vars(item)["execution_count"] = self._job.attempt


class _Reporter:
    """Sends the parent an event for each step of the test."""

    def __init__(self, config: pytest.Config, job: Job, channel: Channel) -> None:
        self._config = config
        self._job = job
        sender = Sender(channel)
        self._send = sender.send
        self._clock = Clock(sender, os.open(channel.hang_stack, os.O_WRONLY))
        self._terminal = channel.terminal.open("a", encoding="utf-8", errors="replace", buffering=1)
        self._started = False
        self._in_call = False
        self._raised = False
        self._error: PackedError | None = None
        self._marks_at_start = 0

    def pytest_plugin_registered(self, plugin: object) -> None:
        if plugin is self._config.pluginmanager.get_plugin("terminalreporter"):
            terminal_output_to(self._config, self._terminal)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        self._started = True
        self._marks_at_start = len(item.own_markers)
        self._clock.set("isolated", self._job.timeout)
        self._begin("setup")
        result = yield
        # Restart the timeout, so that a hang at interpreter exit is caught too.
        self._clock.set("isolated", self._job.timeout)
        self._begin("exit")
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self) -> Generator[None, None, None]:
        self._begin("setup")
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        # If the test crashes, the parent process decides whether an xfail mark expected that. So send it the xfail
        # marks that fixtures and hooks have added in this process.
        marks = [mark for mark in item.own_markers[self._marks_at_start :] if mark.name == "xfail"]
        self._send("xfail marks", [(mark.args, mark.kwargs) for mark in marks if can_pickle(mark)])
        self._begin("call")
        self._in_call = True
        try:
            return (yield)
        finally:
            self._in_call = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        self._begin("teardown")
        return (yield)

    def _begin(self, phase: str) -> None:
        self._clock.arm()
        self._send("phase", phase)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, settings: Any) -> bool:
        plugin = _neighbours.plugin_of(self._config, "pytest_timeout")
        if getattr(settings, "disable_debugger_detection", False) or not plugin.is_debugging():
            self._clock.set("pytest-timeout", settings.timeout)
        return True

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_cancel_timer(self) -> bool:
        # pytest-timeout also calls this hook for a file that fails to import, before any test has started.
        if self._started:
            self._clock.set("pytest-timeout", None)
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        self._raised = call.excinfo is not None
        # Send the exception to the parent only under pytest-rerunfailures, since no other plugin needs it there.
        self._error = PackedError.of(call.excinfo.value) if call.excinfo and self._job.attempt is not None else None
        return report

    # trylast makes this hook run after pytest's terminal plugin, which is what changes a test's report to "failed" when
    # one of its subtests failed.
    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        data["user_properties"] = [(name, portable(value)) for name, value in data.get("user_properties", [])]
        data = {name: portable(value) for name, value in data.items()}
        self._send("subtest" if self._in_call else "report", (data, self._raised, self._error))

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        # The parent process has already seen the warnings from configuration and collection in its own run.
        if when == "runtest":
            category = warning_message.category
            place = (warning_message.filename, warning_message.lineno)
            self._send("warning", (str(warning_message.message), category.__module__, category.__name__, *place))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_exception_interact(self) -> Generator[None, None, None]:
        if self._config.getoption("usepdb", False):
            terminal_output_to(self._config, sys.stdout)
        try:
            return (yield)
        finally:
            terminal_output_to(self._config, self._terminal)
            if self._started:
                self._clock.arm()

    def pytest_enter_pdb(self) -> None:
        if self._job.captured:
            pytest.fail("The debugger needs the terminal. Run an isolated test with -s or --pdb.", pytrace=False)
        self._clock.stop_for_debugger()

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if self._started:
            error = excinfo.value
            self._send("stop", (getattr(error, "msg", excinfo.typename), getattr(error, "returncode", None)))

    def pytest_internalerror(self, excrepr: object) -> None:
        self._send("error", str(excrepr))

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        terminal_output_to(self._config, io.StringIO())
        self._terminal.close()
