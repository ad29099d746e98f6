"""Time a dry run of sure-release against `python -m build` plus an install, and on 2 against 20 packages."""

import argparse
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

BACKENDS = {"setuptools": "setuptools.build_meta", "hatchling": "hatchling.build"}
MODULES, FUNCTIONS = 30, 20
TARGET_AGAINST_BUILD, TARGET_FOR_TEN_TIMES = 2, 11


class Seconds(NamedTuple):
    wall: float
    cpu: float


def run(*command: str | Path, cwd: Path) -> None:
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")


def write_package(folder: Path, name: str, version: str, backend: str, dependencies: list[str]) -> None:
    source = folder / "src" / name
    source.mkdir(parents=True, exist_ok=True)
    (folder / "README.md").write_text(f"# {name}\n")
    (folder / "pyproject.toml").write_text(
        f'[build-system]\nrequires = ["{backend}"]\nbuild-backend = "{BACKENDS[backend]}"\n'
        f'[project]\nname = "{name}"\nversion = "{version}"\nreadme = "README.md"\ndependencies = {dependencies}\n'
    )
    (source / "__init__.py").write_text(f"VERSION = {version!r}\n")
    for number in range(MODULES):
        functions = (f"def function_{each}(first, second={each}):\n    return first\n" for each in range(FUNCTIONS))
        (source / f"module_{number}.py").write_text("\n".join(functions))


def make_project(root: Path, backend: str, packages: int) -> Path:
    """Create a git repository whose packages all changed after their last release tag, so that every check has work."""
    root.mkdir()
    git = ("git", "-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.invalid")
    run(*git, "init", cwd=root)
    names = [f"benchmark_sample_{number}" for number in range(packages)]
    for version in ("1.0", "1.1"):
        (root / "pyproject.toml").write_text('[tool.uv.workspace]\nmembers = ["packages/*"]\n')
        for number, name in enumerate(names):
            # Every second package requires the one before it, so that small and large workspaces have the same share of
            # packages with a dependency.
            folder = root / "packages" / name if packages > 1 else root
            write_package(folder, name, version, backend, [names[number - 1]] * (number % 2))
        run(*git, "add", "--all", cwd=root)
        run(*git, "commit", "--message", version, cwd=root)
        for name in names if version == "1.0" else ():
            run(*git, "tag", f"{name}-v1.0", cwd=root)
    return root


def dry_run(project: Path) -> None:
    run(sys.executable, "-m", "sure_release", cwd=project)


def build_and_install(project: Path) -> None:
    run(sys.executable, "-m", "build", cwd=project)
    with tempfile.TemporaryDirectory() as site:
        run(sys.executable, "-m", "pip", "install", "--target", site, *project.glob("dist/*.whl"), cwd=project)


def measure(work: Callable[[Path], None], project: Path, repeats: int) -> Seconds:
    """Return the median wall and CPU time of `work`, which runs `repeats` times, each on a fresh copy of `project`."""
    samples = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(shutil.copytree(project, Path(folder, "project")))
            wall, cpu = time.perf_counter(), sum(os.times()[2:4])
            work(copy)
            samples.append((time.perf_counter() - wall, sum(os.times()[2:4]) - cpu))
    return Seconds(*map(statistics.median, zip(*samples, strict=True)))


def report(case: str, ours: Seconds, base: Seconds, target: float) -> bool:
    wall, cpu = ours.wall / base.wall, ours.cpu / base.cpu
    print(f"| {case} | {ours.wall:.1f} s | {base.wall:.1f} s | {wall:.2f} | {cpu:.2f} | at most {target} |", flush=True)
    return wall <= target


def main() -> int:
    parser = argparse.ArgumentParser(prog="nox -s bench -- release", description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats, met = parser.parse_args().repeats, []
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}, median of {repeats}\n")
    print("| Case | Time | Baseline | Ratio | Ratio of CPU time | Target |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for backend in BACKENDS:
            project = make_project(Path(folder, backend), backend, 1)
            ours, base = (measure(work, project, repeats) for work in (dry_run, build_and_install))
            met.append(report(f"One {backend} package, against build and install", ours, base, TARGET_AGAINST_BUILD))
        projects = (make_project(Path(folder, str(size)), "hatchling", size) for size in (20, 2))
        many, few = (measure(dry_run, project, repeats) for project in projects)
        met.append(report("20 hatchling packages, against 2", many, few, TARGET_FOR_TEN_TIMES))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
