"""Turns the outcome of a test under an xfail gate into its verdict."""

from __future__ import annotations

import pytest

from .._core.build import installed_build
from .._core.gate import Gate
from .._core.text import command_line
from .._core.versions import dotted, installed_release
from ._reports import is_misuse


def expects(gate: Gate, error: BaseException) -> bool:
    kinds = gate.exception_types()
    if AssertionError in kinds:
        kinds += (pytest.fail.Exception,)  # how `pytest.raises` and `pytest.warns` fail
    if is_misuse(error) or not isinstance(error, kinds):
        return False
    return not gate.match or bool(gate.match.search(str(error)))


def judge_failure(report: pytest.TestReport, gates: list[Gate], error: BaseException) -> Gate | None:
    """Return the gate that expects this error. If none does, say so below the traceback."""
    for gate in gates:
        if expects(gate, error):
            return gate
    lines = [f"{gate.place}: {gate.name} expects {gate.expectation}." for gate in gates]
    lines.append(f"This {type(error).__name__} is something else, so the test fails.")
    _add_note(report, lines)
    return None


def note_dormant(report: pytest.TestReport, gates: list[Gate]) -> None:
    """Name the issues of a test that fails outside its gates: one of them may be back."""
    lines = []
    for gate in gates:
        state = f"is gated only on {gate.scope}" if gate.torch else "is tracked by this test"
        lines += [f"{gate.place}: {gate.name if gate.issue else gate.reason} {state}.", *filter(None, [gate.url])]
    _add_note(report, lines)


def _add_note(report: pytest.TestReport, lines: list[str]) -> None:
    if hasattr(report.longrepr, "addsection"):
        report.longrepr.addsection("torch gate", "\n".join(lines))  # type: ignore[union-attr]
    else:
        report.sections.append(("torch gate", "\n".join(lines)))


def mark_expected(report: pytest.TestReport, gate: Gate) -> None:
    report.outcome = "skipped"
    report.wasxfail = describe(gate)


def mark_unexpected_pass(report: pytest.TestReport, gates: list[Gate]) -> None:
    report.outcome = "failed"
    vars(report).pop("wasxfail", None)  # from a lenient xfail marker; it would keep the exit status at 0
    report.longrepr = "\n\n".join(_narrowing_advice(gate, report.nodeid) for gate in gates)


def describe(gate: Gate) -> str:
    label = f"{gate.name}, {gate.scope}" if gate.issue else gate.scope
    return f"{gate.reason} [{label}]" if gate.reason else label


def _narrowing_advice(gate: Gate, test: str) -> str:
    build, minor = installed_build(), installed_release()[:2]
    assert build is not None and gate.torch is not None
    lines = [f"[XPASS(strict)] {gate.name}: passes on torch {build.version}, but is expected to fail on {gate.scope}."]
    if gate.reason or gate.url:
        lines.append(" ".join(filter(None, [gate.reason, gate.url if gate.url != gate.issue else None])))
    options = [
        f'  "{narrowed}" if {condition}'
        for narrowed, condition in [
            (gate.torch.narrowed("<", minor), f"{dotted(minor)} fixed it"),
            (gate.torch.narrowed(">", minor), f"it only broke after {dotted(minor)}"),
        ]
        if narrowed
    ]
    if options:
        lines += [f"To narrow the gate, change its versions at {gate.place} to", *options]
    else:
        lines.append(f"Remove the gate at {gate.place}, or narrow it to the patch releases that fail.")
    lines.append(f"To find the boundary: {command_line('torch-compat', 'bisect', test)} --between OLD NEW")
    return "\n".join(lines)
