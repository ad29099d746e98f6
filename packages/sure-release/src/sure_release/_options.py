"""Parsing the command-line options of a release."""

import argparse
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from packaging.version import Version

from ._errors import ReleaseError

_EPILOG = """\
`%(prog)s version` prints the version of HEAD, and `%(prog)s init github` writes a release workflow.
Exit status: 0 done, 1 refused or failed.
"""


@dataclass(frozen=True)
class Options:
    packages: list[str]
    upload: bool
    repository: str | None
    repository_url: str | None
    index_url: str | None
    new_project: bool
    prebuilt: bool
    push_tags: bool
    accept_api_change: list[str]
    confirm_timeout: float
    as_version: str | None
    backport: bool
    wheels: Path | None
    no_local_wheel: bool
    python: str


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str, epilog: str | None = None) -> None:
        # Turn off argparse's abbreviations, so that a mistyped option such as `--u` cannot start an upload.
        super().__init__(prog=prog, description=description, epilog=epilog, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        # Raise instead of printing, so that `main` hides credentials in the message. argparse quotes the arguments, and
        # a URL among them may hold a password.
        raise ReleaseError(f"{message}\n{self.format_usage().rstrip()}")

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        known, unknown = self.parse_known_intermixed_args(arguments)
        if unknown:
            # Quote only the option's name in the error, because its value might be a password.
            flag = unknown[0].partition("=")[0] if unknown[0].startswith("--") else unknown[0][:2]
            self.error(f"unknown option {flag}. Credentials go in TWINE_* variables or ~/.pypirc.")
        return known


def parse_options(arguments: Sequence[str], prog: str) -> Options:
    parser = Parser(prog, "Build and check HEAD, and print the plan. With --upload, publish and tag it.", _EPILOG)
    add = parser.add_argument
    add("packages", nargs="*", metavar="PACKAGE", help="release just these, changed or not (default: all that changed)")
    add("--upload", action="store_true", help="publish and tag; without it, only print the plan")
    target = parser.add_mutually_exclusive_group().add_argument
    target("--repository", metavar="NAME", type=_filled, help="a section of ~/.pypirc (default: as for twine)")
    target("--repository-url", metavar="URL", type=_filled, help="the index's upload address")
    add("--index-url", metavar="URL", type=_filled, help="its address for pip (default: the upload address + simple/)")
    add("--new-project", action="store_true", help="for a first upload to an index that has no list of projects")
    add("--prebuilt", action="store_true", help="use the checked files in dist/ instead of building")
    add("--push-tags", action="store_true", help="tag what the index serves, and push the tags to origin")
    add("--accept-api-change", metavar="NAME", action="append", default=[], help="pass a reported change as harmless")
    add("--confirm-timeout", metavar="SECONDS", type=float, default=300, help="how long a file may take to show")
    add("--as-version", metavar="VERSION", type=version, help="for a version that comes from a tag: the one to release")
    add("--backport", action="store_true", help="allow a version below the newest published, as 1.4.1 after 2.0")
    add("--wheels", metavar="FOLDER", type=_path, help="add the wheels in this folder, which were built elsewhere")
    add("--no-local-wheel", action="store_true", help="with --wheels, do not publish the wheel that is built here")
    add_python_option(parser)

    known = parser.parse(arguments)
    if known.push_tags and not (known.upload or known.repository or known.repository_url):
        parser.error("--push-tags needs --upload, or a repository that has the release already")
    if known.prebuilt and (known.packages or known.wheels or known.as_version):
        parser.error("--prebuilt takes all of dist/. Give packages, --wheels and --as-version when you build it.")
    if known.no_local_wheel and not known.wheels:
        parser.error("--no-local-wheel needs --wheels")
    return Options(**vars(known))


def add_python_option(parser: Parser) -> None:
    parser.add_argument(
        "--python", metavar="PATH", type=_program, default=sys.executable, help="the Python to build and check with"
    )


def _filled(text: str) -> str:
    # Reject an empty value. Otherwise `--repository "$UNSET_VARIABLE"` would silently upload to the default index.
    if not text.strip():
        raise argparse.ArgumentTypeError("is empty")
    return text


def version(text: str) -> str:
    """Normalise a version. argparse puts this function's name into its message, as in "invalid version value"."""
    return str(Version(text))


def _path(text: str) -> Path:
    return Path(_filled(text)).absolute()


def _program(text: str) -> str:
    return os.path.abspath(text) if os.path.dirname(_filled(text)) else text
