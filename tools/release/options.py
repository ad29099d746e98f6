"""The command line of `nox -s release`."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from tools.errors import ToolError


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


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # Not printed here, as argparse repeats the arguments and they may hold a password.
        raise ToolError(f"{message}\n{self.format_usage().rstrip()}")


def parse_options(arguments: Sequence[str]) -> Options:
    # No abbreviations: nothing but --upload itself may publish.
    parser = _Parser(prog="nox -s release --", description="Build, check and publish HEAD.", allow_abbrev=False)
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
    add(
        "--confirm-timeout",
        metavar="SECONDS",
        type=float,
        default=300,
        help="wait this long for the index to show a file",
    )

    known, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        # Only the flag is repeated, since its value might be a password.
        parser.error(
            f"unknown option {unknown[0].partition('=')[0]}. Credentials go in TWINE_* variables or ~/.pypirc."
        )
    if known.push_tags and not (known.upload or known.repository or known.repository_url):
        parser.error("--push-tags needs --upload, or a repository that has the release already")
    if known.prebuilt and known.packages:
        parser.error("--prebuilt takes all of dist/. Name the packages when you build it.")
    return Options(**vars(known))


def _filled(text: str) -> str:
    # An unset shell variable must not mean "the default index".
    if not text.strip():
        raise argparse.ArgumentTypeError("is empty")
    return text
