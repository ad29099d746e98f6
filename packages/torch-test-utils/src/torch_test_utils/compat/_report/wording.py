"""The plain text that the terminal, Markdown and HTML reports share. Each of those escapes it in its own way."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection

from ..._common.gate import GPUS
from ..._common.text import clipped, counted, listed, natural_key
from ..._core.causes import first_line
from ..._core.results import GateRecord, Run
from .groups import FailureGroup, NewWarning
from .matrix import WORDS, Matrix, Row
from .runs import NO_TORCH, devices_of, name_of, setup_of, version_of

TITLE = "PyTorch compatibility"
TOTALS = {
    "Passed": ("passed",),
    "Expected failures": ("xfailed",),
    "Skipped": ("skipped",),
    "Failed": ("failed", "error"),
    "Unexpected passes": ("xpassed",),
}
RUN_HEADINGS = ("torch", "Python", "Platform", "Device", *TOTALS, "Verdict")
_LINE_LIMIT = 160


def verdict(matrix: Matrix) -> str:
    unclean = sum(not run.clean for run in matrix.runs)
    if unclean and len(matrix.runs) == 1:
        return "The run failed or did not finish."
    if unclean:
        return f"{unclean} of {counted(len(matrix.runs), 'run')} failed or did not finish."
    return "No failure and no unexpected pass."


def extent(matrix: Matrix) -> str:
    versions = [version for version in matrix.versions if version != NO_TORCH]
    text = f"{counted(len(matrix.tests), 'test')} in {counted(len(matrix.runs), 'run')}"
    if versions:
        text += f" on torch {versions[0]}" + (f" to {versions[-1]}" if len(versions) > 1 else "")
    gpu_runs = sum(bool(_gpu_tests(run)) for run in matrix.runs)
    gpus = f"Tests ran on a GPU in {counted(gpu_runs, 'run')}." if gpu_runs else "No test ran on a GPU."
    return f"{text}, the latest on {max(run.started for run in matrix.runs)[:10]}. {gpus}"


def run_cells(run: Run) -> list[str]:
    totals = run.totals
    return [
        run.torch.version if run.torch else NO_TORCH,
        run.python,
        f"{run.platform} {run.machine}",
        _devices(run),
        *(f"{sum(totals[outcome] for outcome in outcomes):,}" for outcomes in TOTALS.values()),
        _run_verdict(run),
    ]


def _run_verdict(run: Run) -> str:
    if run.problems:
        return "incomplete" if run.tests else "no results"
    return "ok" if run.clean else "failed"


def _gpu_tests(run: Run) -> dict[str, int]:
    return {device: count for device, count in devices_of(run).items() if device in GPUS}


def _devices(run: Run) -> str:
    on_gpu = _gpu_tests(run)
    if not on_gpu:
        return run.device if run.device == "cpu" or not run.tests else f"cpu (no test ran on {run.device})"
    kinds = ", ".join("rocm" if kind == "cuda" and run.torch and run.torch.hip else kind for kind in sorted(on_gpu))
    return f"{kinds} ({counted(sum(on_gpu.values()), 'test')} on {run.gpu or 'GPU'})"


def problems(matrix: Matrix) -> list[str]:
    lines = []
    for run in matrix.runs:
        if run.problems:
            more = f"; and {len(run.problems) - 3} more" if len(run.problems) > 3 else ""
            lines.append(f"{name_of(run)}: {'; '.join(run.problems[:3])}{more}")
    return lines


def why_empty(run: Run) -> str:
    return _one_line(run.problems[-1])


def failure_count(matrix: Matrix) -> str:
    tests = {test for group in matrix.failures for test in group.tests}
    return f"{counted(len(tests), 'test')} failed, with {counted(len(matrix.failures), 'cause')}"


def cause(group: FailureGroup) -> str:
    if group.example.outcome != "xpassed":
        return _one_line(group.example.message) or "(no message)"
    gates = "; ".join(", ".join(filter(None, [gate.issue, gate.scope])) for gate in group.example.gates)
    return f"Passed unexpectedly under {f'the gate {gates}' if gates else 'a strict xfail marker'}"


def reach(group: FailureGroup, matrix: Matrix) -> str:
    """Describe a ``group`` of failures: how many tests it has, on which versions they fail, and what they share."""
    modules = {test.partition("::")[0] for test in group.tests}
    if all(result.phase == "collect" for result in group.tests.values()):
        text = f"{counted(len(modules), 'module')} could not be collected"
    else:
        text = counted(len(group.tests), "test") + (f" in {len(modules):,} modules" if len(modules) > 1 else "")
    versions = dict.fromkeys(map(version_of, group.runs))
    text += f" on {_version_spans(versions, matrix)}"
    setups = dict.fromkeys(map(setup_of, group.runs))
    if any(run.tests and version_of(run) in versions and setup_of(run) not in setups for run in matrix.runs):
        text += f" (only {'; '.join(setups)})"
    if group.parameters:
        text += f", with {listed((f'{name}={value}' for name, value in group.parameters.items()), 3)}"
    if flaky := sum(result.is_flaky for result in group.tests.values()):
        text += f"; {flaky:,} only some of the time"
    return text + ("; not seen to pass on any version" if group.never_pass else "")


def _version_spans(versions: Collection[str], matrix: Matrix) -> str:
    """Format ``versions`` as a list. Three or more that are adjacent in the report become a range, "2.4 to 2.7"."""
    spans = [list(span) for is_in, span in itertools.groupby(matrix.versions, versions.__contains__) if is_in]
    return ", ".join(f"{span[0]} to {span[-1]}" if len(span) > 2 else ", ".join(span) for span in spans)


def warning_text(warning: NewWarning) -> str:
    return _one_line(f"{warning.category}: {warning.message.lstrip()}")


def places(warning: NewWarning) -> list[str]:
    return [place or "outside the project" for place in sorted(warning.places, key=natural_key)]


def _one_line(message: str) -> str:
    return clipped(first_line(message), _LINE_LIMIT)


def test_name(row: Row) -> str:
    return f"{row.test.partition('[')[0]}[…]" if row.alike else row.test


def case_count(row: Row) -> str:
    return f" ({len(row.alike) + 1} cases)" if row.alike else ""


def first_failure(row: Row) -> str:
    for _, result in row.results:
        if result.outcome in ("failed", "error"):
            return _one_line(result.message)
    return ""


def skip_reason(row: Row) -> str:
    """Return the reason why the test in ``row`` was skipped, unless one of our version markers or the registry did
    it.
    """
    reasons = (result.message for _, result in row.results if result.outcome == "skipped" and not result.gates)
    return _one_line(next(reasons, ""))


def change_text(change: tuple[str, str]) -> str:
    return f"{WORDS[change[0]]} → {WORDS[change[1]]}"


def link_of(gate: GateRecord) -> str | None:
    """Return the URL of the issue in ``gate`` if it is a plain http(s) URL, and otherwise None.

    Results files are untrusted input, so a ``javascript:`` URL, for example, must not become a link.
    """
    return gate.url if re.fullmatch(r"https?://[\w.~:/?#@!$&*+,;=%-]+", gate.url or "", re.ASCII) else None
