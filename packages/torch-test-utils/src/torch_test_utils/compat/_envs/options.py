"""The command-line options of every command that makes environments."""

from __future__ import annotations

import argparse
from pathlib import Path

from .._errors import CommandError
from .venv import Installer, find_uv

_INDEX_OPTIONS = ("--index-url", "--extra-index-url", "--find-links")


def add_environment_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("installing").add_argument
    add(
        "--with",
        dest="extras",
        action="append",
        default=[],
        metavar="REQUIREMENT",
        help="install this too, such as numpy, or . for the project; may be repeated",
    )
    add("-r", "--requirements", action="append", default=[], metavar="FILE", help="install these too; may be repeated")
    add("--installer", choices=("uv", "pip"), help="default: uv if it is found")
    add("--cache-dir", metavar="FOLDER", help="keep downloads here (default: UV_CACHE_DIR or PIP_CACHE_DIR, else none)")
    for option in _INDEX_OPTIONS:
        add(option, action="append", default=[], metavar="URL", help="as for pip and uv")
    add("--no-index", action="store_true", help="as for pip and uv")


def installer_of(options: argparse.Namespace) -> Installer:
    uv = None if options.installer == "pip" else find_uv()
    if options.installer == "uv" and uv is None:
        raise CommandError("uv was not found; install it, or use --installer pip")
    index = [f"{name}={value}" for name in _INDEX_OPTIONS for value in getattr(options, name[2:].replace("-", "_"))]
    return Installer(uv, (*index, *["--no-index"] * options.no_index), options.cache_dir)


def requirement_files(options: argparse.Namespace) -> list[str]:
    for file in options.requirements:
        if not Path(file).is_file():
            raise CommandError(f"--requirements: there is no file {file}")
    return list(options.requirements)
