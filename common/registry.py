"""Reads the registry: the TOML file (upstream-issues.toml) that lists known bugs and the tests that each affects."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from .files import TOMLDecodeError, parse_toml, read_text
from .gate import Gate, GateError, link_to
from .gate_settings import read_settings
from .selector import Parameters, Selector
from .text import suggestion
from .versions import NUMBER_TRAP

FORMAT = 1
DEFAULT_NAME = "upstream-issues.toml"
GATE_KEYS = ("torch", "action", "raises", "match", "device", "platform", "python", "strict", "untested")
SELECTOR_KEYS = ("tests", "parameters")
_CASE_KEYS = ("title", *GATE_KEYS, *SELECTOR_KEYS, "notes")
_ENTRY_KEYS = (*_CASE_KEYS, "url", "fixed_by", "related", "cases")


@dataclass(frozen=True)
class Entry:
    gate: Gate
    cases: dict[str, Gate]
    references: tuple[str, ...]
    """The issues and pull requests listed under the entry's ``fixed_by`` and ``related`` keys."""


@dataclass(frozen=True)
class Registry:
    name: str
    entries: dict[str, Entry] = field(default_factory=dict)
    exists: bool = True

    @property
    def gates(self) -> list[Gate]:
        return [gate for entry in self.entries.values() for gate in (entry.gate, *entry.cases.values())]

    @cached_property
    def selecting_gates(self) -> list[Gate]:
        return [gate for gate in self.gates if gate.selector]

    def gates_selecting(self, test: str, parameters: Mapping[str, str] | None = None) -> list[Gate]:
        """Return the gates whose ``tests`` and ``parameters`` keys match ``test``, the id of a test, module or
        folder.
        """
        return [gate for gate in self.selecting_gates if gate.selector and gate.selector.selects(test, parameters)]

    def gate(self, issue: str, case: str | None) -> Gate:
        if not self.exists:
            raise GateError(
                f"{issue} needs a registry, but there is no {self.name}. "
                "Create it, or set torch_registry in the pytest configuration"
            )
        if issue not in self.entries:
            raise GateError(f"unknown issue {issue}{suggestion(issue, self.entries)}: add it to {self.name}")
        entry = self.entries[issue]
        if case is None:
            return entry.gate
        if case not in entry.cases:
            known = ", ".join(entry.cases) or "none"
            raise GateError(f"{issue} has no case {case!r} in {self.name}; its cases: {known}")
        return entry.cases[case]


def load_registry(path: Path, name: str) -> Registry:
    """Read the registry file at ``path``, and call it ``name`` in error messages.

    If the file is invalid, raise a GateError that gives the line number.
    """
    try:
        text = read_text(path)
    except (OSError, ValueError) as error:
        raise GateError(f"{name}: cannot read the registry: {error}") from error
    return parse_registry(text, name)


def parse_registry(text: str, name: str) -> Registry:
    return _Reader(text, name).registry()


