"""The pytest plugin that validates gates (version-dependent skips and xfails) and applies them to each test.

It rewrites test reports itself instead of adding pytest's xfail marker, for three reasons. pytest honours only the
first of several xfail markers, cannot match an error message before pytest 8.4, and cannot show our advice after an
unexpected pass.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

import pytest

from .._common.gate import Gate, GateError
from .._common.registry import DEFAULT_NAME
from .._core.build import applies_here
from . import _devices, _verdict
from ._markers import PURPOSES, SIGNATURES, gates_of, record_of, registry_of
from ._parameters import parameters_of
from ._recorder import RECORDER, Recorder
from ._reports import error_of
from ._selection import SelectionWatcher
from ._warnings import WarningCollector

pytest_plugins = ["torch_test_utils.gates._devices", "torch_test_utils.gates._collection"]


@dataclass
class _State:
    """What the plugin remembers about one test and its gates while the test runs."""

    gates: list[Gate] = field(default_factory=list)
    dormant: list[Gate] = field(default_factory=list)
    """The test's gates that do not apply to this torch, Python, platform or device."""
    in_call: bool = False
    """True while the test function is running. Any report that pytest creates during that time is for a subtest."""
    subtest_failed: bool = False
    subtest_gate: Gate | None = None


_STATE = pytest.StashKey[_State]()
_WORKER_ERROR = "torch_gate_error"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("torch-test-utils")
    group.addoption(
        "--torch-results", metavar="PATH", help="write each test's outcome to this JSON file, for torch-compat report"
    )
    group.addoption(
        "--torch-ignore-gates",
        action="store_true",
        help="run tests as if they had no gate, from a marker or from the registry",
    )
    parser.addini("torch_registry", f"registry of upstream issues, relative to the rootdir (default: {DEFAULT_NAME})")


def pytest_configure(config: pytest.Config) -> None:
    for name, signature in SIGNATURES.items():
        config.addinivalue_line("markers", f"{signature}: {PURPOSES[name]}")
    warnings, selection = WarningCollector(config), SelectionWatcher(config)
    if config.getoption("torch_results"):
        config.pluginmanager.register(warnings, "torch-test-utils-warnings")
        config.pluginmanager.register(selection, "torch-test-utils-selection")
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Recorder(config, warnings, selection), RECORDER)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    if not session.config.getoption("torch_ignore_gates"):
        try:
            registry_of(session.config)
        except GateError as error:
            raise pytest.UsageError(str(error)) from error


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> Generator[None, None, None]:
    # Copy the list before the other hooks run. That way we validate the markers of deselected tests too, as well as any
    # markers that other plugins add.
    collected = list(items)
    yield
    if faults := _faults(dict.fromkeys([*collected, *items])):
        if not hasattr(config, "workeroutput"):
            raise pytest.UsageError(faults)
        # xdist would show a UsageError from a worker as an internal error, so send the message to the controller, which
        # raises it in pytest_testnodedown.
        config.workeroutput[_WORKER_ERROR] = faults
        items.clear()


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    if faults := getattr(node, "workeroutput", {}).get(_WORKER_ERROR):
        raise pytest.UsageError(faults)


def _faults(items: Iterable[pytest.Item]) -> str:
    faults = []
    for item in items:
        try:
            _choose_gates(item, _State())
        except GateError as error:
            faults.append(str(error))
    return "\n".join(dict.fromkeys(faults))


def _choose_gates(item: pytest.Item, state: _State) -> None:
    device = _devices.device_of(item)
    declared = [] if item.config.getoption("torch_ignore_gates") else gates_of(item)
    state.dormant = [gate for gate in declared if not applies_here(gate, device)]
    applicable = [gate for gate in declared if gate not in state.dormant]
    for gate in applicable:
        # Import the `raises` classes now, so that a wrong name fails here and not while pytest builds a report.
        gate.exception_types()
    skips = [gate for gate in applicable if gate.action == "skip"]
    state.gates = skips if skips or item.config.getoption("runxfail", False) else applicable


def _skip_if_gated(item: pytest.Item, state: _State) -> None:
    _choose_gates(item, state)
    if state.gates and state.gates[0].action == "skip":
        raise pytest.skip.Exception(_verdict.describe(state.gates[0]), _use_item_location=True)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    state = item.stash[_STATE] = _State()
    if reason := _devices.missing_hardware(item):
        raise pytest.skip.Exception(reason, _use_item_location=True)
    _skip_if_gated(item, state)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    # Read the markers again before and after the call, since a fixture or the test may add one with
    # `request.applymarker`.
    state = item.stash.setdefault(_STATE, _State())
    _skip_if_gated(item, state)
    state.in_call = True
    try:
        yield
    finally:
        state.in_call = False
        _choose_gates(item, state)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if call.excinfo is not None:
        vars(report)["torch_error"] = error_of(item, call.excinfo.value)
    if call.when == "teardown":
        return report
    state = item.stash.get(_STATE, _State())
    applied, unexpected_pass = _judge(report, call, state)
    # Store only plain data on the report, because xdist has to serialise it for the controller.
    vars(report).update(
        torch_gates=[asdict(record_of(gate, item)) for gate in applied],
        torch_device=_devices.device_used(item) if call.when == "call" else None,
        torch_unexpected_pass=unexpected_pass,
    )
    if call.when == "setup":
        vars(report)["torch_parameters"] = parameters_of(item)
    return report


def _judge(report: pytest.TestReport, call: pytest.CallInfo[None], state: _State) -> tuple[list[Gate], bool]:
    """Change the outcome in ``report`` according to the test's xfail gates in ``state``.

    Return the gates that decided the outcome, and whether the test passed unexpectedly.
    """
    xfails = [gate for gate in state.gates if gate.action == "xfail"]
    if not xfails:
        if report.failed and state.dormant:
            _verdict.note_dormant(report, state.dormant)
        return (state.gates if report.skipped else []), False
    if report.failed and call.excinfo is not None:
        gate = _verdict.judge_failure(report, xfails, call.excinfo.value)
        if state.in_call:
            state.subtest_failed, state.subtest_gate = True, gate or state.subtest_gate
        if gate is None:
            return xfails, False
    elif report.passed and call.when == "call" and not state.in_call:
        if not state.subtest_failed:
            if strict := [gate for gate in xfails if gate.strict]:
                _verdict.mark_unexpected_pass(report, strict)
                return strict, True
            _verdict.mark_tolerated_pass(report, xfails[0])
            return xfails, False
        gate = state.subtest_gate
    else:
        gate = None
    if gate is not None:
        _verdict.mark_expected(report, gate)
    return ([gate] if gate else []), False
