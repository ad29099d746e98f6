"""The command-line options and the entry point of ``torch-compat bisect``."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from ..._common.versions import parse_release
from .._arguments import checked, seconds
from .._envs.options import add_environment_options
from .._errors import CommandError
from .._run.options import installation_of, interpreter_of
from .bisection import Bisection

EPILOG = (
    "Environments are made as by `torch-compat run`, and arguments after -- go to pytest. "
    "Exit status: 0 found, 1 both ends agree, 2 error, 3 found, but not exactly."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("test", metavar="TEST_ID", help="a pytest id, such as tests/test_model.py::test_step")
    add(
        "--between",
        nargs=2,
        type=checked(parse_release),
        required=True,
        metavar=("OLD", "NEW"),
        help="the ends of the range: 2.7.0 is that release, 2.7 the last patch of that minor",
    )
    add("--issue", help="the issue for the gate to name (default: that of the test's present gate)")
    add("--timeout", type=seconds, default=600, metavar="SECONDS", help="call a longer run a hang (default: 600)")
    add("--python", metavar="VERSION", help="a version or an interpreter's path (default: as for run)")
    add_environment_options(parser)


def run(options: argparse.Namespace) -> int:
    first, last = sorted(options.between, key=lambda release: (*release, sys.maxsize))
    if first == last:
        raise CommandError("--between needs two different versions")
    python, interpreter = interpreter_of(options.python) if options.python else (None, None)
    installation = installation_of(options, Path.cwd(), [Path.cwd() / "results"])
    return Bisection(
        options.test, installation, python, interpreter, options.pytest_arguments, options.timeout, options.issue
    ).run(first, last)
