"""Writes the advice shown when a test passes although a strict xfail rule (a *gate*) expects it to fail.

If all the gate's tests pass, its version range is wrong. If others still fail, the range is right but the gate covers
too many tests. We know which is the case only when the session ends. So each report starts with the advice about
versions, and `revise` rewrites it at the end.
"""

from __future__ import annotations

import json
from collections.abc import Mapping

import pytest

from .._common.gate import Gate
from .._common.selector import function_of, parameter_id
from .._common.text import command_line, counted, listed
from .._common.versions import Ranges, dotted
from .._core.build import installed_build, installed_release
from .._core.results import GateRecord, Result

_SUGGEST = "`torch-compat suggest RESULTS --write` makes this change from the results of a run."


def advice_for(gate: Gate, test: str) -> dict[str, str]:
    """Return the alternative messages for an unexpected pass of ``test``, as plain strings that xdist can serialise."""
    build = installed_build()
    assert build is not None
    lead = [f"[XPASS(strict)] {gate.name}: passes on torch {build.version}, but is expected to fail on {gate.scope}."]
    if gate.reason or gate.url:
        lead.append(" ".join(filter(None, [gate.reason, gate.url if gate.url != gate.issue else None])))
    if gate.selector:
        parameters = f"Change `parameters` or `tests` at {gate.place} to select only those.\n{_SUGGEST}"
    else:
        parameters = "Put the marker on only those, with pytest.param(..., marks=...)."
    return {"lead": "\n".join(lead), "versions": _on_versions(gate, test), "parameters": parameters}


def _on_versions(gate: Gate, test: str) -> str:
    minor = installed_release()[:2]
    options = []
    for sign, condition in (("<", f"{dotted(minor)} fixed it"), (">", f"it only broke after {dotted(minor)}")):
        if narrowed := _narrowed(gate, sign):
            options.append(f"  {json.dumps(narrowed.spelling)} if {condition}")
    if options:
        lines = [f"To narrow the gate, change its versions at {gate.place} to", *dict.fromkeys(options)]
    else:
        lines = [f"Remove the gate at {gate.place}, or narrow it to the patch releases that fail."]
    if gate.selector:
        lines.append(_SUGGEST)
    lines.append(f"To find the boundary: {command_line('torch-compat', 'bisect', test)} --between OLD NEW")
    return "\n".join(lines)


def _narrowed(gate: Gate, sign: str) -> Ranges | None:
    """Return the torch ranges of ``gate`` without the installed minor version, or None if nothing is left.

    A range that contains that version is cut to its part below it if ``sign`` is ``<``, or above it if ``sign`` is
    ``>``.
    """
    assert gate.torch is not None
    release = installed_release()
    cut = [old.narrowed(sign, release[:2]) if old.matches(release) else old for old in gate.torch.specifiers]
    return Ranges(tuple(filter(None, cut))) if any(cut) else None


def revise(reports: list[pytest.TestReport], tests: Mapping[str, Result]) -> None:
    """Rewrite the advice in ``reports`` of unexpected passes, now that the results of all ``tests`` are known."""
    failing: dict[GateRecord, dict[str, list[str]]] = {}
    for test, result in tests.items():
        for gate in result.gates if result.outcome == "xfailed" else ():
            failing.setdefault(gate, {}).setdefault(function_of(test), []).append(parameter_id(test))
    for report in reports:
        paragraphs = []
        for fields, advice in zip(vars(report)["torch_gates"], vars(report)["torch_advice"], strict=True):
            functions = failing.get(GateRecord(**fields), {})
            if cases := functions.get(function_of(report.nodeid)):
                text = f"The versions are right for other parameters, which fail as expected: {listed(cases, 6)}.\n"
                text += advice["parameters"]
            elif functions:
                others = counted(sum(map(len, functions.values())), "other test")
                text = f"The gate is still right for {others}. If they share it with this one, take this one out.\n"
                text += advice["versions"]
            else:
                text = advice["versions"]
            paragraphs.append(f"{advice['lead']}\n{text}")
        report.longrepr = "\n\n".join(paragraphs)
