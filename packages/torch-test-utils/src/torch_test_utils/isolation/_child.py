"""The pytest plugin in the child: runs the one test and tells the parent what happens."""

from __future__ import annotations

import faulthandler
import io
import os
import pickle
import sys
import time
import warnings
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from ..processes._family import join_family
from ._channel import FOLDER_VARIABLE, Channel, Job, Sender
from ._pytest_internals import terminal_output_to

# What is the business of the run as a whole: distributing, choosing tests, and writing reports.
_OPTIONS_OFF: dict[str, object] = {
    **dict.fromkeys(["numprocesses", "xmlpath", "htmlpath", "report_log", "pastebin", "torch_results", "debug"]),
    **dict.fromkeys(["distload", "looponfail", "pyargs", "json_report", "cacheclear"], False),
    **dict.fromkeys(["lf", "failedfirst", "newfirst", "stepwise", "stepwise_skip", "stepwise_reset"], False),
    "dist": "no",
    "tx": [],
    "cov_fail_under": 0,
    "cov_report": {},
}

channel = Channel(Path(os.environ.pop(FOLDER_VARIABLE)))
send = Sender(channel).send
_job: Job = pickle.loads(channel.job.read_bytes())
# Plain descriptors, which stay open to the very end of the interpreter.
_crash_fd = os.open(channel.crash_stack, os.O_WRONLY)
_hang_fd = os.open(channel.hang_stack, os.O_WRONLY)

join_family(_job.mark, _job.parent_pid)
faulthandler.enable(_crash_fd)
if _job.captured:
    for _stream in (sys.stdout, sys.stderr):
        assert isinstance(_stream, io.TextIOWrapper)
        _stream.reconfigure(encoding="utf-8", errors="replace")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, Any, Any]:
    # The paths on the command line have done their part by now: they chose the ini file and the first conftest files.
    config.args = [_job.path]
    options = vars(config.option)
    options.update({name: value for name, value in _OPTIONS_OFF.items() if name in options})
    # pytest would empty the parent's base folder and its log file.
    options.update(basetemp=_job.basetemp, log_file=str(channel.log))
    if _job.workerinput is not None:
        vars(config).update(workerinput=_job.workerinput, workeroutput={})
    config.pluginmanager.register(_Reporter(config))
    config.add_cleanup(lambda: faulthandler.enable(_crash_fd))  # pytest's own plugin turns it off at the end
    return (yield)


class _Reporter:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._terminal = channel.terminal.open("a", encoding="utf-8", errors="replace", buffering=1)
        self._timeout = _job.timeout
        self._deadline: float | None = None
        self._started = False
        self._in_call = False
        self._raised = False
        self._known_marks = 0

    def pytest_plugin_registered(self, plugin: object) -> None:
        if plugin is self._config.pluginmanager.get_plugin("terminalreporter"):
            terminal_output_to(self._config, self._terminal)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        faulthandler.enable(_crash_fd)  # pytest's own plugin has pointed it at standard error
        for name in ("lfplugin", "nfplugin"):  # they would write to the parent's cache
            if self._config.pluginmanager.has_plugin(name):
                self._config.pluginmanager.unregister(name=name)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        collected = list(items)
        yield
        item = _job.address.find(items + collected)
        items[:] = [item] if item else []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        self._started = True
        self._known_marks = len(item.own_markers)
        self._begin("setup", restart_clock=True)
        result = yield
        self._begin("exit", restart_clock=True)
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self) -> Generator[None, None, None]:
        self._begin("setup")
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        # The parent needs those that fixtures and hooks have added, to judge a crash.
        marks = [mark for mark in item.own_markers[self._known_marks :] if mark.name == "xfail"]
        send("xfail marks", [(mark.args, mark.kwargs) for mark in marks if _travels(mark)])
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

    def _begin(self, phase: str, *, restart_clock: bool = False) -> None:
        if restart_clock and self._timeout is not None:
            self._deadline = time.monotonic() + self._timeout
        self._arm()
        send("phase", (phase, restart_clock))

    def _arm(self) -> None:
        """Has the stack written at the deadline, even if C code holds the GIL. pytest cancels this at each failure."""
        if self._timeout is not None and self._deadline is not None:
            faulthandler.dump_traceback_later(max(self._deadline - time.monotonic(), 0.001), file=_hang_fd)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        self._raised = call.excinfo is not None
        return report

    @pytest.hookimpl(trylast=True)  # the terminal is what fails a test for its subtests
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        data["user_properties"] = [(name, _portable(value)) for name, value in data.get("user_properties", [])]
        data = {name: _portable(value) for name, value in data.items()}
        send("subtest" if self._in_call else "report", (data, self._raised))

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":  # the parent has seen the others for itself
            category = warning_message.category
            place = (warning_message.filename, warning_message.lineno)
            send("warning", (str(warning_message.message), category.__module__, category.__name__, *place))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_exception_interact(self) -> Generator[None, None, None]:
        if self._config.getoption("usepdb", False):
            terminal_output_to(self._config, sys.stdout)
        try:
            return (yield)
        finally:
            terminal_output_to(self._config, self._terminal)
            self._arm()

    def pytest_enter_pdb(self) -> None:
        if _job.captured:
            pytest.fail("The debugger needs the terminal. Run an isolated test with -s or --pdb.", pytrace=False)
        self._timeout = None
        send("debugger")

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if self._started:
            error = excinfo.value
            send("stop", (getattr(error, "msg", excinfo.typename), getattr(error, "returncode", None)))

    def pytest_internalerror(self, excrepr: object) -> None:
        send("error", str(excrepr))

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        terminal_output_to(self._config, io.StringIO())
        self._terminal.close()


def _travels(value: object) -> bool:
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:
        return False
    return True


def _portable(value: object) -> object:
    return value if _travels(value) else repr(value)
