"""A report as text, JSON, GitHub annotations or SARIF."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ._findings import ERROR_RULES, RULES, Finding, Place, Report

JSON_FORMAT = 1
_MAX_LINE = 160
_MAX_NEEDS = 10
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Text from the user's files, without the characters that would move a terminal's cursor or start a new line."""
    return _CONTROL.sub(lambda match: " " if match[0] == "\t" else "\ufffd", text)


def shown(path: Path) -> str:
    """The path from the working directory, if it lies below that."""
    here = Path(os.path.abspath(os.curdir))
    return (path.relative_to(here) if path.is_relative_to(here) else path).as_posix()


def where(place: Place) -> str:
    cell = f"cell {place.cell}:" if place.cell else ""
    return printable(f"{shown(place.path)}:{cell}{place.line}:{place.column}")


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


def _summary(report: Report) -> Iterator[str]:
    errors = sum(finding.is_error for finding in report.findings)
    if report.scope:
        yield printable(report.scope)
    unchecked = f" {counted(len(report.failures), 'file')} could not be checked." if report.failures else ""
    notes = counted(len(report.findings) - errors, "note")
    yield f"Found {counted(errors, 'error')} and {notes} in {counted(report.files, 'file')}.{unchecked}"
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


def as_text(report: Report) -> str:
    """Notes come first, so that the errors are what stays on the screen."""
    groups: dict[tuple[str, ...], list[Finding]] = {}
    for finding in sorted(report.findings, key=lambda finding: finding.is_error):
        groups.setdefault((finding.rule, finding.message, finding.advice), []).append(finding)
    lines = []
    for first, *repeats in groups.values():
        lines += [f"{_level(first.rule)}[{first.rule}]: {printable(first.message)}", *_excerpt(first.place)]
        lines += [f"  also {where(finding.place)}" for finding in repeats]
        lines += [f"help: {printable(first.advice)}", ""]
    return "\n".join([*lines, *_summary(report)])


def _place_fields(place: Place) -> dict[str, Any]:
    return {"path": shown(place.path), "line": place.line, "column": place.column} | (
        {"cell": place.cell} if place.cell else {}
    )


def as_json(report: Report) -> str:
    findings = [
        _place_fields(f.place)
        | {"rule": f.rule, "name": f.name, "versions": f.versions, "message": f"{f.message}. {f.advice}"}
        for f in report.findings
    ]
    return json.dumps({"format": JSON_FORMAT, "minimum": report.minimum, "findings": findings}, indent=2)


def _full_message(finding: Finding) -> str:
    """A notebook's lines are not the lines of its file, so its findings give their place in words."""
    place = finding.place
    return (f"Cell {place.cell}, line {place.line}: " if place.cell else "") + f"{finding.message}. {finding.advice}"


def _annotation(level: str, message: str, **properties: object) -> str:
    def escaped(value: object, special: str) -> str:
        return printable(re.sub(f"[{special}]", lambda match: f"%{ord(match[0]):02X}", str(value)))

    listed = ",".join(key + "=" + escaped(value, "%\r\n:,") for key, value in properties.items())
    # The runner also obeys its older syntax, ##[command], anywhere in a line.
    return f"::{level} {listed}::".replace("##[", "# #[") + escaped(message, "%\r\n").replace("##[", "# #[")


def as_github(report: Report) -> str:
    lines = [
        _annotation("error", f"Not checked: {cause}", file=shown(path), title="torch-api")
        for path, cause in report.failures.items()
    ]
    # GitHub shows only the first few annotations of a step.
    for finding in sorted(report.findings, key=lambda finding: not finding.is_error):
        place = finding.place
        span = {} if place.cell else {"line": place.line, "col": place.column, "endColumn": place.end_column}
        level = "error" if finding.is_error else "notice"
        lines.append(
            _annotation(
                level, _full_message(finding), file=shown(place.path), **span, title=f"torch-api ({finding.rule})"
            )
        )
    return "\n".join([*lines, *(line.replace("##[", "# #[") for line in _summary(report))])


def _sarif_message(text: str) -> dict[str, str]:
    """In a SARIF message, square brackets make links and braces make placeholders."""
    return {"text": re.sub(r"[\\\[\]]", r"\\\g<0>", text).replace("{", "{{").replace("}", "}}")}


def _sarif_locations(path: Path, region: dict[str, int] | None = None) -> Sequence[object]:
    uri = path.as_uri() if Path(shown(path)).is_absolute() else quote(os.fsencode(shown(path)))
    return [{"physicalLocation": {"artifactLocation": {"uri": uri}} | ({"region": region} if region else {})}]


def as_sarif(report: Report) -> str:
    rules = [
        {"id": rule, "shortDescription": {"text": summary}, "defaultConfiguration": {"level": _level(rule)}}
        for rule, summary in RULES.items()
    ]
    results = []
    for finding in report.findings:
        place = finding.place
        region = (
            {"startLine": 1}
            if place.cell
            else {"startLine": place.line, "startColumn": place.column, "endColumn": place.end_column}
        )
        results.append(
            {
                "ruleId": finding.rule,
                "level": _level(finding.rule),
                "message": _sarif_message(_full_message(finding)),
                "locations": _sarif_locations(place.path, region),
                "properties": {"name": finding.name, "versions": finding.versions},
            }
        )
    failures = [
        {"level": "error", "message": _sarif_message(f"Not checked: {cause}"), "locations": _sarif_locations(path)}
        for path, cause in report.failures.items()
    ]
    run = {
        "tool": {"driver": {"name": "torch-api", "rules": rules}},
        "invocations": [{"executionSuccessful": not failures, "toolExecutionNotifications": failures}],
        "columnKind": "unicodeCodePoints",
        "results": results,
        "properties": {"minimumTorch": report.minimum},
    }
    return json.dumps({"version": "2.1.0", "runs": [run]}, indent=2)


FORMATS: dict[str, Callable[[Report], str]] = {"text": as_text, "json": as_json, "github": as_github, "sarif": as_sarif}
