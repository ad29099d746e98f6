"""The functions through which other subcommands print a summary of results or write a report file."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from ..._common.files import write_atomically
from ..._core.results import Run, is_replaceable
from .._errors import CommandError
from .html import render_html
from .matrix import build_matrix
from .terminal import render_summary


def summary(runs: Iterable[Run]) -> str:
    return render_summary(build_matrix(runs))


def write_page(runs: Iterable[Run], path: Path) -> None:
    write_report(path, render_html(build_matrix(runs)))


def check_page(path: Path) -> None:
    """Raise an error if writing the report to ``path`` would overwrite a file that is not a report."""
    # The shell expands `--html results/*.json`, which would make the first results file the output.
    if path.suffix == ".json":
        raise CommandError(f"{path} looks like a results file; name the page *.md or *.html")
    is_stream = path.exists() and not (path.is_file() or path.is_dir())
    if not (is_stream or is_replaceable(path)):
        raise CommandError(f"{path} exists and is not a page that torch-compat wrote; name another file, or remove it")


def write_report(path: Path, text: str) -> None:
    check_page(path)
    try:
        if path.exists() and not path.is_file():  # A special file such as /dev/stdout cannot be replaced by a rename.
            path.write_text(text, encoding="utf-8", errors="backslashreplace")
        else:
            write_atomically(path, text)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error
