"""Rewrites common/wheels.py from the list of torch's files on a package index."""

from __future__ import annotations

import argparse
import json
import re
import sys
import urllib.request
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from common.files import write_atomically
from common.releases import OLDEST_TORCH, platform_name
from common.versions import Release

TABLE = Path(__file__).resolve().parents[1] / "common" / "wheels.py"
_PLATFORM_TAG = re.compile(r"(?:many)?(linux|macos|win).*_(x86_64|amd64|aarch64|arm64)")
_HEADING = '''"""The last patch of each torch minor, and by platform the minors of Python 3 that it has wheels for.

`nox -s wheel-table` writes this file. Do not edit it.
"""

WHEELS: dict[tuple[int, ...], dict[str, tuple[int, ...]]] = {
'''


def table_text(filenames: Iterable[str]) -> str:
    """Return the source of common/wheels.py for torch's `filenames`. Raise ValueError if none is a usable wheel."""
    found: defaultdict[Release, defaultdict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for filename in filenames:
        try:
            _, version, _, tags = parse_wheel_filename(filename)
        except InvalidWheelFilename:
            continue
        for tag in tags if version.release >= OLDEST_TORCH and not version.is_prerelease else ():
            platform, python = _PLATFORM_TAG.fullmatch(tag.platform), re.fullmatch(r"cp3([0-9]+)", tag.interpreter)
            if platform and python and not tag.abi.endswith("t"):  # skip wheels for free-threaded Python
                name = platform_name({"win": "win32"}.get(platform[1], platform[1]), platform[2])
                found[version.release][name].add(int(python[1]))
    if not found:
        raise ValueError("it lists no wheel of torch")
    lines = []
    for release in {release[:2]: release for release in sorted(found)}.values():
        rows = [f'        "{name}": {tuple(sorted(row))},\n' for name, row in sorted(found[release].items())]
        lines += [f"    {release}: {{\n", *rows, "    },\n"]
    return _HEADING + "".join(lines) + "}\n"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--index-url", default="https://pypi.org/simple", help="an index with the JSON API of PEP 691")
    parser.add_argument("--output", type=Path, default=TABLE)
    options = parser.parse_args(argv)
    address = f"{options.index_url.rstrip('/')}/torch/"
    try:
        request = urllib.request.Request(address, headers={"Accept": "application/vnd.pypi.simple.v1+json"})
        with urllib.request.urlopen(request, timeout=60) as response:
            files = json.load(response)["files"]
        text = table_text(file["filename"] for file in files if not file.get("yanked"))
    except (OSError, ValueError, KeyError) as error:
        print(f"error: cannot use the index's page for torch: {error}; check --index-url", file=sys.stderr)
        return 2
    write_atomically(options.output, text)
    print(f"Wrote {options.output}. A new minor or patch also needs `nox -s api-database`.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
