"""The public result types of a check, and the list of rules."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

RULES = {
    "missing-name": "A name in Python or C++, an operator or a header that a supported torch release lacks",
    "missing-argument": "An argument that a supported torch release lacks",
    "wrong-check": "A version check that gives the wrong answer",
    "old-standard": "A compiler option for an older C++ than the headers of a supported torch release accept",
    "changed-default": "A call that relies on a default that differs between supported releases",
    "changed-override": "An override that lacks a parameter that torch added to the method",
    "deprecated": "A name that a supported torch release has deprecated",
    "dead-check": "A version check that every supported release answers alike",
}
ERROR_RULES = frozenset({"missing-name", "missing-argument", "wrong-check", "old-standard"})


@dataclass(frozen=True, order=True)
class Place:
    """A span of source code.

    Attributes:
        path: The file.
        cell: The notebook cell, counted from 1 over all cells. 0 in a Python file.
        line: The first line, counted from 1. In a notebook, lines are counted within the cell.
        column: The first column, counted from 1, in characters.
        end_column: The first column after the span, or after its first line if it has several.
        source: The full text of the span's first line.
        continues_to: The line and column at which a span of several lines ends. None for a span within one line.
    """

    path: Path
    cell: int
    line: int
    column: int
    end_column: int
    source: str
    continues_to: tuple[int, int] | None = field(default=None, compare=False)

    @property
    def end(self) -> tuple[int, int]:
        """The last line of the span, and the first column after the span in that line."""
        return self.continues_to or (self.line, self.end_column)


@dataclass(frozen=True, order=True)
class Finding:
    """An error or a note about one place in the source.

    Attributes:
        place: The location in the source.
        rule: The name of the rule, such as ``missing-name``.
        name: The dotted torch name.
        versions: The checked torch releases that the finding applies to.
        message: What is wrong.
        advice: What to do about it.
        fix: ``"safe"`` if ``--fix`` repairs it, ``"unsafe"`` if that needs ``--unsafe-fixes`` too, and otherwise None.
        risk: How an unsafe fix could change behaviour.
    """

    place: Place
    rule: str
    name: str
    versions: tuple[str, ...]
    message: str
    advice: str
    fix: Literal["safe", "unsafe"] | None = field(default=None, compare=False)
    risk: str = field(default="", compare=False)

    @property
    def is_error(self) -> bool:
        """True if the finding is an error, and False if it is only a note."""
        return self.rule in ERROR_RULES


@dataclass(frozen=True, order=True)
class Need:
    """A use of torch that determines `Report.minimum`, the oldest torch that the source can run on.

    Attributes:
        place: The location in the source.
        name: The dotted torch name. If a keyword argument is what needs the newer torch, the keyword follows.
    """

    place: Place
    name: str


@dataclass(frozen=True, order=True)
class Unchecked:
    """A use of torch, a notebook cell or a symlinked folder that the checker could not judge.

    Attributes:
        place: The location in the source. For a cell or a folder, the line and the columns are 0.
        name: The dotted torch name. Empty for a cell or a folder.
        versions: The checked torch releases on which the use may fail. Empty for a cell or a folder.
        reason: Why it was not checked.
    """

    place: Place
    name: str
    versions: tuple[str, ...]
    reason: str


@dataclass
class Report:
    """The result of a check.

    Attributes:
        findings: The errors and notes, sorted by location.
        minimum: The oldest torch minor release, such as ``"2.5"``, that is new enough for everything the source uses.
        needs: The uses that determine `minimum`. Empty if the oldest known release is new enough.
        failures: The files and folders that could not be checked, each with the cause.
        files: How many files were checked.
        scope: A sentence that says which releases were checked, and why those.
        unchecked: What the checker could not judge, sorted by location. It does not affect the exit status.
    """

    findings: list[Finding] = field(default_factory=list)
    minimum: str = ""
    needs: list[Need] = field(default_factory=list)
    failures: dict[Path, str] = field(default_factory=dict)
    files: int = 0
    scope: str = ""
    unchecked: tuple[Unchecked, ...] = ()

    @property
    def exit_status(self) -> int:
        """2 if a file could not be checked, 1 if there is an error-level finding, and otherwise 0."""
        return 2 if self.failures else int(any(finding.is_error for finding in self.findings))
