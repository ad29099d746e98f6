"""The report as Markdown, short enough for a docs page or a job summary."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from ..._common.text import counted, listed, printable
from ..._core.results import BAD_OUTCOMES, GateRecord
from . import wording
from .matrix import SYMBOLS, WORDS, Matrix, Row, outcomes_in
from .runs import name_of, version_of

_ROW_LIMIT = 150
_GROUP_LIMIT = 25
# Matches the characters that must be escaped in Markdown. To keep the text readable, two harmless cases are left alone:
# the < in a comparison such as <=2.4, and an underscore inside a word.
_MARKUP = re.compile(r"[\\`*\[\]|~$@&]|<(?![=0-9])|(?<![^\W_])_|_(?![^\W_])")


def render_markdown(matrix: Matrix) -> str:
    lines = [f"# {wording.TITLE}", "", f"**{wording.verdict(matrix)}** {_text(wording.extent(matrix))}", ""]
    if problems := wording.problems(matrix):
        lines += [*(f"- {_text(problem)}" for problem in problems), ""]
    lines += ["## Runs", "", *_runs(matrix), "", *_failures(matrix), *_warnings(matrix)]
    lines += ["## Tests that are gated, fail or differ", "", *_tests(matrix)]
    return "\n".join(lines) + "\n"


def _runs(matrix: Matrix) -> Iterator[str]:
    yield _line(wording.RUN_HEADINGS)
    yield _line("--:" if heading in wording.TOTALS else "---" for heading in wording.RUN_HEADINGS)
    for run in matrix.runs:
        *cells, verdict = map(_text, wording.run_cells(run))
        yield _line([*cells, verdict if run.clean else f"**{verdict}**"])


def _failures(matrix: Matrix) -> Iterator[str]:
    if not matrix.failures:
        return
    yield from ["## Failures by cause", "", f"{wording.failure_count(matrix)}.", ""]
    for group in matrix.failures[:_GROUP_LIMIT]:
        yield f"- {_code(wording.cause(group))}"
        yield f"  - {_text(wording.reach(group, matrix))}"
        yield f"  - {listed(map(_code, group.tests), 3)}"
    yield from _rest(len(matrix.failures) - _GROUP_LIMIT, "more cause")
    yield ""


def _warnings(matrix: Matrix) -> Iterator[str]:
    rows = [(version, warning) for version, warnings in matrix.warnings.items() for warning in warnings]
    if not rows:
        return
    yield from ["## New warnings", "", _line(["New in", "Caused by", "Warning"]), _line(["---"] * 3)]
    for version, warning in rows[-_GROUP_LIMIT:]:  # Keep the last rows: the newest versions matter most.
        places = listed(map(_code, wording.places(warning)), 3)
        yield _line([_text(version), places, _text(wording.warning_text(warning))])
    yield from _rest(len(rows) - _GROUP_LIMIT, "more warning")
    yield ""


def _rest(count: int, noun: str) -> list[str]:
    return ["", f"The HTML report has {counted(count, noun)}."] if count > 0 else []


def _tests(matrix: Matrix) -> Iterator[str]:
    rows = [row for row in matrix.rows if row.notable]
    if not rows and not matrix.empty_runs:
        yield "None."
        return
    shown = rows[:_ROW_LIMIT]
    filled = {*map(version_of, matrix.empty_runs), *(version for row in shown for version in row.cells)}
    versions = [version for version in matrix.versions if version in filled]
    used = {outcome for row in shown for outcome in outcomes_in(row.results)}
    used |= {"not run"} if matrix.empty_runs else set()
    yield ", ".join(f"{_symbol(outcome)} {WORDS[outcome]}" for outcome in SYMBOLS if outcome in used) + "."
    yield ""
    yield _line(["Test", *map(_text, versions), "Notes"])
    yield _line(["---", *[":-:"] * len(versions), "---"])
    for run in matrix.empty_runs:
        cells = [_symbol("not run") if version == version_of(run) else "" for version in versions]
        yield _line([f"All tests on {_text(name_of(run))}", *cells, _text(wording.why_empty(run))])
    for row in shown:
        cells = [" ".join(map(_symbol, matrix.outcomes(row, version))) for version in versions]
        yield _line([_code(wording.test_name(row)) + wording.case_count(row), *cells, "; ".join(_notes(row))])
    yield from _rest(len(rows) - len(shown), "more row")


def _notes(row: Row) -> Iterator[str]:
    yield from map(_gate, row.gates)
    yield from map(_text, row.differences)
    if reason := wording.skip_reason(row):
        yield _text(reason)
    if failure := wording.first_failure(row):
        yield _code(failure)


def _gate(gate: GateRecord) -> str:
    issue, link = _text(gate.issue or ""), wording.link_of(gate)
    label = ", ".join(filter(None, [f"[{issue}]({link})" if link and issue else issue, _text(gate.scope)]))
    return f"{label}: {_text(gate.reason)}" if gate.reason else label


def _symbol(outcome: str) -> str:
    return f"**{SYMBOLS[outcome]}**" if outcome in BAD_OUTCOMES else SYMBOLS[outcome]


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _text(text: str) -> str:
    """Escape ``text`` so that Markdown shows it literally, and so that it stays within one table cell."""
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", printable(" ".join(text.split())))


def _code(text: str) -> str:
    # Markdown renderers disagree on what these characters mean between backticks in a table, so use HTML for them.
    if not text.strip() or not text.isprintable() or re.search(r"[`|<>\\]", text):
        return f"<code>{_text(text)}</code>"
    return f"`{text}`"
