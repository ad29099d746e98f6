"""The options and the steps of ``torch-compat run``."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path

from ..._common.gate import DEVICES
from ..._common.project import read_project
from ..._common.releases import python_name, torch_names
from ..._common.text import command_line, counted, listed, shown
from ..._core.results import FAILURES, Run, read_run
from .._arguments import checked, seconds
from .._cleanup import Stopped
from .._command import run as run_program
from .._command import say
from .._envs.options import add_environment_options, installer_of, requirement_files
from .._errors import CommandError, quoted
from .._project.cells import choose_cells, origin_of_cells
from .._project.settings import TABLE, read_settings, requirement_line
from .._report.markdown import render_markdown
from .._report.matrix import build_matrix
from .._report.output import summary, write_page, write_report
from .installation import Installation
from .job import Job
from .progress import Selection
from .state import State, locked_state
from .sweep import sweep

EPILOG = (
    "Settings are read from [tool.torch-compat] in ./pyproject.toml. Arguments after -- go to pytest. "
    "Exit status: 0 every run is clean, 1 some run is not, 2 error."
)
PAGE = "compatibility.html"
_MISSING_MODULE = re.compile(r"No module named '(\w+)'")  # not a submodule, which another version may lack
_UNKNOWN_OPTIONS = re.compile(r"pytest could not start: unrecognized arguments:(.*)")
_PLUGIN_OPTIONS = {
    "pytest-xdist": "-n|--numprocesses|--dist",
    "pytest-cov": "--cov",
    "pytest-timeout": "--timeout",
    "pytest-rerunfailures": "--reruns",
    "pytest-benchmark": "--benchmark",
    "pytest-doctestplus": "--doctest-plus",
}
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
    add("--markdown", type=Path, metavar="FILE", help="also write the page as Markdown")
    add("--device", choices=DEVICES, help="the device for the tests, as for pytest --torch-device")
    add("--shard", type=_shard, default=(1, 1), metavar="I/N", help="run only the I-th of N parts of the tests")
    add("--timeout", type=seconds, metavar="SECONDS", help="stop a pytest run that takes longer (default: never)")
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
    if options.markdown and options.markdown.suffix == ".json":
        raise CommandError(f"--markdown: {options.markdown} looks like a results file; name the page *.md")
    installation = installation_of(options, root, [folder, keep] if keep else [folder])
    interpreters = dict(map(_interpreter, options.python))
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
            keep=keep,
            verbose=options.verbose,
        )
        for cell in choose_cells(installation.project, installation.settings, options.torch, list(interpreters))
    ]
    pins = dict.fromkeys(pin for job in jobs for pin in installation.loosened_pins(job.cell.torch))
    installer, contents = installation.installer.name, installation.description()
    say(f"Running {counted(len(jobs), 'cell')}. Beside torch and pytest, {installer} installs {contents}.")
    say(origin_of_cells(installation.project, installation.settings, options.torch))
    if installer == "pip" and options.installer is None:
        say("uv was not found. Install it: it is much faster than pip, and it fetches the Pythons that are missing.")
    if pins:
        say(f"These pins are ignored, as they would hold torch or pytest at one version: {', '.join(pins)}")

    with locked_state(folder, root, installation.outputs) as state:
        runs = sweep(jobs, state, fresh=options.fresh, skip_passed=options.skip_passed)
        say("")
        print(summary(runs), end="", flush=True)
        _write_pages([*runs, *_other_runs(jobs, state, folder)], folder / PAGE, options.markdown)
    _advise(runs, options.results)
    return 0 if all(result.clean for result in runs) else 1


def installation_of(options: argparse.Namespace, root: Path, outputs: Sequence[Path] = ()) -> Installation:
    """Read the project and its table, and add the options of `add_environment_options`."""
    project = read_project(root)
    settings = read_settings(project)
    try:
        added = [requirement_line(text, root) for text in options.extras]
    except ValueError as error:
        raise CommandError(f"--with: {error}") from error
    added += [f"-r {file}" for file in requirement_files(options)]
    return Installation(project, settings, installer_of(options), added, outputs)


def _other_runs(jobs: Sequence[Job], state: State, folder: Path) -> list[Run]:
    """Read the results of other cells that ran on the same files, and point out those that did not."""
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
            "`report` and `suggest` would still read these files, so run them again or remove them."
        )
    return runs


def _write_pages(runs: list[Run], page: Path, markdown: Path | None) -> None:
    write_page(runs, page)
    if markdown and any(result.tests for result in runs):
        write_report(markdown, _MARKDOWN_NOTICE + render_markdown(build_matrix(runs)))
    elif markdown:
        say(f"No run got as far as the tests, so {markdown} is left as it was.")
    say(f"The page is {shown(page, Path.cwd())}.")


def _advise(runs: Sequence[Run], folder: Path) -> None:
    """Say what to do about the failures, if there are any."""
    failed = [test for result in runs for test in result.tests.values() if test.outcome in (*FAILURES, "xpassed")]
    texts = [*(test.message for test in failed), *(problem for result in runs for problem in result.problems)]
    remedy = f"give --with NAME, or set extras, groups or requirements below [{TABLE}]"
    if missing := sorted({name for text in texts for name in _MISSING_MODULE.findall(text)}):
        say(f"The tests import {listed(missing, 5)}, which the environment lacks. To install more, {remedy}.")
    if unknown := "".join(options for text in texts for options in _UNKNOWN_OPTIONS.findall(text)):
        plugins = [name for name, options in _PLUGIN_OPTIONS.items() if re.search(f" ({options})", unknown)]
        needs = f"pytest's options need {' and '.join(plugins)}" if plugins else "That option may belong to a plugin"
        say(f"{needs}. To install more, {remedy}.")
    if failed:
        say(f"To turn failures into gates: {command_line('torch-compat', 'suggest', str(folder))}")


def _interpreter(text: str) -> tuple[str, str | None]:
    """Return the version that ``--python`` names, and the interpreter if it names one."""
    version, path = text, None
    if not re.fullmatch(r"[0-9.]+", text):
        try:
            asked = run_program([text, "-c", "import sys; print('\\n%d.%d' % sys.version_info[:2])"], os.environ)
        except OSError as error:
            raise CommandError(f"--python: cannot run {text}: {error.strerror}; give a version or a path") from error
        if asked.status != 0:
            raise CommandError(f"--python: {text} does not work:{quoted(asked.output)}")
        version, path = asked.output.strip().rpartition("\n")[2], text
    try:
        return python_name(version), path
    except ValueError as error:
        raise CommandError(f"--python: {error}") from error


def _shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9]+)/([0-9]+)", text)
    if found is None or not 1 <= int(found[1]) <= int(found[2]):
        raise argparse.ArgumentTypeError(f"expected a part and the number of parts, from 1/3 to 3/3 say, got {text!r}")
    return int(found[1]), int(found[2])
