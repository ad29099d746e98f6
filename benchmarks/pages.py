"""Writing results as Markdown, for the terminal and for the manual."""

from __future__ import annotations

import contextlib
import importlib.metadata
import platform
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

MIB = 2**20
BENCHMARKS = Path(__file__).parents[1] / "docs" / "benchmarks.md"


@dataclass(frozen=True)
class Verdict:
    case: str
    target: str
    measured: str
    met: bool


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def target_table(verdicts: Iterable[Verdict]) -> str:
    rows = [[v.case, v.target, v.measured, "met" if v.met else "**missed**"] for v in verdicts]
    return f"### Targets\n\n{table(['Case', 'Target', 'Measured', 'Verdict'], rows)}"


def hardware(devices: Sequence[str], distributions: Sequence[str]) -> str:
    """Return a sentence that names the machine and the versions of Python, torch and any installed `distributions`."""
    cpu = platform.processor()
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            cpu = found[1]
    gpu = torch.cuda.get_device_name() if "cuda" in devices else "no GPU"
    versions = [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    for name in distributions:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name} {importlib.metadata.version(name)}")
    machine = f"{platform.system()} {platform.machine()}"
    return f"Measured on {cpu} ({machine}), one thread, {gpu}, with {', '.join(versions)}."


def rewrite(page: Path, name: str, results: str) -> None:
    """Replace the text between the start and end markers of the benchmark `name` in `page` with `results`."""
    start, end = f"<!-- {name} results: start -->", f"<!-- {name} results: end -->"
    before, has_start, rest = page.read_text(encoding="utf-8").partition(start)
    _, has_end, after = rest.partition(end)
    if not (has_start and has_end):
        raise SystemExit(f"{page} has no place for the results: put {start} and {end} in it.")
    page.write_text(f"{before}{start}\n{results}\n{end}{after}", encoding="utf-8")
