"""Adds new commands, options and markers to the snapshots in interface/. With --check, fails instead of adding them."""

import argparse
import sys

from tools.errors import ToolError
from tools.interface.snapshots import NOX, nox_items, package_items, parse, refuse_removals, render, snapshot_path
from tools.workspace import ROOT, find_packages


def main(check: bool) -> None:
    today = {package.name: package_items(package.name, sys.executable) for package in find_packages()}
    today[NOX] = nox_items(ROOT, sys.executable)
    for name, found in today.items():
        path = ROOT / snapshot_path(name)
        promised = parse(path.read_text(encoding="utf-8") if path.exists() else "", name)
        refuse_removals(name, promised, found, accepted=())
        if new := sorted(found - promised):
            if check:
                raise ToolError("\n  ".join([f"Run `nox -s interface` to add these to {snapshot_path(name)}:", *new]))
            path.parent.mkdir(exist_ok=True)
            path.write_text(render(found), encoding="utf-8", newline="\n")
            print(f"Added to {snapshot_path(name)}:", *new, sep="\n  ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="nox -s interface --", description=__doc__)
    parser.add_argument("--check", action="store_true")
    try:
        main(parser.parse_args().check)
    except ToolError as error:
        sys.exit(f"error: {error}")
