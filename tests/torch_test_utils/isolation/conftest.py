import textwrap

import pytest

import torch_test_utils.isolation._relay  # noqa: F401  # or pytester would have it imported anew for each run

PRELUDE = """
import atexit, ctypes, faulthandler, logging, os, signal, subprocess, sys, time, warnings
from pathlib import Path
import pytest
from torch_test_utils import Crashed, Hung, ShutdownWaits

QUICK = ShutdownWaits(sigint=0.05, sigterm=0.05)

def segfault():
    faulthandler._sigsegv()  # leaves no core file
"""


class Run:
    def __init__(self, recorder):
        self.status = recorder.ret
        self.reports = recorder.getreports("pytest_runtest_logreport")
        self.warnings = [call.warning_message for call in recorder.getcalls("pytest_warning_recorded")]

    def of(self, name):
        return [report for report in self.reports if report.nodeid.split("::", 1)[1] == name]

    def failure(self, name):
        [report] = [report for report in self.of(name) if report.failed]
        return report

    def outcomes(self):
        """Return each test's outcome as text: that of its call, plus that of a setup or teardown that did not pass."""
        outcomes = {}
        for report in self.reports:
            outcome = "xfailed" if report.skipped and hasattr(report, "wasxfail") else report.outcome
            if report.when == "call" or not report.passed:
                phase = "" if report.when == "call" else f"{report.when} "
                outcomes.setdefault(report.nodeid.split("::", 1)[1], []).append(phase + outcome)
        return {name: ", ".join(each) for name, each in outcomes.items()}


@pytest.fixture
def run(pytester, monkeypatch):
    """Return a function that runs pytest on `source`. Other plugins are off, or each isolated test would load them."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(source, *args):
        pytester.makepyfile(test_sample=PRELUDE + textwrap.dedent(source))
        return Run(pytester.inline_run("-p", "torch_test_utils._plugin", *args))

    return run
