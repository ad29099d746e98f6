"""The options and the steps of ``torch-compat bisect``."""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path

from ..._core.versions import Release, parse_release
from .._envs.environment import Recipe, find_uv
from .._errors import CommandError
from .bisection import Bisection

EPILOG = "Arguments after -- go to pytest. Exit status: 0 found, 1 both ends agree, 2 error, 3 found, but not exactly."
_INDEX_OPTIONS = ("--index-url", "--extra-index-url", "--find-links")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("test", metavar="TEST_ID", help="a pytest id, such as tests/test_model.py::test_step")
    add(
        "--between",
        nargs=2,
        type=_release,
        required=True,
        metavar=("OLD", "NEW"),
        help="the ends of the range: 2.7.0 is that release, 2.7 the last patch of that minor",
    )
    add(
        "--with",
        dest="extras",
        action="append",
        default=[],
        metavar="REQUIREMENT",
        help="install this too, such as numpy, or . for the project; may be repeated",
    )
    add("-r", "--requirements", action="append", default=[], metavar="FILE", help="install these too; may be repeated")
    add("--issue", help="the issue for the gate to name (default: that of the test's present gate)")
    add("--timeout", type=_seconds, default=600, metavar="SECONDS", help="call a longer run a hang (default: 600)")
    add = parser.add_argument_group("installing").add_argument
    add("--python", default=sys.executable, help="the interpreter of the environments (default: this one)")
    add("--installer", choices=("uv", "pip"), help="default: uv if it is found")
    add("--cache-dir", metavar="FOLDER", help="keep downloads here (default: UV_CACHE_DIR or PIP_CACHE_DIR, else none)")
    for option in _INDEX_OPTIONS:
        add(option, action="append", default=[], metavar="URL", help="as for pip and uv")
    add("--no-index", action="store_true", help="as for pip and uv")


def run(options: argparse.Namespace) -> int:
    first, last = sorted(options.between, key=lambda release: (*release, sys.maxsize))
    if first == last:
        raise CommandError("--between needs two different versions")
    uv = None if options.installer == "pip" else find_uv()
    if options.installer == "uv" and uv is None:
        raise CommandError("uv was not found; install it, or use --installer pip")
    arguments = list(options.extras)
    for file in options.requirements:
        if not Path(file).is_file():
            raise CommandError(f"--requirements: there is no file {file}")
        arguments += ["-r", file]
    for option in _INDEX_OPTIONS:
        arguments += [f"{option}={value}" for value in getattr(options, option[2:].replace("-", "_"))]
    arguments += ["--no-index"] * options.no_index
    recipe = Recipe(options.python, uv, tuple(arguments), options.cache_dir)
    return Bisection(options.test, recipe, options.pytest_arguments, options.timeout, options.issue).run(first, last)


def _release(text: str) -> Release:
    try:
        return parse_release(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _seconds(text: str) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text) or float(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, got {text!r}")
    return float(text)
