"""The options and the steps of ``torch-compat bisect``."""

from __future__ import annotations

import argparse
import sys

from ..._common.versions import parse_release
from .._arguments import checked, seconds
from .._envs.environment import Recipe
from .._envs.options import add_environment_options, installer_of, requirement_files
from .._errors import CommandError
from .bisection import Bisection

EPILOG = "Arguments after -- go to pytest. Exit status: 0 found, 1 both ends agree, 2 error, 3 found, but not exactly."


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
    add("--python", default=sys.executable, help="the interpreter of the environments (default: this one)")
    add_environment_options(parser)


def run(options: argparse.Namespace) -> int:
    first, last = sorted(options.between, key=lambda release: (*release, sys.maxsize))
    if first == last:
        raise CommandError("--between needs two different versions")
    arguments = [*options.extras, *(word for file in requirement_files(options) for word in ("-r", file))]
    recipe = Recipe(installer_of(options), options.python, tuple(arguments))
    return Bisection(options.test, recipe, options.pytest_arguments, options.timeout, options.issue).run(first, last)
