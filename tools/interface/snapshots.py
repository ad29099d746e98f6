"""Reads and writes the snapshots in interface/, and compares today's code with them.

A snapshot lists the commands, options, markers and other items that users have been promised, one item per line.
"""

import json
import sys
from collections.abc import Collection
from pathlib import Path

from tools.commands import run
from tools.errors import ToolError

FORMAT_LINE = "format 1"
NOX = "nox"
"""The name of the snapshot that lists the nox sessions. Every other snapshot is named after its package."""

_PROBE = Path(__file__).with_name("probe.py")


def snapshot_path(name: str) -> str:
    return f"interface/{name}.txt"


def parse(text: str, name: str) -> set[str]:
    """Return the items in `text`, the contents of the snapshot `name`. Pass "" for a snapshot that does not exist."""
    lines = [line.strip() for line in text.removeprefix("\ufeff").splitlines()]
    items = [line for line in lines if line and not line.startswith("#")]
    if items and items[0] != FORMAT_LINE:
        raise ToolError(
            f"{snapshot_path(name)} must begin with `{FORMAT_LINE}`, not `{items[0]}`. Restore it from git."
        )
    return set(items[1:])


def render(items: Collection[str]) -> str:
    heading = "# Promised to users. `nox -s interface` adds to this file, and a release refuses to lose a line of it."
    return "\n".join([heading, FORMAT_LINE, *sorted(items), ""])


def package_items(name: str, python: str | Path) -> set[str]:
    """Return the commands and pytest plugins of the package `name`, as installed for the interpreter `python`."""
    failure = f"Reading the commands and pytest plugins of {name} failed."
    return _lines(run([python, _PROBE, name], failure=failure))


def nox_items(root: Path, python_with_nox: str | Path) -> set[str]:
    """Return the sessions of the noxfile in `root`, and the options of `nox -s release`."""
    listing = [python_with_nox, "-m", "nox", "--list", "--json", "--keywords", "not nothing"]
    sessions = json.loads(run(listing, failure="Listing the nox sessions failed.", cwd=root))
    release = {item.replace("sure-release", "nox -s release") for item in package_items("sure-release", sys.executable)}
    return {f"nox session {each['session']}" for each in sessions} | release


def refuse_removals(name: str, promised: Collection[str], found: Collection[str], accepted: Collection[str]) -> None:
    if lost := sorted(item for item in promised if item not in found and item not in accepted):
        raise ToolError(
            "\n  ".join([f"HEAD lacks what {snapshot_path(name)} has promised:", *lost])
            + "\nRestore it. To drop it all the same, delete its line and give that line to --accept-api-change."
        )


def _lines(output: str) -> set[str]:
    return set(filter(None, output.splitlines()))
