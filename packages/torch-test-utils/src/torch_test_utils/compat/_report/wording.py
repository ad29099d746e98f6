"""The plain text that the Markdown and the HTML report share. Each of them escapes it."""

from __future__ import annotations

import re

from ..._core.results import GateRecord, Run
from ..._core.text import counted
from .matrix import NO_TORCH, WORDS, Matrix, Row, devices_of, name_of

TITLE = "PyTorch compatibility"
TOTALS = {
    "Passed": ("passed",),
    "Expected failures": ("xfailed",),
    "Skipped": ("skipped",),
    "Failed": ("failed", "error"),
    "Unexpected passes": ("xpassed",),
}
RUN_HEADINGS = ("torch", "Python", "Platform", "Device", *TOTALS, "Verdict")


def verdict(matrix: Matrix) -> str:
    unclean = sum(not run.clean for run in matrix.runs)
    if unclean:
        return f"{unclean} of {counted(len(matrix.runs), 'run')} failed or did not finish."
    return "No failure and no unexpected pass."


def extent(matrix: Matrix) -> str:
    versions = [version for version in matrix.versions if version != NO_TORCH]
    text = f"{counted(matrix.test_count, 'test')} in {counted(len(matrix.runs), 'run')}"
    if versions:
        text += f" on torch {versions[0]}" + (f" to {versions[-1]}" if len(versions) > 1 else "")
    gpu_runs = sum("cuda" in devices_of(run) for run in matrix.runs)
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
        "ok" if run.clean else "incomplete" if run.problems else "failed",
    ]


def _devices(run: Run) -> str:
    on_gpu = devices_of(run).get("cuda", 0)
    if not on_gpu:
        return "cpu" if run.device == "cpu" else f"cpu (no test ran on {run.device})"
    gpu = run.gpu or "GPU"
    return f"{'rocm' if run.torch and run.torch.hip else 'cuda'} ({counted(on_gpu, 'test')} on {gpu})"


def problems(matrix: Matrix) -> list[str]:
    lines = []
    for run in matrix.runs:
        if run.problems:
            more = f"; and {len(run.problems) - 3} more" if len(run.problems) > 3 else ""
            lines.append(f"{name_of(run)}: {'; '.join(run.problems[:3])}{more}")
    return lines


def test_name(row: Row) -> str:
    return f"{row.test.partition('[')[0]}[…]" if row.alike else row.test


def case_count(row: Row) -> str:
    return f" ({len(row.alike) + 1} cases)" if row.alike else ""


def first_failure(row: Row) -> str:
    for _, result in row.results:
        if result.outcome in ("failed", "error"):
            return result.message.strip().partition("\n")[0][:160]
    return ""


def skip_reason(row: Row) -> str:
    """Give the reason for a skip that no gate explains."""
    reasons = (result.message for _, result in row.results if result.outcome == "skipped" and not result.gates)
    return next(reasons, "").strip().partition("\n")[0][:160]


def change_text(change: tuple[str, str]) -> str:
    return f"{WORDS[change[0]]} → {WORDS[change[1]]}"


def link_of(gate: GateRecord) -> str | None:
    """Results files come from elsewhere, so only a plain web address becomes a link."""
    return gate.url if re.fullmatch(r"https?://[\w.~:/?#@!$&*+,;=%-]+", gate.url or "", re.ASCII) else None
