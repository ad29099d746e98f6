"""Defines `Fix`, the text edits that repair one finding, and `Draft`, which builds a `Fix` step by step."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .._source.scopes import Module, start

Position = tuple[int, int]
"""A line, counted from 1, and the index of a character in it."""
Located = ast.expr | ast.stmt | ast.alias | ast.keyword

#: Matches a directive for a tool, such as a `noqa` comment. It applies to its own line, so it must not be moved.
_PRAGMA = re.compile(r"#\s*(noqa|type:|pragma:|pylint:|pyright:|fmt: *skip|torch-api:)")


class NoFix(Exception):
    """The code has a form that cannot be rewritten."""


class Edit(NamedTuple):
    cell: int
    """The notebook cell, counted from 1, or 0 in a Python file. `start` and `end` are relative to this cell."""
    start: Position
    end: Position
    text: str


class Fix(NamedTuple):
    edits: tuple[Edit, ...]
    claims: frozenset[tuple[int, int]]
    """The ``(cell, line)`` pairs that the fix relies on. If two fixes share one, the second waits a round."""
    risk: str
    """A description of how the fix could change behaviour. Empty for a safe fix."""
    settles: frozenset[str] = frozenset()
    """The variables and functions that the fix makes independent of torch's version. "" stands for an unnamed value."""
    local: frozenset[str] = frozenset()
    """The names in `settles` that are local variables."""
    readers: frozenset[Path] = frozenset()
    """The files that mention a name that is in `settles` but not in `local`."""
    mentions: frozenset[str] = frozenset()
    """The names in the dead code that the fix deletes."""