class _Reader:
    def __init__(self, text: str, name: str) -> None:
        self.text = text
        self.name = name
        self.lines: dict[tuple[str, ...], int] = {}

    def registry(self) -> Registry:
        try:
            document = parse_toml(self.text)
        except TOMLDecodeError as error:
            raise GateError(self._syntax_message(error)) from error
        except ValueError as error:
            raise GateError(f"{self.name}: cannot read the registry: {error}") from error
        self.lines = _key_lines(self.text)
        with self._at("format"):
            version = document.pop("format", FORMAT)
            if type(version) is not int or version < 1:
                raise GateError(f"expected the number {FORMAT}, got {version!r}")
            if version > FORMAT:
                raise GateError(f"the file has format {version}, newer than {FORMAT}: upgrade torch-test-utils")
        return Registry(self.name, {issue: self._entry(issue, table) for issue, table in document.items()})

    def _entry(self, issue: str, table: object) -> Entry:
        with self._at(issue):
            if not isinstance(table, dict):
                raise GateError('expected one table for each issue, headed like ["owner/repository#123"]')
            if re.fullmatch(r"[0-9]+|.*#.*|", issue) and not (link_to(issue) or "url" in table):
                raise GateError('name the entry like ["owner/repository#123"] or [some-words], or give it a url')
            cases = table.pop("cases", {})
            if not isinstance(cases, dict) or not all(isinstance(case, dict) for case in cases.values()):
                raise GateError(f'expected one table for each case, headed like ["{issue}".cases.NAME]', "cases")
            values = read_settings(table, _ENTRY_KEYS)
            if "title" not in values:
                raise GateError('title is missing: say in a line what goes wrong, as title = "..."')
            url = values.get("url") or link_to(issue)
            gate = self._gate(issue, None, url, values)
        gates = {}
        for case, settings in cases.items():
            with self._at(issue, "cases", case):
                gates[case] = self._gate(issue, case, url, {"title": gate.reason} | read_settings(settings, _CASE_KEYS))
        return Entry(gate, gates, (*values.get("fixed_by", ()), *values.get("related", ())))

    def _gate(self, issue: str, case: str | None, url: str | None, values: dict[str, Any]) -> Gate:
        settings = {key: values[key] for key in GATE_KEYS if key in values}
        if "tests" in values or "parameters" in values:
            settings["selector"] = Selector(values.get("tests", ("*",)), values.get("parameters", Parameters()))
        if settings and "torch" not in settings:
            key = next(key for key in values if key in (*GATE_KEYS, *SELECTOR_KEYS))
            raise GateError(f'{key} has no effect without the affected versions: add torch = "..." ("*" for all)', key)
        settings.setdefault("action", "xfail" if settings else "track")
        for key in ("raises", "match", "strict"):
            if settings["action"] == "skip" and key in settings:
                raise GateError(f"{key} has no effect on a test that is skipped", key)
        place = self._place(issue, *(() if case is None else ("cases", case)), "torch")
        return Gate(place, issue=issue, url=url, reason=values["title"], case=case, registered=True, **settings)

    @contextmanager
    def _at(self, *keys: str) -> Iterator[None]:
        try:
            yield
        except GateError as error:
            raise GateError(f"{self._place(*keys, error.key or '')}: {'.'.join(keys)}: {error}") from error

    def _place(self, *keys: str) -> str:
        while keys and keys not in self.lines:
            keys = keys[:-1]
        return f"{self.name}:{self.lines[keys]}" if keys else self.name

    def _syntax_message(self, error: Exception) -> str:
        found = re.search(r"at line (\d+)", str(error))
        if found is None:
            return f"{self.name}: not valid TOML: {error}"
        line = self.text.split("\n")[int(found[1]) - 1].strip()
        advice = ""
        if "\N{NO-BREAK SPACE}" in line:
            advice = "\nThe line has a no-break space, as text copied from a web page may. Type a plain one."
        elif re.match(r"""\[[^"']*#""", line):
            advice = '\nPut the issue in quotes, as in ["owner/repository#123"].'
        elif re.match(r"""torch\s*=\s*[^"'\s]""", line):
            advice = f'\nPut the versions in straight quotes, as in torch = "<=2.10": {NUMBER_TRAP}.'
        return f"{self.name}:{found[1]}: not valid TOML: {error}\n    {line}{advice}"


def _key_lines(text: str) -> dict[tuple[str, ...], int]:
    """Map the path of each table and key in the TOML ``text`` to its line number, for error messages.

    tomllib does not report positions, so this function parses the header or key on each line by itself.
    """
    lines: dict[tuple[str, ...], int] = {}
    table: tuple[str, ...] = ()
    for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        is_header = line.startswith("[")
        if not is_header and "=" not in line:
            continue
        try:
            node: object = parse_toml(line if is_header else line.partition("=")[0] + "= 0")
        except ValueError:
            continue
        keys = () if is_header else table
        while isinstance(node, dict) and node:
            key, node = next(iter(node.items()))
            keys = (*keys, key)
            lines.setdefault(keys, number)
        if is_header:
            table = keys
    return lines
