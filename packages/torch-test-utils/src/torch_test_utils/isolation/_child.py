"""The pytest plugin in the child: runs the one test and tells the parent what happens."""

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
    """Sets the child up. pytest calls this hook as it loads the plugin, before any other code can crash."""
    pluginmanager.register(_Setup(Channel(Path(os.environ.pop(FOLDER_VARIABLE)))))


class _Setup:
    """Turns the parent's command line into a run of one test."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._job: Job = pickle.loads(channel.job.read_bytes())
        # A file object would be closed as the interpreter exits. A descriptor can still record a crash at that time.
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
        # pytest-cov reads its options from this early copy.
        vars(early_config.known_args_namespace).update(self._job.options)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        job = self._job
        # The parent's paths were needed until now, to choose the same ini file and the same first conftest files.
        config.args = [job.path]
        # The child needs its own base folder and log file, because pytest empties both when it starts.
        vars(config.option).update(job.options, basetemp=job.basetemp, log_file=str(self._channel.log))
        if job.workerinput is not None:
            vars(config).update(workerinput=job.workerinput, workeroutput={})
        config.pluginmanager.register(_Reporter(config, job, self._channel))
        config.add_cleanup(self._record_crashes)  # pytest's own plugin switches faulthandler off at the end
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._record_crashes()  # pytest's own plugin has redirected faulthandler to standard error
        _neighbours.unregister_in_child(session.config)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        collected = list(items)
        yield
        item = self._job.address.find(items + collected)
        items[:] = [item] if item else []
        if item is not None and self._job.attempt is not None:
            vars(item)["execution_count"] = self._job.attempt  # where tests read pytest-rerunfailures' count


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
        self._clock.set("isolated", self._job.timeout)  # the interpreter's exit gets the same time again
        self._begin("exit")
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self) -> Generator[None, None, None]:
        self._begin("setup")
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        # If the test crashes, the parent decides whether that was expected. So it needs the xfail marks that fixtures
        # and hooks have added here.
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
        if self._started:  # pytest-timeout also calls this hook for a file that fails to import
            self._clock.set("pytest-timeout", None)
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        self._raised = call.excinfo is not None
        # Only pytest-rerunfailures looks at the exception in the parent.
        self._error = PackedError.of(call.excinfo.value) if call.excinfo and self._job.attempt is not None else None
        return report

    # This hook runs last, because pytest's terminal plugin is what marks a test as failed when one of its subtests has
    # failed.
    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        data["user_properties"] = [(name, portable(value)) for name, value in data.get("user_properties", [])]
        data = {name: portable(value) for name, value in data.items()}
        self._send("subtest" if self._in_call else "report", (data, self._raised, self._error))

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":  # the parent has had the warnings of configuration and collection itself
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
