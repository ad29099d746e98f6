"""Formats a report as text, JSON, GitHub annotations or SARIF."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ._findings import ERROR_RULES, RULES, Finding, Place, Report, Unchecked
from ._source.files import repository_of

JSON_FORMAT = 1
_SARIF_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"
_MAX_LINE = 160
_MAX_NEEDS = 10
_FIX_OPTIONS = {"safe": "--fix", "unsafe": "--fix --unsafe-fixes"}
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Replace the control characters in `text`, which could move a terminal's cursor or start a new line."""
    return _CONTROL.sub(lambda match: " " if match[0] == "\t" else "\ufffd", text)


def shown(path: Path) -> str:
    """Return `path` for display: relative to the working directory if it is inside it, and otherwise unchanged."""
    here = Path(os.path.abspath(os.curdir))
    return (path.relative_to(here) if path.is_relative_to(here) else path).as_posix()


def _from_repository(path: Path) -> str:
    """Return `path` relative to the repository's root, as GitHub expects regardless of the working directory."""
    root = repository_of(Path(os.path.abspath(os.curdir)))
    root = root if root and path.is_relative_to(root) else repository_of(path.parent)
    return path.relative_to(root).as_posix() if root else shown(path)


def where(place: Place) -> str:
    parts = [shown(place.path), *([f"cell {place.cell}"] if place.cell else [])]
    return printable(":".join([*parts, *([str(place.line), str(place.column)] if place.line else [])]))


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _level(rule: str) -> str:
    return "error" if rule in ERROR_RULES else "note"


