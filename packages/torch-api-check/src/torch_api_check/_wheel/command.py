"""Runs the command ``torch-api wheel`` with its parsed arguments."""

import argparse
from collections.abc import Callable

from .._common.releases import patches_in
from .._common.versions import typed_range
from .._errors import CheckError
from .elf import UnreadableError
from .exports import Exports
from .report import as_json, as_text
from .verdict import judge


def run(options: argparse.Namespace, complain: Callable[[str], None]) -> int:
    try:
        torch = None if options.torch is None else typed_range(options.torch)
    except ValueError as error:
        raise CheckError(f"{error}.") from None
    if torch is not None and not patches_in(torch):
        raise CheckError(f"no known torch release matches --torch {options.torch}. Widen the range.")
    exports, verdicts, failures = Exports(), [], {}
    for path in dict.fromkeys(options.files):
        try:
            verdicts.append(verdict := judge(path, exports, torch, options.exclude))
            if verdict.is_beyond_database:
                failures[path] = (
                    "allows no known release of torch that is built for its Python. "
                    "Correct its requirement, or upgrade torch-api-check"
                )
        except UnreadableError as error:
            failures[path] = str(error)
    if options.format == "json":
        print(as_json(verdicts, failures))
    elif verdicts:
        print(as_text(verdicts))
    for path, cause in failures.items():
        complain(f"{path} {cause}.")
    return 2 if failures else max(verdict.exit_status for verdict in verdicts)
