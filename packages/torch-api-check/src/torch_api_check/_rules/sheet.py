"""Collecting the findings of one file, without those that a comment or the settings switch off."""

import ast
import re
from collections.abc import Collection

from .._data.releases import Timeline
from .._findings import RULES, Finding, Need, Place
from .._source.scopes import Module

Located = ast.expr | ast.stmt | ast.alias | ast.keyword
_IGNORE = re.compile(r"#\s*torch-api\s*:\s*ignore(?:\s*\[([^\]]*)\])?", re.IGNORECASE)


def place_of(module: Module, node: Located) -> Place:
    line = module.lines[node.lineno - 1]
    # Python counts columns in bytes of UTF-8.
    encoded = line.encode(errors="replace")
    end = node.end_col_offset if node.end_lineno == node.lineno else len(encoded)
    first, last = (len(encoded[:offset].decode(errors="replace")) + 1 for offset in (node.col_offset, end))
    cells = module.text.cells
    cell, number = cells[node.lineno - 1] if cells else (0, node.lineno)
    return Place(module.path, cell, number, first, last, line)


class Sheet:
    def __init__(self, module: Module, timeline: Timeline, supported: int, rules: Collection[str]) -> None:
        self.module, self.timeline, self.supported, self.rules = module, timeline, supported, rules
        self.findings: set[Finding] = set()
        self.needs: list[tuple[int, Need]] = []
        """Each use of something new, with the index of the newest point that fails there."""

    def _ignored_rules(self, node: Located) -> set[str]:
        """The rules named in a comment on a node's own lines, or on the first or last line of its statement."""
        if "torch-api" not in self.module.text.source:
            return set()
        numbers = {node.lineno, node.end_lineno or node.lineno}
        if statement := self.module.statement_at((node.lineno, node.col_offset)):
            numbers |= (
                {statement.lineno} if hasattr(statement, "body") else {statement.lineno, statement.end_lineno or 1}
            )
        comments = [match for number in numbers if (match := _IGNORE.search(self.module.lines[number - 1]))]
        return {rule for match in comments for rule in (RULES if match[1] is None else re.findall(r"[\w-]+", match[1]))}

    def is_ignored(self, rule: str, node: Located) -> bool:
        return rule in self._ignored_rules(node)

    def add(self, node: Located, rule: str, name: str, points: int, message: str, advice: str) -> None:
        ignored = self._ignored_rules(node)
        if rule in self.rules and rule not in ignored and points & self.supported:
            if unknown := sorted(ignored - RULES.keys()):
                advice += f" The comment ignores {unknown[0]!r}, which is no rule: write ignore[{rule}]."
            versions = tuple(self.timeline.labels(points & self.supported))
            self.findings.add(Finding(place_of(self.module, node), rule, name, versions, message, advice))
