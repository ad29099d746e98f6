"""The pytest plugin that applies registry gates to modules, classes and folders that cannot be collected.

A module that does not import has no tests and no markers, so only a selector in the registry can gate it.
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
    if isinstance(error, SyntaxError):  # Python's own wording would start with the offending line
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
    """Keeps a module that is skipped as a whole from being imported, in case the import crashes or hangs."""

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
    """Return the project's own error, which pytest wraps if it comes from importing a module or a conftest file."""
    is_wrapper = isinstance(error, pytest.Collector.CollectError) or type(error).__name__ == "ConftestImportFailure"
    return _unwrapped(error.__cause__) if is_wrapper and error.__cause__ else error


def _skip(report: pytest.CollectReport, collector: pytest.Collector, gate: Gate) -> None:
    """Report the collector as skipped, since pytest has no xfail for collection. Our results file says xfailed."""
    lead = "fails to import, as expected: " if gate.action == "xfail" else ""
    report.outcome = "skipped"
    report.longrepr = (str(collector.path), 1, f"Skipped: {collector.nodeid} {lead}{_verdict.describe(gate)}")
    vars(report)["torch_gates"] = [asdict(GateRecord.of(gate, "selector"))]
