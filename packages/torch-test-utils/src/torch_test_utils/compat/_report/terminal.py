"""The report as a short summary for a terminal."""

from __future__ import annotations

from collections.abc import Iterator

from ..._common.text import counted, listed, printable
from . import wording
from .matrix import Matrix

_CAUSES_LISTED = 10
_WARNINGS_LISTED = 3


def render_summary(matrix: Matrix) -> str:
    lines = [*_failures(matrix), *_warnings(matrix), *wording.problems(matrix), wording.verdict(matrix)]
    return "".join(f"{printable(line)}\n" for line in lines)


def _failures(matrix: Matrix) -> Iterator[str]:
    if not matrix.failures:
        return
    yield f"{wording.failure_count(matrix)}:"
    for group in matrix.failures[:_CAUSES_LISTED]:
        yield f"  {wording.cause(group)}"
        yield f"    {wording.reach(group, matrix)}"
        yield f"    {listed(group.tests, 1)}"
    if rest := matrix.failures[_CAUSES_LISTED:]:
        yield f"  The page has {counted(len(rest), 'more cause')}."
    yield ""


def _warnings(matrix: Matrix) -> Iterator[str]:
    for version, warnings in matrix.warnings.items():
        yield f"{counted(len(warnings), 'new warning')} on torch {version}:"
        for warning in warnings[:_WARNINGS_LISTED]:
            yield f"  {wording.warning_text(warning)}"
            yield f"    {listed(wording.places(warning), 2)}"
        if rest := warnings[_WARNINGS_LISTED:]:
            yield f"  The page has {len(rest):,} more."
        yield ""
