"""The command-line options and the entry point of ``torch-compat run``."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from ..._common.gate import DEVICES
from ..._common.releases import torch_names
from ..._common.text import command_line, counted, listed, shown
from ..._core.problems import Kind
from ..._core.results import FAILURES, Run, is_replaceable, read_run
from .._arguments import checked, positive, seconds
from .._cleanup import Stopped
from .._command import say
from .._envs.options import add_environment_options
from .._errors import CommandError
from .._project.cells import choose_cells, origin_of_cells
from .._project.settings import TABLE
from .._report.markdown import render_markdown
from .._report.matrix import build_matrix
from .._report.output import check_page, summary, write_page, write_report
from .job import Job
from .options import installation_of, interpreter_of
from .progress import Selection
from .state import State, locked_state
from .sweep import sweep

EPILOG = (
    "Settings are read from [tool.torch-compat] in ./pyproject.toml. Arguments after -- go to pytest. "
    "Exit status: 0 every run is clean, 1 some run is not, 2 error."
)
PAGE = "compatibility.html"
_PLUGIN_OPTIONS = {
    "pytest-xdist": "-n|--numprocesses|--dist",
    "pytest-cov": "--cov",
    "pytest-timeout": "--timeout",
    "pytest-rerunfailures": "--reruns",
    "pytest-benchmark": "--benchmark",
    "pytest-doctestplus": "--doctest-plus",
}
_STANDARD_OUTPUT = Path("-")
_MARKDOWN_NOTICE = "<!-- Written by `torch-compat run`. Do not edit. -->\n\n"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--torch",
        action="extend",
        default=[],
        type=checked(torch_names),
        metavar="VERSION",
        help='a release such as 2.4, a range such as ">=2.4", or nightly; may be repeated '
        "(default: the table's, else the oldest and the newest that the project declares)",
    )
    add(
        "--python",
        action="append",
        default=[],
        metavar="VERSION",
        help="a version such as 3.12, or an interpreter's path; may be repeated (default: the table's, else this one)",
    )
    add(
        "--results",
        default="results",
        type=Path,
        metavar="FOLDER",
        help="for results, logs and the page (default: results)",
    )
    add("--markdown", type=Path, metavar="FILE", help="also write the page as Markdown; - is standard output")
    add("--device", choices=DEVICES, help="the device for the tests, as for pytest --torch-device")
    add("--shard", type=_shard, default=(1, 1), metavar="I/N", help="run only the I-th of N parts of the tests")
    add("--timeout", type=seconds, metavar="SECONDS", help="stop a pytest run that takes longer (default: never)")
    add(
        "--repeat-failures",
        type=positive,
        default=0,
        metavar="N",
        help="run each test function that fails N more times, so that `suggest` can tell which tests are flaky",
    )
    add("-v", "--verbose", action="store_true", help="show pytest's output, which otherwise goes only to the log")
    add(
        "--keep",
        nargs="?",
        const=Path(".torch-compat"),
        type=Path,
        metavar="FOLDER",
        help="keep the environments here, and reuse them (default folder: .torch-compat)",
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add("--fresh", action="store_true", help="do not resume an interrupted run")
    add("--skip-passed", action="store_true", help="skip each cell whose last run was clean, if nothing has changed")
    add_environment_options(parser)


def run(options: argparse.Namespace) -> int:
    try:
        return _run(options)
    except Stopped:
        say("\nRun the same command again to resume.")
        raise
    except BrokenPipeError:
        raise
    except OSError as error:
        raise CommandError(
            f"cannot write {error.filename or 'a file'}: {error.strerror}; check --results, --keep and the free space"
        ) from error


def _run(options: argparse.Namespace) -> int:
    root, folder = Path.cwd(), options.results.expanduser().resolve()
    keep = options.keep and options.keep.expanduser().resolve()
    if folder == root:
        raise CommandError("--results names the project's own folder; give one for the results alone, such as results")
    if folder.is_file():
        raise CommandError(f"--results: {options.results} is a file; name a folder")
    check_page(folder / PAGE)
    if options.markdown not in (None, _STANDARD_OUTPUT):
        check_page(options.markdown)
    installation = installation_of(options, root, [folder, keep] if keep else [folder])
    interpreters = dict(map(interpreter_of, options.python))
    jobs = [
        Job(
            cell,
            installation,
            folder,
            interpreter=interpreters.get(cell.python),
            pytest_arguments=tuple(options.pytest_arguments),
            selection=Selection(options.shard),
            device=options.device,
            timeout=options.timeout,
            repeats=options.repeat_failures,
            keep=keep,
            verbose=options.verbose,
        )
        for cell in choose_cells(installation.project, installation.settings, options.torch, list(interpreters))
    ]
    for job in jobs:
        if not is_replaceable(job.results):
            raise CommandError(f"{job.results} exists and is no results file; move it, or choose another --results")
    pins = dict.fromkeys(pin for job in jobs for pin in installation.loosened_pins(job.cell.torch))
    say(f"Running {counted(len(jobs), 'cell')}. Beside torch and pytest, uv installs {installation.description()}.")
    say(origin_of_cells(installation.project, installation.settings, options.torch))
    if package := installation.package_to_name:
        say(
            "setuptools would take the results folder for a second package, so it is told which one is meant. "
            f'For your own builds, add include = ["{package}*"] below [tool.setuptools.packages.find].'
        )
    if pins:
        say(f"These pins are ignored, as they would hold torch or pytest at one version: {', '.join(pins)}")

    with locked_state(folder, installation) as state:
        runs = sweep(jobs, state, fresh=options.fresh, skip_passed=options.skip_passed)
        say("")
        stream = sys.stderr if options.markdown == _STANDARD_OUTPUT else sys.stdout
        print(summary(runs), end="", file=stream, flush=True)
        _write_pages([*runs, *_other_runs(jobs, state, folder)], folder / PAGE, options.markdown)
    _advise(runs, options.results)
    return 0 if all(result.clean for result in runs) else 1


def _other_runs(jobs: Sequence[Job], state: State, folder: Path) -> list[Run]:
    """Load the results that earlier commands left in ``folder`` for torch and Python versions that are not in ``jobs``.

    Results are loaded only if the project's files have not changed since. A note lists those that were left out.
    """
    runs, outdated = [], []
    for path in sorted(set(folder.glob("torch-*.json")) - {job.results for job in jobs}):
        try:
            if path.stem not in state.finished:
                raise ValueError
            runs.append(read_run(path))
        except (OSError, ValueError):
            outdated.append(path.name)
    if outdated:
        say(
            f"Left off the page, since the project may have changed after they ran: {', '.join(outdated)}. "
            "Run these cells again, or remove their files."
        )
    return runs


def _write_pages(runs: list[Run], page: Path, markdown: Path | None) -> None:
    write_page(runs, page)
    if markdown == _STANDARD_OUTPUT:
        print(render_markdown(build_matrix(runs)), end="", flush=True)
    elif markdown and any(result.tests for result in runs):
        write_report(markdown, _MARKDOWN_NOTICE + render_markdown(build_matrix(runs)))
    elif markdown:
        say(f"No run got as far as the tests, so {markdown} is left as it was.")
    say(f"The page is {shown(page, Path.cwd())}.")


def _advise(runs: Sequence[Run], folder: Path) -> None:
    """Say what to do about the failures, if there are any."""
    failed = [test for result in runs for test in result.tests.values() if test.outcome in (*FAILURES, "xpassed")]
    problems = [problem for result in runs for problem in result.problems]
    remedy = f"give --with NAME, or set extras, groups or requirements below [{TABLE}]"
    modules = {test.missing_module for test in failed} | {p.subject for p in problems if p.kind is Kind.MISSING_MODULE}
    # Suggest installing only top-level modules. If `a.b` is missing, `a` may be installed in a version without `b`.
    if missing := sorted(name for name in modules if name and "." not in name):
        say(f"The tests import {listed(missing, 5)}, which the environment lacks. To install more, {remedy}.")
    if unknown := "".join(f" {problem.subject}" for problem in problems if problem.kind is Kind.UNKNOWN_OPTIONS):
        plugins = [name for name, options in _PLUGIN_OPTIONS.items() if re.search(f" ({options})", unknown)]
        needs = f"pytest's options need {' and '.join(plugins)}" if plugins else "That option may belong to a plugin"
        say(f"{needs}. To install more, {remedy}.")
    if failed:
        say(f"To turn failures into gates: {command_line('torch-compat', 'suggest', str(folder))}")


def _shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9]+)/([0-9]+)", text)
    if found is None or not 1 <= int(found[1]) <= int(found[2]):
        raise argparse.ArgumentTypeError(f"expected a part and the number of parts, from 1/3 to 3/3 say, got {text!r}")
    return int(found[1]), int(found[2])
