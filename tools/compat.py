"""Run the suite on every torch minor, one environment at a time, and write the compatibility page."""

import argparse
import hashlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from tools import suite
from tools.commands import git, run
from tools.environments import temporary_environment
from tools.errors import ToolError
from tools.matrix import TorchMinor, read_matrix
from tools.workspace import ROOT, find_packages

PAGE = "docs/compatibility.md"
# What an outcome can depend on. The page itself is left out, or writing it would void the results.
_INPUTS = (
    *("packages", "tests", "benchmarks/*.py", "*.toml", "*.md", f":!{PAGE}"),
    *("tools/requirements/tests.txt", "tools/suite.py", "tools/examples.py"),
)

_PREAMBLE = """\
<!-- Written by `nox -s compat`. Do not edit. -->

"""


def fingerprint(root: Path) -> str:
    """Changes with the Python version and with any file that the suite depends on, committed or not."""
    digest = hashlib.sha256(repr(sys.version_info[:2]).encode())
    names = git(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--", *_INPUTS).split("\0")
    for name in sorted(names):
        if (root / name).is_file():
            digest.update(name.encode() + b"\0" + hashlib.sha256((root / name).read_bytes()).digest())
    return digest.hexdigest()[:12]


def run_minor(minor: TorchMinor, device: str, results: Path) -> None:
    """Raise ToolError unless the suite passes."""
    # A cache would keep the 5 GB of each minor, so there is one only where the user has chosen it.
    cache = [] if os.environ.get("UV_CACHE_DIR") else ["--no-cache"]
    with temporary_environment() as environment:
        environment.install(
            *cache, *minor.requirements, *suite.requirements("tests"), *suite.package_arguments(find_packages())
        )
        variables = environment.variables | suite.VARIABLES
        run(
            [environment.python, "-m", "tools.suite", minor.version],
            failure="torch is unusable.",
            cwd=ROOT,
            env=variables,
        )
        arguments = suite.pytest_arguments(["-q", f"--torch-device={device}", f"--torch-results={results}"])
        if status := subprocess.call([environment.python, *arguments], cwd=ROOT, env=variables):
            raise ToolError(f"pytest exited with {status}.")


def sweep(minors: Sequence[TorchMinor], folder: Path, test: Callable[[TorchMinor, Path], None]) -> None:
    """Test each minor that has not yet passed, going on past failures. A `.passed` file marks each success."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, minor in enumerate(minors, 1):
        done = _passed(folder, minor)
        print(f"[{number}/{len(minors)}] torch {minor.version}{': passed earlier' if done else ''}", flush=True)
        if done:
            continue
        results = _results(folder, minor)
        results.unlink(missing_ok=True)
        try:
            test(minor, results)
        except ToolError as error:
            print(f"torch {minor.version} failed: {error}", flush=True)
        else:
            results.with_suffix(".passed").touch()


def write_page(minors: Sequence[TorchMinor], folder: Path, page: Path) -> None:
    """Merge the results of all devices. A minor that has none is named, so that a gap cannot look like a pass."""
    files = sorted(folder.parent.glob("*/torch-*.json"))
    if not files:
        raise ToolError(f"No run got as far as the tests, so {page.name} is left as it was. See the errors above.")
    markdown, html = folder.parent / "report.md", folder.parent / "report.html"
    command = [sys.executable, "-m", "torch_test_utils.compat", "report", *files]
    run([*command, "--markdown", markdown, "--html", html], failure="The report failed.")
    text = _PREAMBLE + markdown.read_text(encoding="utf-8")
    if missing := [minor.version for minor in minors if not _results(folder, minor).is_file()]:
        text += f"\n**No results for torch {', '.join(missing)}.**\n"
    page.write_text(text, encoding="utf-8", newline="\n")
    print(f"Wrote {page} and {html}")


def _results(folder: Path, minor: TorchMinor) -> Path:
    return folder / f"torch-{minor.version}.json"


def _passed(folder: Path, minor: TorchMinor) -> bool:
    results = _results(folder, minor)
    return results.is_file() and results.with_suffix(".passed").is_file()


def main() -> None:
    matrix = read_matrix()
    parser = argparse.ArgumentParser(prog="nox -s compat --", description=__doc__)
    parser.add_argument("torch", nargs="*", help="run only these minors now")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--fresh", action="store_true", help="also run minors that have passed on these sources")
    options = parser.parse_args()

    available = [minor.version for minor in matrix.minors_for(f"{sys.version_info.major}.{sys.version_info.minor}")]
    if unknown := [version for version in options.torch if version not in available]:
        parser.error(f"torch {', '.join(unknown)} is not supported on this Python. Choose from {', '.join(available)}.")
    chosen = [matrix.minors[version] for version in options.torch or available]
    folder = ROOT / "results" / f"compat-{fingerprint(ROOT)}" / options.device
    if options.fresh:
        for minor in chosen:
            _results(folder, minor).with_suffix(".passed").unlink(missing_ok=True)

    sweep(chosen, folder, lambda minor, results: run_minor(minor, options.device, results))
    others = [matrix.minors[version] for version in available if matrix.minors[version] not in chosen]
    if all(_results(folder, minor).is_file() for minor in others):
        write_page(list(matrix.minors.values()), folder, ROOT / PAGE)
    else:
        print(f"{PAGE} is left as it was until the other minors have run on these sources.")
    if failed := [minor.version for minor in chosen if not _passed(folder, minor)]:
        raise ToolError(f"The suite did not pass on torch {', '.join(failed)}. Run the command again to retry those.")


if __name__ == "__main__":
    # So that a cancelled job also deletes its environment.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except ToolError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. Run the command again to resume.")
