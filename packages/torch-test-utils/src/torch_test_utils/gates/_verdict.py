"""Turns the outcome of a test under an xfail gate into its verdict."""

from __future__ import annotations

import pytest

from .._common.gate import Gate
from ._advice import advice_for
from ._reports import is_misuse


def expects(gate: Gate, error: BaseException) -> bool:
    kinds = gate.exception_types()
    if AssertionError in kinds:
        kinds += (pytest.fail.Exception,)  # how `pytest.raises` and `pytest.warns` fail
    if is_misuse(error) or not isinstance(error, kinds):
        return False
    if gate.match is None:
        return True
    texts = [error, *getattr(error, "__notes__", ())]  # pytest shows the notes as part of the message
    return any(gate.match.search(str(text)) for text in texts)


def judge_failure(
    report: pytest.TestReport | pytest.CollectReport, gates: list[Gate], error: BaseException
) -> Gate | None:
    """Return the gate that expects this error. If none does, say so below the traceback."""
    for gate in gates:
        if expects(gate, error):
            return gate
    lines = [f"{gate.place}: {gate.name} expects {gate.expectation}." for gate in gates]
    lines.append(f"This {type(error).__name__} is something else, so the test fails.")
    _add_note(report, lines)
    return None


def note_dormant(report: pytest.TestReport, gates: list[Gate]) -> None:
    """Add to a failure's report the issues of the test's gates that do not apply here: one bug may be back."""
    lines = []
    for gate in gates:
        state = f"is gated only on {gate.scope}" if gate.torch else "is tracked by this test"
        lines += [f"{gate.place}: {gate.name if gate.issue else gate.reason} {state}.", *filter(None, [gate.url])]
    _add_note(report, lines)


def _add_note(report: pytest.TestReport | pytest.CollectReport, lines: list[str]) -> None:
    if hasattr(report.longrepr, "addsection"):
        report.longrepr.addsection("torch gate", "\n".join(lines))  # type: ignore[union-attr]
    else:
        report.sections.append(("torch gate", "\n".join(lines)))


def mark_expected(report: pytest.TestReport, gate: Gate) -> None:
    report.outcome = "skipped"
    report.wasxfail = describe(gate)


def mark_unexpected_pass(report: pytest.TestReport, gates: list[Gate]) -> None:
    report.outcome = "failed"
    # A non-strict xfail marker sets this attribute, which would keep the exit status at 0.
    vars(report).pop("wasxfail", None)
    advice = [advice_for(gate, report.nodeid) for gate in gates]
    report.longrepr = "\n\n".join(f"{piece['lead']}\n{piece['versions']}" for piece in advice)
    vars(report)["torch_advice"] = advice


def mark_tolerated_pass(report: pytest.TestReport, gate: Gate) -> None:
    """Report a pass under a gate that is not strict as pytest does under ``xfail(strict=False)``."""
    report.wasxfail = describe(gate)


def describe(gate: Gate) -> str:
    label = f"{gate.name}, {gate.scope}" if gate.issue else gate.scope
    return f"{gate.reason} [{label}]" if gate.reason else label
