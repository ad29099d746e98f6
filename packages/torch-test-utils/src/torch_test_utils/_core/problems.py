"""The reasons for which a run is incomplete."""

from __future__ import annotations

import enum


class Kind(enum.Enum):
    NOT_INSTALLED = "not installed"
    """The environment could not be made."""
    NOT_STARTED = "not started"
    """The plugin never got as far as writing the results file."""
    UNFINISHED = "unfinished"
    """The plugin wrote the file at the start of the run, and not again at its end."""
    MISSING_MODULE = "missing module"
    """pytest could not start, because a conftest file or a plugin imports the problem's subject."""
    UNKNOWN_OPTIONS = "unknown options"
    """pytest could not start, because it does not know the options in the problem's subject."""
    PYTEST_ERROR = "pytest error"
    COLLECTION = "collection"
    INTERRUPTED = "interrupted"
    TIMEOUT = "timeout"
    CRASH = "crash"
    """The process ended by itself. The subject says how."""
    KILLED = "killed"
    """SIGKILL came from outside, most often for lack of memory."""
    EXIT_STATUS = "exit status"
    NOT_RUN = "not run"
    NOTHING_TESTED = "nothing tested"
    WRONG_IMPORT = "wrong import"
    """The tests imported another torch, or another copy of the project, than the one that was to be tested."""
    OTHER = "other"
    """A kind that this release does not know, read from a file that an earlier or a later release wrote."""

    @classmethod
    def _missing_(cls, value: object) -> Kind:
        return cls.OTHER


class Problem(str):
    """A sentence that tells the user why a run is incomplete.

    Code that has to decide something reads `kind` and `subject`, never the sentence.
    """

    kind: Kind
    subject: str

    def __new__(cls, text: str, kind: Kind = Kind.OTHER, subject: str = "") -> Problem:
        problem = super().__new__(cls, text)
        problem.kind, problem.subject = kind, subject
        return problem