class Draft:
    def __init__(self, module: Module) -> None:
        self.module, self.lines = module, module.text.lines
        self.risk = ""
        self.settles: set[str] = set()
        self.local: set[str] = set()
        self.mentions: set[str] = set()
        self._edits: list[tuple[Position, Position, str]] = []
        self._claims: set[int] = set()

    def start(self, node: Located) -> Position:
        return node.lineno, self.module.text.character(node.lineno, node.col_offset)

    def end(self, node: Located) -> Position:
        line = node.end_lineno or node.lineno
        return line, self.module.text.character(line, node.end_col_offset or 0)

    def text(self, first: Position, last: Position) -> str:
        lines = self.lines[first[0] - 1 : last[0]]
        lines[-1] = lines[-1][: last[1]]
        return "\n".join(lines)[first[1] :]

    def indent(self, line: int) -> str:
        return self.lines[line - 1].removesuffix(self.lines[line - 1].lstrip())

    def begins_its_line(self, node: Located) -> bool:
        continues = node.lineno > 1 and self.lines[node.lineno - 2].endswith("\\")
        return self.start(node)[1] == len(self.indent(node.lineno)) and not continues

    def ancestors(self, node: ast.AST) -> list[ast.AST]:
        """Return the ancestors of `node` in the syntax tree, from its parent up to the module."""
        assert isinstance(node, Located)
        here = (node.lineno, node.col_offset)

        def search(outer: ast.AST) -> list[ast.AST] | None:
            for child in ast.iter_child_nodes(outer):
                if child is node:
                    return [outer]
                if isinstance(child, ast.stmt) and not start(child)[0] <= here[0] <= (child.end_lineno or 0):
                    continue
                if found := search(child):
                    return [*found, outer]
            return None

        found = search(self.module.scope.node)
        # Before Python 3.12, a node inside an f-string may have a wrong position.
        if not found or any(isinstance(each, ast.JoinedStr) for each in found):
            raise NoFix
        return found

    def around(self, word: str, first: Position, last: Position) -> tuple[Position, Position]:
        """Find the keyword or operator `word` between the positions `first` and `last`.

        Returns where the code before `word` ends and where the code after it starts.
        """
        gap = re.sub(r"#.*|\\$", lambda match: " " * len(match[0]), self.text(first, last), flags=re.MULTILINE)
        match = re.search(rf"\s*{word}\s*", gap)
        if not match:
            raise NoFix

        def position(index: int) -> Position:
            breaks = gap.count("\n", 0, index)
            return first[0] + breaks, index - gap.rfind("\n", 0, index) - 1 if breaks else first[1] + index

        return position(match.start()), position(match.end())

    def risks(self, risk: str) -> None:
        self.risk = self.risk or risk

    def claim(self, first: int, last: int | None) -> None:
        self._claims.update(range(first, (last or first) + 1))

    def replace(self, first: Position, last: Position, text: str = "") -> None:
        self._edits.append((first, last, text))
        self.claim(first[0], last[0] - (last[1] == 0 and last > first))

    def delete_lines(self, first: int, last: int) -> None:
        if first <= last:
            self.replace((first, 0), (last + 1, 0))

    def insert_line(self, line: int, text: str) -> None:
        """Insert `text` as a new line above `line`. If several fixes insert the same line, it is added only once."""
        self._edits.append(((line, 0), (line, 0), f"{text}\n"))

    def comments(self, first: Position, last: Position) -> Iterator[str]:
        for line in range(first[0], last[0] + 1):
            comment = "#" in self.lines[line - 1] and self.module.text.comments.get(line)
            if comment and first <= (line, len(self.lines[line - 1]) - len(comment)) < last:
                yield from () if _PRAGMA.match(comment) else (comment,)

    def rewrite(self, first: Position, last: Position, text: str = "") -> None:
        """Replace the part of a statement from `first` to `last` with `text`. Its comments move above the statement."""
        # A `# torch-api: ignore` comment may apply to code that stays on its line, so it cannot be moved.
        if "torch-api:" in self.text(first, last):
            raise NoFix
        self.replace(first, last, text)
        if comments := list(self.comments(first, last)):
            statement = self.module.statement_at((first[0], len(self.lines[first[0] - 1][: first[1]].encode())))
            if statement is None or not self.begins_its_line(statement):
                raise NoFix
            line = start(statement)[0]
            self.insert_line(line, "\n".join(self.indent(line) + comment for comment in comments))
            self.claim(line, line)

    def remove_item(self, item: Located, items: list[Located]) -> None:
        """Remove `item` and its comma from the comma-separated `items`, of which there must be at least two."""
        index = items.index(item)
        rest = self.lines[self.end(item)[0] - 1][self.end(item)[1] :]
        if self.begins_its_line(item) and rest.strip() == ",":
            self.rewrite((item.lineno, 0), (self.end(item)[0] + 1, 0))
            return
        left, right = (item, items[index + 1]) if index + 1 < len(items) else (items[index - 1], item)
        if self.around(",", self.end(left), self.start(right)) != (self.end(left), self.start(right)):
            raise NoFix  # `left` or `right` is in parentheses, which the edit would leave unbalanced.
        self.rewrite(*((self.start(left), self.start(right)) if left is item else (self.end(left), self.end(right))))

    def done(self) -> Fix:
        text = self.module.text
        origins = [text.origin(line) for line in self._claims]
        edits = []
        for first, last, new in self._edits:
            whole_lines = last[1] == 0 and last > first
            touched = range(first[0], last[0] + (not whole_lines))
            if any(text.origin(line).written != self.lines[line - 1] for line in touched):
                raise NoFix  # This notebook line has IPython syntax, so the parsed text differs from the file's.
            head, tail = text.origin(touched[0]), text.origin(touched[-1])
            if head.cell != tail.cell:
                raise NoFix
            edits.append(Edit(head.cell, (head.line, first[1]), (tail.line + whole_lines, last[1]), new))
        claims = frozenset((origin.cell, origin.line) for origin in origins)
        settles, local, mentions = map(frozenset, (self.settles, self.local, self.mentions))
        return Fix(tuple(edits), claims, self.risk, settles, local, mentions=mentions)
