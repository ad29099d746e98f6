"""The command-line options of every command that makes environments."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from .._errors import CommandError
from .pip_settings import index_arguments, pip_settings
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
    add("--installer", choices=("uv", "pip"), help="whose settings say where packages come from (default: uv)")
    add("--cache-dir", metavar="FOLDER", help="keep downloads here (default: UV_CACHE_DIR, else none)")
    for option in _INDEX_OPTIONS:
        add(option, action="append", default=[], metavar="URL", help="as for pip and uv")
    add("--no-index", action="store_true", help="as for pip and uv")


def installer_of(options: argparse.Namespace) -> Installer:
    uv = find_uv()
    if uv is None:
        raise CommandError("uv was not found, though torch-test-utils depends on it; add it with `pip install uv`")
    addresses = [(name, value) for name in _INDEX_OPTIONS for value in getattr(options, name[2:].replace("-", "_"))]
    index = [f"{name}={value if '://' in value else os.path.abspath(value)}" for name, value in addresses]
    index += ["--no-index"] * options.no_index
    has_named_index, variables = bool(index), {}
    cache = options.cache_dir
    if options.installer == "pip":
        settings = pip_settings()
        index = list(dict.fromkeys(index + index_arguments(settings, bool(options.index_url))))
        variables["UV_INDEX_STRATEGY"] = "unsafe-best-match"  # Like pip, pick the best version from all the indexes.
        variables |= {"SSL_CERT_FILE": settings["cert"]} if settings.get("cert") else {}
        if not cache and os.environ.get("PIP_CACHE_DIR"):
            cache = os.path.join(os.environ["PIP_CACHE_DIR"], "uv")
    # The user chose an index. Unset UV_TORCH_BACKEND, which would make uv take torch from PyTorch's index regardless.
    if index:
        variables["UV_TORCH_BACKEND"] = ""
    return Installer(uv, tuple(index), cache, variables, has_named_index)


def requirement_files(options: argparse.Namespace) -> list[str]:
    for file in options.requirements:
        if not Path(file).is_file():
            raise CommandError(f"--requirements: there is no file {file}")
    return list(options.requirements)
