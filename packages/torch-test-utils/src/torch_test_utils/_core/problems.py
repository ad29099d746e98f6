"""The reasons why a test run can be incomplete, such as a failed installation or a timeout."""

from __future__ import annotations

import enum


class Kind(enum.Enum):
    NOT_INSTALLED = "not installed"
    """The virtual environment for the tests could not be created."""
    NOT_STARTED = "not started"
    """pytest ended before our plugin could write a results file."""
    UNFINISHED = "unfinished"
    """Our plugin wrote the initial results file when pytest started, but never wrote the final one."""
    MISSING_MODULE = "missing module"
    """pytest could not start, because a conftest file or plugin imports a missing module.

    `Problem.subject` names it.
    """
    UNKNOWN_OPTIONS = "unknown options"
    """pytest could not start, because it was given options that it does not know. `Problem.subject` lists them."""
    PYTEST_ERROR = "pytest error"
    COLLECTION = "collection"
    INTERRUPTED = "interrupted"
    TIMEOUT = "timeout"
    CRASH = "crash"
    """The pytest process died, from a segfault for example. `Problem.subject` says how it ended."""
    KILLED = "killed"
    """Something else killed the pytest process with SIGKILL, usually because the machine ran out of memory."""
    EXIT_STATUS = "exit status"
    NOT_RUN = "not run"
    NOTHING_TESTED = "nothing tested"
    WRONG_IMPORT = "wrong import"
    """The tests imported a different torch, or a different copy of the project, from the one that we meant to test."""
    OTHER = "other"
    """The problem was read from a results file of another version of this package, and its kind is missing or
    unknown.
    """

    @classmethod
    def _missing_(cls, value: object) -> Kind:
        return cls.OTHER


class Problem(str):
    """A sentence that tells the user why a test run is incomplete.

    Code must branch on the attributes `kind` and `subject`, and never on the text, which may be reworded.
    """

    kind: Kind
    subject: str

    def __new__(cls, text: str, kind: Kind = Kind.OTHER, subject: str = "") -> Problem:
        problem = super().__new__(cls, text)
        problem.kind, problem.subject = kind, subject
        return problem
