"""Measures the time and memory of ``torch-compat suggest --write`` on generated results of a large suite.

It also checks that the time grows in proportion to the number of causes, and to the number of entries with a wildcard.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import platform
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from torch_test_utils._common.registry import DEFAULT_NAME, load_registry
from torch_test_utils._core.build import Build
from torch_test_utils._core.results import Result, Run, write_run
from torch_test_utils.compat._cli import main as torch_compat

TARGET_SECONDS = 60
TARGET_BYTES = 10**9
SIZES = (400, 1600)
MAX_GROWTH = 6
"""The most that the time may grow between the two `SIZES`. Linear growth would give 4, and quadratic 16."""
MINORS = range(3, 17)
DTYPES = ("float16", "bfloat16", "float32", "float64")
OPS = [f"op_{first}{second}" for first in "abcde" for second in "abcdefgh"]


class Test(NamedTuple):
    name: str
    parameters: dict[str, str]
    fault: int | None
    """The index in `OPS` of the op that makes this test fail on some torch releases, or None if it always passes."""


class Measurement(NamedTuple):
    seconds: float
    peak_bytes: int


def make_tests(count: int, failing_share: float) -> Iterator[Test]:
    """Yield `count` synthetic tests, 200 to a module.

    A test function that fails does so for one dtype, for all its cases, or for a random few of them.
    """
    rng = random.Random(0)
    for number in range(count // 20):
        function = f"tests/part_{number // 200}/test_m{number // 10}.py::TestC{number // 5}::test_f{number}"
        fault = rng.randrange(len(OPS)) if rng.random() < failing_share else None
        for dtype in DTYPES:
            for size in range(5):
                fails = fault is not None and (dtype == "float16", True, rng.random() < 0.4)[fault % 3]
                parameters = {"device": "cpu", "dtype": dtype, "size": str(size)}
                yield Test(f"{function}[cpu-{dtype}-{size}]", parameters, fault if fails else None)


def write_results(folder: Path, tests: list[Test]) -> int:
    """Write a results file for each minor version of torch, and return the total number of failures."""
    rng, failures = random.Random(1), 0
    for minor in MINORS:
        results = {}
        for test in tests:
            result = results[test.name] = Result("passed", parameters=test.parameters)
            # Half of the simulated bugs exist up to some torch release, and the other half from some release on.
            if test.fault is not None and (minor <= MINORS[test.fault % 13]) == bool(test.fault % 2):
                details = f"shape [{rng.randrange(99)}, 3] at {rng.getrandbits(40):#x}"
                result.outcome, result.message = "failed", f"RuntimeError: {OPS[test.fault]} cannot take {details}"
                failures += 1
        run = Run(Build(f"2.{minor}.0"), "3.11.7", "linux", "x86_64", "cpu", None, "2025-01-01", [], results)
        write_run(run, folder / f"torch-2.{minor}.json")
    return failures


def measure(folder: Path) -> Measurement:
    command = [sys.executable, "-m", "torch_test_utils.compat", "suggest", "results", "--write"]
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, process.memory_info().rss)
        time.sleep(0.02)
    if process.returncode != 0:
        sys.exit(f"suggest ended with exit status {process.returncode}")
    return Measurement(time.perf_counter() - start, peak)


def scaling_seconds(kind: str, count: int) -> float:
    """Time one ``suggest --write`` on ``count`` distinct errors, each of which fails 4 of 20 test cases."""
    names = ["".join(chr(ord("a") + int(digit)) for digit in f"{number:05}") for number in range(count)]
    start_folder = Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for version in ("2.4.1", "2.16.0"):
            tests = {}
            for name in names:
                for size in range(20):
                    test = f"tests/test_{name[:4]}.py::test_{name}[{size}]"
                    test = f"tests/test_ops.py::test_op[{name}-{size}]" if kind == "causes in one function" else test
                    fails = version == "2.4.1" and size < 4
                    result = Result("failed", f"RuntimeError: {name} has no kernel") if fails else Result("passed")
                    result.parameters, tests[test] = {"op": name, "size": str(size)}, result
            run = Run(Build(version), "3.11.7", "linux", "x86_64", "cpu", None, "2025-01-01", [], tests)
            write_run(run, Path("results", f"{version}.json"))
        # Start with a registry whose entries all match too many tests, so that `suggest` has to narrow each one.
        if kind == "entries with a wildcard":
            entries = (f'[{n}]\ntitle = "{n}"\ntorch = "*"\nmatch = "{n}"\ntests = "*::test_{n}*"\n' for n in names)
            Path(DEFAULT_NAME).write_text("\n".join(entries), encoding="utf-8")
        started = time.process_time()
        with contextlib.redirect_stdout(io.StringIO()):
            status = torch_compat(["suggest", "results", "--write"])
        seconds = time.process_time() - started
        os.chdir(start_folder)
    if status != 0:
        sys.exit(f"suggest ended with exit status {status}")
    return seconds


def is_linear() -> bool:
    growths = []
    for kind in ("causes", "causes in one function", "entries with a wildcard"):
        small, large = (scaling_seconds(kind, count) for count in SIZES)
        growths.append(large / small)
        print(
            f"{SIZES[0]} and {SIZES[1]} {kind}: {small:.2f} and {large:.2f} s of CPU, {growths[-1]:.1f} times as long"
        )
    return max(growths) < MAX_GROWTH


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tests", type=int, default=50_000, help="in each of the 14 runs (default: 50000)")
    parser.add_argument("--failing", type=float, default=0.2, help="the share of functions that fail (default: 0.2)")
    options = parser.parse_args()
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
    with tempfile.TemporaryDirectory() as name:
        folder, registry = Path(name), Path(name, DEFAULT_NAME)
        failures = write_results(folder / "results", list(make_tests(options.tests, options.failing)))
        print(f"{len(MINORS)} runs of {options.tests:,} tests, with {failures:,} failures of {len(OPS)} causes")
        measurements = {"With no registry": measure(folder)}
        written = registry.read_bytes()
        measurements["With the registry that it wrote"] = measure(folder)
        is_stable = registry.read_bytes() == written
        print(f"{len(load_registry(registry, DEFAULT_NAME).entries)} entries; unchanged by a second run: {is_stable}")
    for label, (seconds, peak) in measurements.items():
        print(f"{label}: {seconds:.1f} s, {peak / 1e6:.0f} MB")
    is_met = all(seconds < TARGET_SECONDS and peak < TARGET_BYTES for seconds, peak in measurements.values())
    print(f"Target, under {TARGET_SECONDS} s and {TARGET_BYTES / 1e9:g} GB: {'met' if is_met else 'MISSED'}")
    return 0 if is_linear() and is_met and is_stable else 1


if __name__ == "__main__":
    sys.exit(main())
