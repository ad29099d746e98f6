"""Decides whether a failure is the one that an xfail gate expects, and rewrites pytest's report accordingly."""

from __future__ import annotations

import pytest

from .._common.gate import Gate
from ._advice import advice_for
from ._reports import is_misuse


def expects(gate: Gate, error: BaseException) -> bool:
    kinds = gate.exception_types()
    if AssertionError in kinds:
        # `pytest.raises` and `pytest.warns` fail with this class, so treat it as an AssertionError.
        kinds += (pytest.fail.Exception,)
    if is_misuse(error) or not isinstance(error, kinds):
        return False
    if gate.match is None:
        return True
    # Search the exception's notes too, since pytest shows them as part of the message.
    texts = [error, *getattr(error, "__notes__", ())]
    return any(gate.match.search(str(text)) for text in texts)


def judge_failure(
    report: pytest.TestReport | pytest.CollectReport, gates: list[Gate], error: BaseException
) -> Gate | None:
    """Return the first of ``gates`` that expects ``error``. If none does, add a note to ``report`` and return None."""
    for gate in gates:
        if expects(gate, error):
            return gate
    lines = [f"{gate.place}: {gate.name} expects {gate.expectation}." for gate in gates]
    lines.append(f"This {type(error).__name__} is something else, so the test fails.")
    _add_note(report, lines)
    return None


def note_dormant(report: pytest.TestReport, gates: list[Gate]) -> None:
    """Add a note to the ``report`` of a failure that lists ``gates``, the test's known bugs for other versions or
    devices.

    One of those bugs may have come back.
    """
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
    # If the test also has pytest's non-strict xfail marker, it has set `wasxfail`. Remove that, or pytest would still
    # exit with status 0.
    vars(report).pop("wasxfail", None)
    advice = [advice_for(gate, report.nodeid) for gate in gates]
    report.longrepr = "\n\n".join(f"{piece['lead']}\n{piece['versions']}" for piece in advice)
    vars(report)["torch_advice"] = advice


def mark_tolerated_pass(report: pytest.TestReport, gate: Gate) -> None:
    """Report a pass under a non-strict ``gate`` as XPASS, as pytest does for ``xfail(strict=False)``."""
    report.wasxfail = describe(gate)


def describe(gate: Gate) -> str:
    label = f"{gate.name}, {gate.scope}" if gate.issue else gate.scope
    return f"{gate.reason} [{label}]" if gate.reason else label
