"""The time and memory of `torch-api check`, against ast.parse, `import torch` and TorchFix. Needs Linux or macOS."""

import argparse
import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from . import planted

CHECK = ["-m", "torch_api_check", "check"]
PARSE = ["-c", "import ast, pathlib\nfor path in pathlib.Path().rglob('*.py'): ast.parse(path.read_bytes())"]
SINGLE_FILES = [
    "transformers/models/llama/modeling_llama.py",  # a file of typical size
    "transformers/modeling_utils.py",  # one of the largest files
    # This file has an error, which makes the checker search the project for the file's callers and importers.
    "transformers/distributed/checkpoint.py",
]
GROWING: dict[str, Callable[[int], str]] = {
    "chained calls in a function": lambda count: "def f(x: torch.nn.Module):\n" + "    x = x.eval().cpu()\n" * count,
    "findings on a line": lambda count: "x = 'é', " + "torch.char, " * count,
}


class Cost(NamedTuple):
    seconds: float
    """Processor time, which other work on the machine hardly changes."""
    megabytes: float
    elapsed: float


def run(arguments: Sequence[str], folder: Path) -> Cost:
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 1):
        sys.exit(f"error: python {' '.join(arguments)} failed in {folder}")
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Cost(usage.ru_utime + usage.ru_stime, megabytes, time.perf_counter() - started)


def best(rounds: int, *commands: tuple[Sequence[str], Path]) -> list[Cost]:
    """Return the cost of each command's fastest run in `rounds` tries.

    The commands take turns, so that a period of load on the machine slows all of them alike.
    """
    costs = [[run(*command) for command in commands] for _ in range(rounds)]
    return [min(column) for column in zip(*costs, strict=True)]


def project(library: str, folder: Path) -> Path:
    """Copy an installed library's source into a project of its own, with the library's own torch requirement."""
    distribution = importlib.metadata.distribution(library)
    shutil.copytree(str(distribution.locate_file(library)), folder / library, ignore=shutil.ignore_patterns("*.pyc"))
    torch = [line.partition(";")[0] for line in distribution.requires or () if re.match(r"torch[<>=]", line)]
    (folder / "pyproject.toml").write_text(f"[project]\ndependencies = {torch[:1]!r}\n", encoding="utf-8")
    return folder


def row(case: str, measured: str, target: str, met: bool) -> None:
    print(f"| {case} | {measured} | {target} | {'met' if met else '**missed**'} |", flush=True)


def ratio(ours: Cost, theirs: Cost, other: str) -> str:
    return f"{ours.seconds:.2f} s, {ours.seconds / theirs.seconds:.2g} times {other} ({theirs.seconds:.2f} s)"


def large(scratch: Path, rounds: int) -> None:
    folder = project("transformers", scratch)
    parse, one = best(rounds, (PARSE, folder), ([*CHECK, "--jobs=1"], folder))
    row("transformers, one core", ratio(one, parse, "`ast.parse`"), "3 times", one.seconds <= 3 * parse.seconds)
    row("transformers, peak memory", f"{one.megabytes:.0f} MB", "1 GB", one.megabytes < 1000)


def cores(scratch: Path, rounds: int) -> None:
    folder = project("transformers", scratch)
    costs = best(rounds, ([*CHECK, "--jobs=1"], folder), (CHECK, folder))
    one, many = (cost._replace(seconds=cost.elapsed) for cost in costs)
    row(f"transformers, {os.cpu_count()} cores", ratio(many, one, "one core"), "faster", many.seconds < one.seconds)


def medium(scratch: Path, rounds: int) -> None:
    folder = project("diffusers", scratch)
    parse, one = best(rounds, (PARSE, folder), ([*CHECK, "--jobs=1"], folder))
    row("diffusers, one core", ratio(one, parse, "`ast.parse`"), "3 times", one.seconds <= 3 * parse.seconds)


def growth(scratch: Path, rounds: int) -> None:
    for case, source in GROWING.items():
        for name, count in (("none", 1), ("small", 4000), ("large", 16000)):
            (scratch / f"{name}.py").write_text(f"import torch\n{source(count)}\n", encoding="utf-8")
        commands = (([*CHECK, "--torch=>=2.4", f"{name}.py"], scratch) for name in ("none", "small", "large"))
        none, small, large = best(rounds, *commands)
        time, memory, _ = ((c - a) / max(b - a, 1e-3) for a, b, c in zip(none, small, large, strict=True))
        measured = f"{time:.1f} times the time and {memory:.1f} times the memory, beyond start-up"
        row(f"Four times the {case}", measured, "5 times", max(time, memory) <= 5)


def single(scratch: Path, rounds: int) -> None:
    folder = project("transformers", scratch)
    torch, *files = best(rounds, (["-c", "import torch"], folder), *(([*CHECK, f], folder) for f in SINGLE_FILES))
    for name, cost in zip(SINGLE_FILES, files, strict=True):
        row(f"`{Path(name).name}`", ratio(cost, torch, "`import torch`"), "half", cost.seconds < torch.seconds / 2)


def scaling(scratch: Path, rounds: int) -> None:
    copies = [project("peft", scratch / str(number)) for number in range(10)]
    one, ten = best(rounds, ([*CHECK, "--jobs=1"], copies[0]), ([*CHECK, "--jobs=1"], scratch))
    row("Ten copies of peft", ratio(ten, one, "one copy"), "about 10 times", ten.seconds <= 12 * one.seconds)


def torchfix(scratch: Path, rounds: int) -> None:
    folder = project("peft", scratch) / "peft" / "utils"
    ours, theirs = best(rounds, ([*CHECK, "--jobs=1"], folder), (["-m", "torchfix", "--jobs=1", "."], folder))
    row("`peft/utils`", ratio(ours, theirs, "TorchFix"), "faster", ours.seconds < theirs.seconds)


CASES: dict[str, Callable[[Path, int], None]] = {
    case.__name__: case for case in (large, cores, medium, single, scaling, growth, torchfix)
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="nox -s bench -- api", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--planted", nargs="+", type=Path, metavar="FOLDER", help="count missed errors in these instead"
    )
    options = parser.parse_args()
    if options.planted:
        for folder in options.planted:
            missed, count = planted.missed_in(folder)
            print(f"{folder.name}: {len(missed)} of {count} planted errors missed", *missed, sep="\n  ")
        return
    versions = (
        f"{name} {importlib.metadata.version(name)}"
        for name in ("torch", "transformers", "diffusers", "peft", "torchfix")
    )
    print(f"Python {platform.python_version()} on {platform.machine()},", ", ".join(versions))
    print("\n| Case | Measured | Target | Verdict |\n|---|---|---|---|")
    for name in options.cases:
        with tempfile.TemporaryDirectory() as scratch:
            CASES[name](Path(scratch), options.rounds)


if __name__ == "__main__":
    main()
