"""The command-line options and the entry point of ``torch-compat report``."""

from __future__ import annotations

import argparse
from pathlib import Path

from .html import render_html
from .markdown import render_markdown
from .matrix import build_matrix
from .output import check_page, write_report
from .runs import load_runs

EPILOG = (
    "`torch-compat run` and `pytest --torch-results=FILE` write the results. "
    "Exit status: 0 done, 1 some run is not clean (only with --check), 2 error."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="PATH", help="a results file, or a folder to search for *.json")
    add("--markdown", metavar="FILE", help="write Markdown here; - is standard output, the default without --html")
    add("--html", metavar="FILE", help="write a self-contained page here")
    add("--check", action="store_true", help="exit with status 1 if any run failed or did not finish")


def run(options: argparse.Namespace) -> int:
    matrix = build_matrix(load_runs([*options.paths, *map(Path, options.pytest_arguments)]))
    markdown = options.markdown or (None if options.html else "-")
    for target in (options.html, markdown):
        if target and target != "-":
            check_page(Path(target))
    for target, render in ((options.html, render_html), (markdown, render_markdown)):
        if target == "-":
            print(render(matrix), end="")
        elif target:
            write_report(Path(target), render(matrix))
    return 1 if options.check and not matrix.clean else 0