def _excerpt(place: Place) -> Iterator[str]:
    first = max(place.column - 1 - _MAX_LINE // 2, 0) if len(place.source) > _MAX_LINE else 0
    line = printable(place.source[first : first + _MAX_LINE])
    indent = place.column - 1 - first
    margin = " " * len(str(place.line))
    yield f"{margin}--> {where(place)}"
    yield f"{margin} |"
    yield f"{place.line} | {line}"
    yield f"{margin} | {' ' * indent}{'^' * max(min(place.end_column - place.column, len(line) - indent), 1)}"


def _how_to_fix(finding: Finding) -> str:
    because = f", because {printable(finding.risk)}" if finding.risk else ""
    return f"with {_FIX_OPTIONS[finding.fix]}{because}" if finding.fix else ""


def _why_unchecked(item: Unchecked) -> str:
    subject = f"`{item.name}` on {', '.join(item.versions)}: " if item.name else ""
    return f"{subject}{item.reason}"


def _unchecked_counts(report: Report) -> str:
    kinds = Counter("use" if item.name else "cell" if item.place.cell else "linked folder" for item in report.unchecked)
    return ", ".join(counted(count, kind) for kind, count in sorted(kinds.items(), reverse=True))


def _summary(report: Report, show_unchecked: bool) -> Iterator[str]:
    errors = sum(finding.is_error for finding in report.findings)
    if report.scope:
        yield printable(report.scope)
    folders = sum(map(os.path.isdir, report.failures))
    failures = [counted(n, kind) for n, kind in ((len(report.failures) - folders, "file"), (folders, "folder")) if n]
    unchecked = f" {' and '.join(failures)} could not be checked." if failures else ""
    notes = counted(len(report.findings) - errors, "note")
    yield f"Found {counted(errors, 'error')} and {notes} in {counted(report.files, 'file')}.{unchecked}"
    fixes = Counter(str(finding.fix) for finding in report.findings)
    if ways := [f"{fixes[kind]} with {options}" for kind, options in _FIX_OPTIONS.items() if fixes[kind]]:
        yield f"Can be fixed: {', and '.join(ways)}."
    if report.unchecked:
        yield f"Left unchecked: {_unchecked_counts(report)}." + (
            "" if show_unchecked else " --show-unchecked says why."
        )
    if not report.needs:
        yield f"Minimum torch: {report.minimum}, the oldest release in the database."
        return
    yield f"Minimum torch: {report.minimum}, for"
    places: dict[str, list[Place]] = {}
    for need in report.needs:
        places.setdefault(need.name, []).append(need.place)
    for name, (first, *others) in list(places.items())[:_MAX_NEEDS]:
        yield f"  {name} at {where(first)}" + (f" and {counted(len(others), 'other place')}" if others else "")
    if len(places) > _MAX_NEEDS:
        yield f"  and {counted(len(places) - _MAX_NEEDS, 'other name')}"


def as_text(report: Report, show_unchecked: bool) -> str:
    """Format a report for the terminal. Notes come first, so that the errors stay visible at the bottom."""
    groups: dict[tuple[str, ...], list[Finding]] = {}
    for finding in sorted(report.findings, key=lambda finding: finding.is_error):
        groups.setdefault((finding.rule, finding.message, finding.advice, _how_to_fix(finding)), []).append(finding)
    lines = []
    if show_unchecked and report.unchecked:
        lines += [
            *(f"unchecked: {where(item.place)}: {printable(_why_unchecked(item))}" for item in report.unchecked),
            "",
        ]
    for first, *repeats in groups.values():
        lines += [f"{_level(first.rule)}[{first.rule}]: {printable(first.message)}", *_excerpt(first.place)]
        lines += [f"  also {where(finding.place)}" for finding in repeats]
        lines += [f"help: {printable(first.advice)}", *([f"fix: {_how_to_fix(first)}"] if first.fix else []), ""]
    return "\n".join([*lines, *_summary(report, show_unchecked)])


def _place_fields(place: Place) -> dict[str, Any]:
    span = {"line": place.line, "column": place.column, "end_line": place.end[0], "end_column": place.end[1]}
    return {"path": shown(place.path)} | (span if place.line else {}) | ({"cell": place.cell} if place.cell else {})


def as_json(report: Report, show_unchecked: bool) -> str:
    findings = [
        _place_fields(f.place)
        | {"rule": f.rule, "name": f.name, "versions": f.versions, "message": f"{f.message}. {f.advice}"}
        | {"fix": f.fix}
        for f in report.findings
    ]
    unchecked = [
        _place_fields(item.place) | {"name": item.name, "versions": item.versions, "reason": item.reason}
        for item in report.unchecked
    ]
    unchecked += [
        {"path": shown(path), "name": "", "versions": [], "reason": why} for path, why in report.failures.items()
    ]
    document = {"format": JSON_FORMAT, "minimum": report.minimum, "findings": findings, "unchecked": unchecked}
    return json.dumps(document, indent=2)


def _placed(place: Place, message: str) -> str:
    """Prefix a message about a notebook with its cell and line, since a cell's lines are not the lines of the file."""
    line = f", line {place.line}" if place.line else ""
    return f"Cell {place.cell}{line}: {message}" if place.cell else message


def _annotation(level: str, message: str, **properties: object) -> str:
    def escaped(value: object, special: str) -> str:
        return printable(re.sub(f"[{special}]", lambda match: f"%{ord(match[0]):02X}", str(value)))

    listed = ",".join(key + "=" + escaped(value, "%\r\n:,") for key, value in properties.items())
    # GitHub's runner also executes the older syntax ##[command] anywhere in a line, so break up that sequence.
    return f"::{level} {listed}::".replace("##[", "# #[") + escaped(message, "%\r\n").replace("##[", "# #[")


def _annotation_at(place: Place, level: str, message: str, title: str) -> str:
    span = {"line": place.line, "col": place.column, "endColumn": place.end_column}
    if place.continues_to:  # GitHub accepts columns only for an annotation on a single line.
        span = {"line": place.line, "endLine": place.end[0]}
    properties = {"file": _from_repository(place.path), **(span if place.line and not place.cell else {})}
    return _annotation(level, _placed(place, message), **properties, title=f"torch-api ({title})")


def as_github(report: Report, show_unchecked: bool) -> str:
    lines = [
        _annotation("error", f"Not checked: {cause}", file=_from_repository(path), title="torch-api")
        for path, cause in report.failures.items()
    ]
    # Put errors first, since GitHub shows only the first few annotations of a step.
    for finding in sorted(report.findings, key=lambda finding: not finding.is_error):
        level = "error" if finding.is_error else "notice"
        lines.append(_annotation_at(finding.place, level, f"{finding.message}. {finding.advice}", finding.rule))
    for item in report.unchecked if show_unchecked else ():
        lines.append(_annotation_at(item.place, "notice", _why_unchecked(item), "unchecked"))
    return "\n".join([*lines, *(line.replace("##[", "# #[") for line in _summary(report, show_unchecked))])


def _sarif_message(text: str) -> dict[str, str]:
    """Escape text for a SARIF message, in which square brackets make links and braces make placeholders."""
    return {"text": re.sub(r"[\\\[\]]", r"\\\g<0>", text).replace("{", "{{").replace("}", "}}")}


def _sarif_locations(path: Path, place: Place | None = None) -> Sequence[object]:
    relative = _from_repository(path)
    uri = path.as_uri() if Path(relative).is_absolute() else quote(os.fsencode(relative))
    span = (place.line, place.column, *place.end) if place and place.line and not place.cell else (1, 1, 1, 1)
    region = dict(zip(("startLine", "startColumn", "endLine", "endColumn"), span, strict=True))
    return [{"physicalLocation": {"artifactLocation": {"uri": uri}, "region": region}}]


def _sarif_results(findings: Sequence[Finding]) -> Iterator[object]:
    seen: Counter[tuple[str, ...]] = Counter()
    for finding in findings:
        # A fingerprint lets GitHub recognise a finding again after the lines above it have changed.
        seen[subject := (_from_repository(finding.place.path), finding.rule, finding.name)] += 1
        yield {
            "ruleId": finding.rule,
            "level": _level(finding.rule),
            "message": _sarif_message(_placed(finding.place, f"{finding.message}. {finding.advice}")),
            "locations": _sarif_locations(finding.place.path, finding.place),
            "partialFingerprints": {
                "torchApi/v1": hashlib.sha256(ascii((subject, seen[subject])).encode()).hexdigest()
            },
            "properties": {"name": finding.name, "versions": finding.versions, "fix": finding.fix},
        }


def as_sarif(report: Report, show_unchecked: bool) -> str:
    rules = [
        {
            "id": rule,
            "shortDescription": {"text": summary},
            "fullDescription": {"text": f"{summary}."},
            "help": {"text": f"{summary}. To accept one, end its line with the comment `# torch-api: ignore[{rule}]`."},
            "defaultConfiguration": {"level": _level(rule)},
        }
        for rule, summary in RULES.items()
    ]
    failures = [
        {"level": "error", "message": _sarif_message(f"Not checked: {cause}"), "locations": _sarif_locations(path)}
        for path, cause in report.failures.items()
    ]
    unchecked = [
        {
            "level": "note",
            "message": _sarif_message(_placed(item.place, f"Not checked: {_why_unchecked(item)}")),
            "locations": _sarif_locations(item.place.path, item.place),
        }
        for item in report.unchecked
    ]
    run = {
        "tool": {"driver": {"name": "torch-api", "rules": rules}},
        "invocations": [{"executionSuccessful": not failures, "toolExecutionNotifications": failures + unchecked}],
        "columnKind": "unicodeCodePoints",
        "results": list(_sarif_results(report.findings)),
        "properties": {"minimumTorch": report.minimum},
    }
    return json.dumps({"$schema": _SARIF_SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2)


FORMATS: dict[str, Callable[[Report, bool], str]] = {
    "text": as_text,
    "json": as_json,
    "github": as_github,
    "sarif": as_sarif,
}
"""The formatters by name. Each takes a report and `show_unchecked`. JSON and SARIF always list unchecked items."""
