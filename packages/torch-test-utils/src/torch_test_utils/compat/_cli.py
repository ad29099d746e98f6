"""The command-line entry point of torch-compat.

Each subcommand is a folder whose ``command.py`` defines ``EPILOG``, ``add_arguments(parser)`` and ``run(options)``.
Only the chosen subcommand is imported, which keeps start-up fast.
"""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from .. import __long_version__
from .._common.errors import ProjectError
from .._common.secrets import without_secrets
from ._cleanup import Stopped, stoppable
from ._command import say
from ._errors import CommandError

# Maps each subcommand to the folder that implements it and its one-line help text.
_COMMANDS = {
    "run": ("_run", "run the tests on each torch release, in an environment of its own"),
    "suggest": ("_suggest", "turn the failures in results files into registry entries, and narrow stale gates"),
    "matrix": ("_cells", "print the cells of the matrix as JSON, for nox or a CI system"),
    "init": ("_init", "write a CI workflow that runs the matrix"),
    "gates": ("_audit", "list the gates, and flag those that no supported torch can hit and entries that nothing uses"),
    "report": ("_report", "merge the results of many runs into a matrix of tests by torch version"),
    "bisect": ("_bisect", "find the torch release at which a test starts or stops failing"),
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    cut = words.index("--") if "--" in words else len(words)
    options = _parser(words[0] if words else None).parse_args(words[:cut])
    options.pytest_arguments = words[cut + 1 :]
    for stream in (sys.stdout, sys.stderr):
        # On Windows, redirected output uses a legacy code page that cannot encode most characters.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        with stoppable():
            status: int = options.run(options)
            sys.stdout.flush()
            return status
    except (CommandError, ProjectError) as error:
        say(f"torch-compat: error: {error}")
        return 2
    except Stopped as stop:
        print("\ntorch-compat: interrupted", file=sys.stderr)
        return 128 + stop.number
    # The reader closed the pipe, as `| head` does. Point stdout at devnull, or Python's flush at exit would fail too.
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(without_secrets(message))


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = _Parser(prog="torch-compat", description="Track a test suite across PyTorch releases.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__long_version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    for name, (folder, summary) in _COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        subparser = commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
        if name == chosen:
            command = importlib.import_module(f"{__package__}.{folder}.command")
            subparser.epilog = command.EPILOG
            subparser.set_defaults(run=command.run)
            command.add_arguments(subparser)
    return parser
