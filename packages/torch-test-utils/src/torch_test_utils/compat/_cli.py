"""The command line of torch-compat."""

from __future__ import annotations

import argparse
import io
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from .. import __long_version__
from ..gates._specifier import Release, Specifier
from ..gates._text import counted
from . import _audit
from ._bisect import Bisection
from ._children import Stopped, stoppable
from ._environment import Recipe, find_uv
from ._errors import CommandError
from ._html import render_html
from ._inventory import collect_inventory, find_citations
from ._markdown import render_markdown
from ._matrix import build_matrix, load_runs

_INDEX_OPTIONS = ("--index-url", "--extra-index-url", "--find-links")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    cut = words.index("--") if "--" in words else len(words)
    options = _parser().parse_args(words[:cut])
    options.pytest_arguments = words[cut + 1 :]
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a redirected stream on Windows lacks most characters
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        with stoppable():
            status: int = options.run(options)
            sys.stdout.flush()
            return status
    except CommandError as error:
        print(f"torch-compat: error: {error}", file=sys.stderr)
        return 2
    except Stopped as stop:
        print("\ntorch-compat: interrupted", file=sys.stderr)
        return 128 + stop.number
    except BrokenPipeError:  # as under `| head`; Python would try to flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="torch-compat", description="Track a test suite across PyTorch releases.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__long_version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, summary: str, epilog: str) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        return commands.add_parser(name, help=summary, description=description, epilog=epilog, allow_abbrev=False)

    to_pytest = "Arguments after -- go to pytest. "
    summary = "list the gates, and flag those that no supported torch can hit and entries that nothing uses"
    _gates_arguments(command("gates", summary, f"{to_pytest}Exit status: 0 no findings, 1 findings, 2 error."))
    summary = "merge the results of many runs into a matrix of tests by torch version"
    _report_arguments(command("report", summary, "Write the results with pytest --torch-results=FILE."))
    summary = "find the torch release at which a test starts or stops failing"
    statuses = "Exit status: 0 found, 1 both ends agree, 2 error, 3 found, but not exactly."
    _bisect_arguments(command("bisect", summary, to_pytest + statuses))
    return parser


def _gates_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_gates)
    add = parser.add_argument
    add("paths", nargs="*", metavar="PATH", help="the tests (default: all that pytest finds)")
    add(
        "--supported",
        type=_specifier,
        metavar="SPEC",
        help='the torch versions of the project, such as ">=2.3,<=2.16" (default: the dependency in ./pyproject.toml)',
    )
    add(
        "--source",
        action="append",
        default=[],
        type=Path,
        metavar="PATH",
        help="check the issues that workarounds in this file or folder cite; may be repeated",
    )


def _gates(options: argparse.Namespace) -> int:
    supported = options.supported or _audit.declared_support(Path("pyproject.toml"))
    inventory = collect_inventory([*options.paths, *options.pytest_arguments])
    citations = find_citations(options.source, inventory.registry)
    findings = _audit.findings(inventory, citations, supported)
    for line in _audit.listing(inventory, citations):
        print(line)
    for module in inventory.skipped_modules:
        print(f"Note: {module} was skipped while it was imported, so its gates were not seen.")
    if supported is None:
        print("Note: give --supported to find the gates that no supported torch can hit.")
    tests = counted(len({test for tests in inventory.tests.values() for test in tests}), "test")
    against = f", against torch {supported}" if supported else ""
    verdict = f"{counted(len(findings), 'finding')}:" if findings else "no findings."
    print(f"{counted(len(inventory.tests), 'gate')} on {tests}{against}: {verdict}")
    for finding in findings:
        print(finding)
    return 1 if findings else 0


def _report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_report)
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="PATH", help="a results file, or a folder to search for *.json")
    add("--markdown", metavar="FILE", help="write Markdown here; - is standard output, the default without --html")
    add("--html", metavar="FILE", help="write a self-contained page here")
    add("--check", action="store_true", help="exit with status 1 if any run failed or did not finish")


def _report(options: argparse.Namespace) -> int:
    matrix = build_matrix(load_runs([*options.paths, *map(Path, options.pytest_arguments)]))
    markdown = options.markdown or (None if options.html else "-")
    for target, render in ((options.html, render_html), (markdown, render_markdown)):
        if target == "-":
            print(render(matrix), end="")
        elif target:
            _write(Path(target), render(matrix))
    return 1 if options.check and not matrix.clean else 0


def _write(path: Path, text: str) -> None:
    if path.suffix == ".json":  # `--html results/*.json` would overwrite the first of them
        raise CommandError(f"{path} looks like a results file; name the report *.md or *.html")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error


def _bisect_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_bisect)
    add = parser.add_argument
    add("test", metavar="TEST_ID", help="a pytest id, such as tests/test_model.py::test_step")
    add(
        "--between",
        nargs=2,
        type=_release,
        required=True,
        metavar=("OLD", "NEW"),
        help="the ends of the range: 2.7.0 is that release, 2.7 the last patch of that minor",
    )
    add(
        "--with",
        dest="extras",
        action="append",
        default=[],
        metavar="REQUIREMENT",
        help="install this too, such as numpy, or . for the project; may be repeated",
    )
    add("-r", "--requirements", action="append", default=[], metavar="FILE", help="install these too; may be repeated")
    add("--issue", help="the issue for the gate to name (default: that of the test's present gate)")
    add("--timeout", type=_seconds, default=600, metavar="SECONDS", help="call a longer run a hang (default: 600)")
    add = parser.add_argument_group("installing").add_argument
    add("--python", default=sys.executable, help="the interpreter of the environments (default: this one)")
    add("--installer", choices=("uv", "pip"), help="default: uv if it is found")
    add("--cache-dir", metavar="FOLDER", help="keep downloads here (default: UV_CACHE_DIR or PIP_CACHE_DIR, else none)")
    for option in _INDEX_OPTIONS:
        add(option, action="append", default=[], metavar="URL", help="as for pip and uv")
    add("--no-index", action="store_true", help="as for pip and uv")


def _bisect(options: argparse.Namespace) -> int:
    first, last = sorted(options.between, key=lambda release: (*release, sys.maxsize))
    if first == last:
        raise CommandError("--between needs two different versions")
    uv = None if options.installer == "pip" else find_uv()
    if options.installer == "uv" and uv is None:
        raise CommandError("uv was not found; install it, or use --installer pip")
    arguments = list(options.extras)
    for file in options.requirements:
        if not Path(file).is_file():
            raise CommandError(f"--requirements: there is no file {file}")
        arguments += ["-r", file]
    for option in _INDEX_OPTIONS:
        arguments += [f"{option}={value}" for value in getattr(options, option[2:].replace("-", "_"))]
    arguments += ["--no-index"] * options.no_index
    recipe = Recipe(options.python, uv, tuple(arguments), options.cache_dir)
    return Bisection(options.test, recipe, options.pytest_arguments, options.timeout, options.issue).run(first, last)


def _specifier(text: str) -> Specifier:
    try:
        specifier = Specifier.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    if specifier.is_empty():
        raise argparse.ArgumentTypeError(f"no version matches {text!r}")
    return specifier


def _release(text: str) -> Release:
    if not re.fullmatch(r"[0-9]+\.[0-9]+(\.[0-9]+)?", text):
        raise argparse.ArgumentTypeError(f"expected a release such as 2.7 or 2.7.1, got {text!r}")
    return tuple(map(int, text.split(".")))


def _seconds(text: str) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text) or float(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, got {text!r}")
    return float(text)
