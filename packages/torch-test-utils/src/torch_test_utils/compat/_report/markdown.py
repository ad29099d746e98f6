"""The report as Markdown, short enough for a docs page or a job summary."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from ..._core.results import BAD_OUTCOMES, GateRecord
from ..._core.text import counted
from . import wording
from .matrix import SYMBOLS, WORDS, Matrix, Row, outcomes_in

_ROW_LIMIT = 150
# A comparison such as <=2.4 opens no tag, and an underscore inside a word is no emphasis.
_MARKUP = re.compile(r"[\\`*\[\]|~$@&]|<(?![=0-9])|(?<![^\W_])_|_(?![^\W_])")


def render_markdown(matrix: Matrix) -> str:
    lines = [f"# {wording.TITLE}", "", f"**{wording.verdict(matrix)}** {_text(wording.extent(matrix))}", ""]
    if problems := wording.problems(matrix):
        lines += [*(f"- {_text(problem)}" for problem in problems), ""]
    lines += ["## Runs", "", *_runs(matrix), "", "## Tests that are gated, fail or differ", "", *_tests(matrix)]
    return "\n".join(lines) + "\n"


def _runs(matrix: Matrix) -> Iterator[str]:
    yield _line(wording.RUN_HEADINGS)
    yield _line("--:" if heading in wording.TOTALS else "---" for heading in wording.RUN_HEADINGS)
    for run in matrix.runs:
        *cells, verdict = map(_text, wording.run_cells(run))
        yield _line([*cells, verdict if run.clean else f"**{verdict}**"])


def _tests(matrix: Matrix) -> Iterator[str]:
    rows = [row for row in matrix.rows if row.notable]
    if not rows:
        yield "None."
        return
    shown = rows[:_ROW_LIMIT]
    versions = [version for version in matrix.versions if any(version in row.cells for row in shown)]
    used = {outcome for row in shown for outcome in outcomes_in(row.results)}
    yield ", ".join(f"{_symbol(outcome)} {WORDS[outcome]}" for outcome in SYMBOLS if outcome in used) + "."
    yield ""
    yield _line(["Test", *map(_text, versions), "Notes"])
    yield _line(["---", *[":-:"] * len(versions), "---"])
    for row in shown:
        cells = [" ".join(map(_symbol, outcomes_in(row.cells.get(version, [])))) for version in versions]
        yield _line([_code(wording.test_name(row)) + wording.case_count(row), *cells, "; ".join(_notes(row))])
    if len(rows) > len(shown):
        yield ""
        yield f"The HTML report has {counted(len(rows) - len(shown), 'more row')}."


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
    """Keep text from becoming markup, or from ending its table cell."""
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", " ".join(text.split()))


def _code(text: str) -> str:
    # Renderers disagree on how these behave in a code span inside a table.
    if not text.strip() or re.search(r"[`|<>\\]|[^\S ]", text):
        return f"<code>{_text(text)}</code>"
    return f"`{text}`"
