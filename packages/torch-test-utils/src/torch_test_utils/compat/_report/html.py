"""The report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from html import escape
from importlib import resources

from ..._common.text import counted, listed
from ..._core.results import GateRecord
from . import wording
from .matrix import SYMBOLS, WORDS, Matrix, Row
from .runs import name_of, version_of

_ITEMS_LISTED = 6
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render_html(matrix: Matrix) -> str:
    style = resources.files(__package__).joinpath("report.css").read_text(encoding="utf-8")
    notable = [row for row in matrix.rows if row.notable]
    parts = [
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"<title>{wording.TITLE}</title>\n<style>\n{style}</style>\n</head>\n<body>\n<h1>{wording.TITLE}</h1>",
        f'<p class="verdict {"good" if matrix.clean else "bad"}"><strong>{wording.verdict(matrix)}</strong>',
        f"{escape(wording.extent(matrix))}</p>",
        *(f'<p class="problem">{escape(problem)}</p>' for problem in wording.problems(matrix)),
        *_failures(matrix),
        *_warnings(matrix),
        "<h2>Tests that are gated, fail or differ</h2>",
        *(_matrix(matrix, notable) if notable or matrix.empty_runs else ["<p>None.</p>"]),
        *_changes(matrix, notable),
        "<h2>Runs</h2>",
        *_runs(matrix),
        *_other_tests(matrix),
        "</body>\n</html>\n",
    ]
    return "\n".join(parts)


def _failures(matrix: Matrix) -> Iterator[str]:
    if not matrix.failures:
        return
    yield f"<h2>Failures by cause</h2>\n<p>{wording.failure_count(matrix)}.</p>"
    for group in matrix.failures:
        yield f'<details class="group"><summary><code>{escape(wording.cause(group))}</code>'
        yield f'<span class="note">{escape(wording.reach(group, matrix))}</span></summary>'
        yield f"<pre>{escape(group.example.message)}</pre>{_list(_codes(group.tests))}</details>"


def _warnings(matrix: Matrix) -> Iterator[str]:
    if not matrix.warnings:
        return
    yield '<h2>New warnings</h2>\n<dl class="changes">'
    for version, warnings in matrix.warnings.items():
        yield f"<dt>{escape(version)}</dt><dd>"
        for warning in warnings:
            places = wording.places(warning)
            yield f'<details class="group"><summary><code>{escape(wording.warning_text(warning))}</code>'
            yield f'<span class="note">{escape(listed(places, 3))}</span></summary>'
            yield f"<pre>{escape(warning.message)}</pre>{_list(_codes(places)) if len(places) > 3 else ''}</details>"
        yield "</dd>"
    yield "</dl>"


def _codes(texts: Iterable[str]) -> list[str]:
    return [f"<code>{escape(text)}</code>" for text in texts]


def _list(items: list[str]) -> str:
    """Return an HTML list of ``items``. Those after the first few are collapsed in a ``<details>`` element."""
    first, rest = (
        "".join(f"<li>{item}</li>" for item in part) for part in (items[:_ITEMS_LISTED], items[_ITEMS_LISTED:])
    )
    more = f"<details><summary>{len(items) - _ITEMS_LISTED:,} more</summary><ul>{rest}</ul></details>" if rest else ""
    return f"<ul>{first}</ul>{more}"


def _matrix(matrix: Matrix, rows: list[Row]) -> Iterator[str]:
    yield '<p class="legend">'
    for outcome, symbol in SYMBOLS.items():
        yield f'<span><b class="{_style(outcome)}">{symbol}</b> {WORDS[outcome]}</span>'
    yield '<span><b class="changed"></b> differs from the version before</span></p>'
    yield from _table_head(matrix, rows)
    for run in matrix.empty_runs:
        note = f'<div class="note">{escape(wording.why_empty(run))}</div>'
        cells = (_cell(version, ("not run",) * (version == version_of(run))) for version in matrix.versions)
        yield f'<tr><th scope="row">All tests on {escape(name_of(run))}{note}</th>{"".join(cells)}</tr>'
    for number, row in enumerate(rows):
        yield f'<tr id="t{number}"><th scope="row"><details><summary>{_name(row)}</summary>{_details(row)}</details>'
        notes = [*map(_gate, row.gates), *map(escape, row.differences), escape(wording.skip_reason(row))]
        notes.append(escape(wording.first_failure(row)))
        yield f'<div class="note">{"; ".join(filter(None, notes))}</div></th>{_cells(matrix, row)}</tr>'
    yield "</tbody></table>"


def _table_head(matrix: Matrix, rows: list[Row]) -> Iterator[str]:
    yield '<table class="matrix"><thead><tr><th scope="col">Test</th>'
    for version in matrix.versions:
        changed = sum(1 + len(row.alike) for row in rows if version in row.changes)
        badge = f'<small title="{counted(changed, "test")} changed here">{changed} Δ</small>' if changed else ""
        label = escape(version).replace(".dev", "<br>.dev")
        yield f'<th scope="col"><span>{label}</span>{badge or "<small></small>"}</th>'
    yield "</tr></thead><tbody>"


def _name(row: Row) -> str:
    module, separator, test = wording.test_name(row).partition("::")
    name = f"<i>{escape(module)}::</i><wbr>{escape(test)}" if separator else escape(module)
    return f"<code>{name}</code>{wording.case_count(row)}"


def _cells(matrix: Matrix, row: Row) -> str:
    return "".join(_cell(version, matrix.outcomes(row, version), version in row.changes) for version in matrix.versions)


@functools.lru_cache(maxsize=1024)
def _cell(version: str, outcomes: tuple[str, ...], is_change: bool = False) -> str:
    classes = " ".join([*map(_style, outcomes[:1]), *["changed"] * is_change])
    hint = f"{version}: {', '.join(WORDS[outcome] for outcome in outcomes) or 'no result'}"
    symbols = " ".join(SYMBOLS[outcome] for outcome in outcomes)
    return f'<td class="{classes}" title="{escape(hint)}">{symbols}</td>'


def _details(row: Row) -> str:
    runs = defaultdict(list)
    for run, result in row.results:
        if result.outcome != "passed":
            runs[result.outcome, result.message].append(name_of(run))
    parts = [f"<p>{escape(', '.join([row.test, *row.alike]))}</p>"] if row.alike else []
    for (outcome, message), names in runs.items():
        parts.append(f"<p><strong>{WORDS[outcome].capitalize()}</strong> on {escape('; '.join(names))}</p>")
        parts += [f"<pre>{escape(message)}</pre>"] if message else []
    return "".join(parts)


def _gate(gate: GateRecord) -> str:
    issue, link = escape(gate.issue or ""), wording.link_of(gate)
    issue = f'<a href="{escape(link)}">{issue}</a>' if link and issue else issue
    label = ", ".join(filter(None, [issue, escape(gate.scope)]))
    return f"{label}: {escape(gate.reason)}" if gate.reason else label


def _changes(matrix: Matrix, rows: list[Row]) -> Iterator[str]:
    if not any(row.changes for row in rows):
        return
    yield '<h2>What changed in each version</h2>\n<dl class="changes">'
    for version in matrix.versions:
        items = [
            f'<a href="#t{number}">{_name(row)}</a> {wording.change_text(row.changes[version])}'
            for number, row in enumerate(rows)
            if version in row.changes
        ]
        if items:
            yield f"<dt>{escape(version)}</dt><dd>{_list(items)}</dd>"
    yield "</dl>"


def _runs(matrix: Matrix) -> Iterator[str]:
    headings = "".join(f'<th scope="col">{heading}</th>' for heading in wording.RUN_HEADINGS)
    yield f'<table class="runs"><thead><tr>{headings}</tr></thead><tbody>'
    for run in matrix.runs:
        *cells, verdict = map(escape, wording.run_cells(run))
        style = "passed" if run.clean else "failed"
        yield f'<tr>{"".join(f"<td>{cell}</td>" for cell in cells)}<td class="{style}">{verdict}</td></tr>'
    yield "</tbody></table>"


def _other_tests(matrix: Matrix) -> Iterator[str]:
    rows = [row for row in matrix.rows if not row.notable]
    if not rows:
        return
    count = counted(sum(1 + len(row.alike) for row in rows), "test")
    yield f"<h2>The other tests</h2>\n<details><summary>{count} with the same outcome wherever they ran</summary>"
    yield from _table_head(matrix, rows)
    for row in rows:
        note = f'<div class="note">{escape(reason)}</div>' if (reason := wording.skip_reason(row)) else ""
        yield f'<tr><th scope="row">{_name(row)}{note}</th>{_cells(matrix, row)}</tr>'
    yield "</tbody></table></details>"


def _style(outcome: str) -> str:
    return outcome.replace(" ", "-")
