"""The command-line options and the entry point of ``torch-compat gates``."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..._common.project import read_project
from ..._common.support import supported_torch
from ..._common.text import counted, printable
from ..._common.versions import Ranges, Specifier
from .findings import declared_support, findings, listing
from .inventory import collect_inventory, find_citations
from .usage import Usage

EPILOG = "Arguments after -- go to pytest. Exit status: 0 no findings, 1 findings, 2 error."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="*", metavar="PATH", help="the tests (default: all that pytest finds)")
    add(
        "--supported",
        type=_specifier,
        metavar="SPEC",
        help='the torch versions of the project, such as ">=2.3,<=2.16" (default: what its dependencies allow)',
    )
    add(
        "--source",
        action="append",
        default=[],
        type=Path,
        metavar="PATH",
        help="check the issues that workarounds in this file or folder cite; may be repeated",
    )


def run(options: argparse.Namespace) -> int:
    supported = options.supported or declared_support(Path.cwd())
    inventory = collect_inventory([*options.paths, *options.pytest_arguments])
    citations = find_citations(options.source, inventory.registry)
    usage = Usage(inventory)
    found = findings(usage, citations, supported)
    for line in listing(inventory, citations):
        print(printable(line))
    for module in inventory.skipped_modules:
        print(f"Note: {module} was skipped while it was imported, so its gates were not seen.")
    for gate in filter(usage.is_out_of_sight, inventory.registry.gates):
        print(printable(f"Note: {gate.name} is on none of the collected tests, but may be on some that were left out."))
    if supported is None:
        print("Note: give --supported to find the gates that no supported torch can hit.")
    elif options.supported is None:
        print(printable(f"Note: the project supports {supported_torch(read_project(Path.cwd()))}."))
    tests = counted(len({test for tests in inventory.tests.values() for test in tests}), "test")
    against = f", against torch {supported}" if supported else ""
    verdict = f"{counted(len(found), 'finding')}:" if found else "no findings."
    print(f"{counted(len(inventory.tests), 'gate')} on {tests}{against}: {verdict}")
    for finding in found:
        print(printable(finding))
    return 1 if found else 0


def _specifier(text: str) -> Ranges:
    try:
        specifier = Specifier.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    if specifier.is_empty():
        raise argparse.ArgumentTypeError(f"no version matches {text!r}")
    return Ranges((specifier,))
