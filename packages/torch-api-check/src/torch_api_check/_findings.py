"""What a check finds."""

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
    """A stretch of source.

    Attributes:
        path: The file.
        cell: The notebook cell, counted from 1 over all cells. 0 in a Python file.
        line: Counted from 1. In a notebook, within the cell.
        column: Counted from 1, in characters.
        end_column: The first column after the stretch, or after its first line if it has several.
        source: The whole of its first line.
        continues_to: The line and column at which a stretch of several lines ends. Otherwise None.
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
        """The last line of the stretch, and the first column after the stretch in that line."""
        return self.continues_to or (self.line, self.end_column)


@dataclass(frozen=True, order=True)
class Finding:
    """One thing to report.

    Attributes:
        place: Where it is.
        rule: Such as ``missing-name``.
        name: The dotted torch name.
        versions: The releases in range on which the finding holds.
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
        """Whether the rule is an error, and not a note."""
        return self.rule in ERROR_RULES


@dataclass(frozen=True, order=True)
class Need:
    """A use that sets the minimum torch.

    Attributes:
        place: Where it is.
        name: The dotted torch name, followed by the keyword if it is the keyword that is new.
    """

    place: Place
    name: str


@dataclass(frozen=True, order=True)
class Unchecked:
    """Something that the check could neither pass nor report: a use of torch, a notebook's cell or a linked folder.

    Attributes:
        place: Where it is. For a cell or a folder, the line and the columns are 0.
        name: The dotted torch name. Empty for a cell or a folder.
        versions: The releases in range on which the use may fail. Empty for a cell or a folder.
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
        findings: In order of place.
        minimum: The oldest minor from which on nothing that the source uses is still to come.
        needs: The uses that set `minimum`. Empty if the oldest known release will do.
        failures: The files and folders that could not be checked, each with the cause.
        files: How many files were checked.
        scope: A sentence that says which releases were checked, and why those.
        unchecked: What was left unchecked, in order of place. It does not affect the exit status.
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
