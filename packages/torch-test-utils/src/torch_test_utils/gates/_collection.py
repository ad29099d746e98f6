"""The pytest plugin that applies the registry's skips and xfails to modules, classes and folders that fail to collect.

If a module cannot be imported, pytest never sees its markers. Only the ``tests`` patterns of a registry entry can apply
to it.
"""

from __future__ import annotations

import traceback
from collections.abc import Generator
from dataclasses import asdict

import pytest

from .._common.gate import Gate, GateError
from .._core.build import applies_here
from .._core.results import GateRecord
from . import _verdict
from ._devices import run_device
from ._markers import registry_of
from ._reports import error_of, shortened


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    call = getattr(report, "call", None)
    if not report.failed or call is None or call.excinfo is None:
        return report
    error = _unwrapped(call.excinfo.value)
    kind = error_of(collector, error)
    message = shortened("".join(traceback.format_exception_only(error)).strip())
    # Python's message for a SyntaxError starts with the source line, but we need the class name first.
    if isinstance(error, SyntaxError):
        message = shortened(f"{type(error).__name__}: {error}")
    vars(report).update(torch_error=kind, torch_message=message)

    gates = _gates_of(collector)
    if skips := [gate for gate in gates if gate.action == "skip"]:
        _skip(report, collector, skips[0])
    elif gates and not collector.config.getoption("runxfail", False):
        try:
            gate = _verdict.judge_failure(report, gates, error)
        except GateError as fault:
            report.sections.append(("torch gate", str(fault)))
        else:
            if gate is not None:
                _skip(report, collector, gate)
    return report


class ModuleSkipper:
    """Prevents the import of a test module that the registry skips entirely, since importing it might crash or hang."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> pytest.CollectReport | None:
        if not isinstance(collector, pytest.File):
            return None
        for gate in _gates_of(collector):
            if gate.action == "skip":
                report = pytest.CollectReport(collector.nodeid, "skipped", None, [])
                _skip(report, collector, gate)
                return report
        return None


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(ModuleSkipper(), "torch-test-utils-module-skipper")


def _gates_of(collector: pytest.Collector) -> list[Gate]:
    config = collector.config
    if config.getoption("torch_ignore_gates"):
        return []
    return [
        gate for gate in registry_of(config).gates_selecting(collector.nodeid) if applies_here(gate, run_device(config))
    ]


def _unwrapped(error: BaseException) -> BaseException:
    """Return the original exception inside ``error``. pytest wraps errors from importing a test module or conftest
    file.
    """
    is_wrapper = isinstance(error, pytest.Collector.CollectError) or type(error).__name__ == "ConftestImportFailure"
    return _unwrapped(error.__cause__) if is_wrapper and error.__cause__ else error


def _skip(report: pytest.CollectReport, collector: pytest.Collector, gate: Gate) -> None:
    """Mark ``report`` as skipped because of ``gate``.

    pytest has no xfail outcome for collection, so an expected import error is shown as a skip too. Our results file
    records it as xfailed.
    """
    lead = "fails to import, as expected: " if gate.action == "xfail" else ""
    report.outcome = "skipped"
    report.longrepr = (str(collector.path), 1, f"Skipped: {collector.nodeid} {lead}{_verdict.describe(gate)}")
    vars(report)["torch_gates"] = [asdict(GateRecord.of(gate, "selector"))]
