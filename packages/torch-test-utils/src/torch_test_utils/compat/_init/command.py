"""The command-line options and the entry point of ``torch-compat init github``."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path

from ..._common.files import MIB, read_bytes, read_text, write_atomically
from ..._common.project import PYPROJECT, Project, read_project
from ..._common.releases import LINUX, NEWEST_TORCH, NIGHTLY, pythons_with_wheels
from ..._common.secrets import holds_secret
from ..._common.text import counted
from ..._common.versions import dotted
from .._arguments import positive
from .._command import say
from .._errors import CommandError
from .._project.cells import RUNNING_PYTHON, Cell, choose_cells, origin_of_cells, with_wheels
from .._project.settings import TABLE, read_settings
from .origin import NAME, git_output, origin
from .rows import Block, find_blocks
from .workflow import APPROVAL, Workflow, summary_python

EPILOG = "Exit status: 0 done, 1 --check found a difference, 2 error."
_USUAL_PATH = ".github/workflows/torch-compat.yml"
_MAX_JOBS = 256  # GitHub's limit for one matrix
_VERSION_FROM_GIT = re.compile(r"setuptools.scm|hatch.vcs|versioneer|versioningit|dynamic.versioning|'scm'")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("system", choices=("github",), help="the CI system")
    add("--output", type=Path, metavar="FILE", help=f"the workflow (default: {_USUAL_PATH} of the repository)")
    add("--install-from", metavar="SOURCE", help=f"what pip installs for {NAME} (default: where this copy came from)")
    add(
        "--cuda-runner",
        action="extend",
        default=[],
        type=_labels,
        metavar="LABELS",
        help="also run each cell on CUDA, on a runner with these labels, such as self-hosted,gpu",
    )
    add("--shards", type=positive, default=1, metavar="N", help="split each cell's tests over N jobs")
    add("--no-nightly", action="store_true", help="leave out the job for torch's nightly build")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--check", action="store_true", help="write nothing; tell whether the workflow's rows match the table")
    add("--update", action="store_true", help="rewrite only the rows of the existing workflow")
    add("--force", action="store_true", help="replace the existing workflow, with any edits in it")


def run(options: argparse.Namespace) -> int:
    project = read_project(Path.cwd())
    repository = Path(git_output(project.root, "rev-parse", "--show-toplevel") or project.root).resolve()
    path = options.output or Path(os.path.relpath(repository / _USUAL_PATH))
    if not (options.check or options.update):
        _create(project, repository, path, options)
        return 0
    if options.install_from or options.cuda_runner or options.shards > 1 or options.no_nightly:
        raise CommandError(
            "--check and --update take the other options from the workflow; to change those, use --force"
        )
    text = _read(path)
    try:
        blocks = find_blocks(text)
    except ValueError as error:
        raise CommandError(f"cannot read {path}: {error}") from error
    if not blocks:
        raise CommandError(f"{path} has no matrix rows as `init github` writes them; write it anew with --force")
    cells = _cells(project, summary_python(text) or RUNNING_PYTHON)
    differences = _differences(blocks, cells)
    if not differences:
        print(f"{path} matches the table.")
    elif options.check:
        print(f"{path} differs from [{TABLE}] in {PYPROJECT}:", *differences, sep="\n  ")
        print("Run `torch-compat init github --update`" + (" with the same --output." if options.output else "."))
        return 1
    else:
        # Edit from the end of the file, so that the offsets of earlier blocks stay valid.
        for block in reversed(blocks):
            text = block.updated(text, cells)
        _write(path, text.replace("\n", "\r\n") if b"\r\n" in read_bytes(path) else text)
        print(f"Updated the rows of {path}.")
    return 0


def _cells(project: Project, python: str) -> list[Cell]:
    """List the pairs of torch and Python that get a row in the workflow's job matrix.

    The nightly build is left out even if ``[tool.torch-compat]`` lists it, because the workflow has a separate job for
    it.
    """
    cells = choose_cells(project, read_settings(project), running=python, platform=LINUX)
    return with_wheels([cell for cell in cells if cell.torch != NIGHTLY])


def _differences(blocks: Sequence[Block], cells: Sequence[Cell]) -> list[str]:
    lines = []
    for block in blocks:
        expected = block.expected(cells)
        lines += [f"it has no job {row.name}" for row in expected if row not in block.rows]
        lines += [f"its job {row.name} is not in the table" for row in block.rows if row not in expected]
    return lines


def _create(project: Project, repository: Path, path: Path, options: argparse.Namespace) -> None:
    cells = _cells(project, RUNNING_PYTHON)
    if len(cells) * options.shards > _MAX_JOBS:
        jobs = counted(len(cells) * options.shards, "job")
        raise CommandError(f"that makes {jobs}, and GitHub allows {_MAX_JOBS}; use fewer shards or versions")
    if options.install_from is not None and options.install_from.strip()[:1] in ("", "-"):
        raise CommandError("--install-from needs a URL, a path or a requirement, as for pip install")
    source, doubt = (options.install_from, None) if options.install_from else origin(repository)
    if holds_secret(source):
        raise CommandError(
            f"{source} holds a password or a token, which must not be committed; give --install-from the address "
            "without it, and add a step to the workflow that hands git or pip the password from a repository secret"
        )
    folder = project.root.resolve().relative_to(repository).as_posix()
    text = Workflow(
        cells,
        python=RUNNING_PYTHON,
        source=source,
        branch=_main_branch(repository),
        shards=options.shards,
        cuda_labels=options.cuda_runner,
        nightly=None if options.no_nightly else _nightly(cells),
        folder="" if folder == "." else folder,
        output=options.output and Path(os.path.relpath(options.output)).as_posix(),
        needs_history=bool(_VERSION_FROM_GIT.search(repr((project.pyproject, project.setup_strings)))),
    ).text()
    if os.path.lexists(path) and not options.force:
        if _read(path) != text:
            raise CommandError(f"{path} exists; use --update to rewrite only its rows, or --force to replace it")
        print(f"{path} is up to date.")
        return
    _write(path, text)
    print(f"Wrote {path}, with {counted(len(cells), 'cell')}. Make its Summary job a required check.")
    say(origin_of_cells(project, read_settings(project)))
    if options.cuda_runner:
        say(
            "warning: a pull request from a fork can edit the workflow, and so run its code on your runners. "
            f'To prevent that, choose "{APPROVAL}" in the repository\'s Settings > Actions > General.'
        )
    if doubt:
        say(f"warning: the jobs install {NAME} from {source}, as this copy was, and {doubt}.")
        say("To name another source, run the command again with --force --install-from SOURCE.")


def _nightly(cells: Sequence[Cell]) -> Cell:
    """Choose the Python for the nightly job: that of the last of ``cells``, unless the newest torch has dropped it."""
    pythons = pythons_with_wheels(dotted(NEWEST_TORCH)) or [cells[-1].python]
    return Cell(NIGHTLY, cells[-1].python if cells[-1].python in pythons else pythons[0])


def _main_branch(repository: Path) -> str:
    if remote := git_output(repository, "symbolic-ref", "--short", "refs/remotes/origin/HEAD"):
        return remote.partition("/")[2]
    usual = git_output(repository, "branch", "--list", "--format=%(refname:short)", "main", "master").split()
    return next(iter(usual), git_output(repository, "branch", "--show-current") or "main")


def _read(path: Path) -> str:
    try:
        return read_text(path, MIB)
    except FileNotFoundError:
        raise CommandError(f"there is no {path}; write it with `torch-compat init github`, or give --output") from None
    except (OSError, ValueError) as error:
        raise CommandError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error


def _write(path: Path, text: str) -> None:
    try:
        write_atomically(path, text)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error


def _labels(text: str) -> list[str]:
    labels = [label.strip() for label in text.split(",")]
    if not all(re.fullmatch(r"[\w./=+: -]+", label, re.ASCII) for label in labels):
        raise argparse.ArgumentTypeError(
            f"expected runner labels joined by commas, as in self-hosted,gpu; got {text!r}"
        )
    return labels
