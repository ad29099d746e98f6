"""The results file: the outcome of each test in one pytest run on one torch build.

The fields in `_OPTIONAL_FIELDS` are left out where they are None. A reader that does not know them ignores them
and still reads the rest correctly, so they need no format number of their own.
"""

from __future__ import annotations

import contextlib
import json
import re
import sys
import types
import typing
from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from platform import machine
from typing import Any

from .._common.files import MIB, read_json, write_atomically
from .._common.gate import Gate
from .._common.secrets import without_secrets
from .build import PLATFORM, Build
from .causes import Cause, cause_of
from .problems import Kind, Problem

FORMAT = 1
KIND = "torch-test-utils results"
MAX_BYTES = 256 * MIB
OUTCOMES = ("not run", "skipped", "passed", "xfailed", "xpassed", "error", "failed")
"""The outcomes, from best to worst. A test's outcome is the worst among its setup, call, teardown and subtests."""
FAILURES = ("failed", "error")
BAD_OUTCOMES = (*FAILURES, "xpassed", "not run")
MISUSE = "pytest.UsageError"
"""Stands for the exception class when pytest refuses a test as it is written. No gate can expect that."""


_OWN_START = re.compile(
    rb'\s*\{\s*"kind":\s*"torch-test-utils res'
    rb"|(<!-- Written by `torch-compat run`[^\n]*\s*)?# PyTorch compatibility\s+\*\*"
    rb"(No failure and no unexpected pass|(The run|[0-9]+ of [0-9,]+ runs) failed or did not finish)\.\*\*"
    rb'|<!doctype html>\s*<html lang="en">.*Content-Security-Policy.*<title>PyTorch compatibility</title>',
    re.DOTALL,
)


class NotResults(ValueError):
    """The file is JSON, but some other program's."""


@dataclass(frozen=True)
class GateRecord:
    """A gate that applied to a test, as text for reports."""

    action: str
    issue: str | None
    url: str | None
    scope: str
    reason: str
    via: str | None = None
    """How a gate from the registry got onto the test: ``marker`` or ``selector``. None for any other gate."""

    @classmethod
    def of(cls, gate: Gate, via: str | None) -> GateRecord:
        return cls(gate.action, gate.issue and gate.name, gate.url, gate.scope, gate.reason, via)


@dataclass(frozen=True)
class WarningRecord:
    category: str
    message: str
    place: str
    """The project's file and line that led to the warning."""
    count: int


@dataclass(frozen=True)
class LibraryUse:
    """A line of the project's own library that uses a name or a keyword that the run's torch lacks."""

    place: str
    name: str


@dataclass(frozen=True)
class Selected:
    """Which of the project's tests a run was asked for."""

    paths: list[str]
    """The ids of the folders, modules or tests that pytest started from. ``*`` is its root directory."""
    filters: list[str]
    """The options, such as ``-k``, that selected among the tests in `paths`. They are only shown to people."""
    left_out: list[str]
    """The ids of the folders, modules and functions of which some or all tests were ignored or deselected."""


@dataclass(slots=True)
class Result:
    outcome: str = "not run"
    message: str = ""
    device: str | None = None
    """The device that the test asked for and ran on."""
    gates: list[GateRecord] = field(default_factory=list)
    error_class: str | None = None
    """The exception class as a gate would name it, if the message does not start with that name."""
    phase: str | None = None
    """``collect`` for a module or class that could not be collected, ``teardown``, ``crash``, or ``interrupted`` for
    a test that was running when pytest was stopped or died. Otherwise None."""
    parameters: dict[str, str] | None = None
    missing_module: str | None = None
    """The module that could not be imported, if that was the error."""
    library_use: LibraryUse | None = None
    repeats: list[Result] | None = None
    """The other outcomes that the test had when it was run again. None if it ran once."""

    @property
    def cause(self) -> Cause:
        return cause_of(self.message, self.error_class)

    @property
    def attempts(self) -> list[Result]:
        return [self, *(self.repeats or ())]

    @property
    def has_passed(self) -> bool:
        return any(attempt.outcome in ("passed", "xpassed") for attempt in self.attempts)

    @property
    def is_flaky(self) -> bool:
        """Whether the test both passed and failed in this run."""
        return self.has_passed and any(attempt.outcome in (*FAILURES, "xfailed") for attempt in self.attempts)


@dataclass
class Run:
    torch: Build | None
    python: str
    platform: str
    machine: str
    device: str
    gpu: str | None
    started: str
    problems: list[Problem]
    """Why the run is incomplete: it was interrupted, say, or a module did not import."""
    tests: dict[str, Result]
    warnings: list[WarningRecord] | None = None
    """The run's warnings. None if the run did not collect warnings, and an empty list if there were none."""
    registry: str | None = None
    """The registry's path as seen from the folder in which pytest was started, unless it is the default one."""
    selected: Selected | None = None
    sources: dict[str, str | None] | None = None
    """A snapshot of the files that were tested; see `sources.py`."""

    def problem(self, *kinds: Kind) -> Problem | None:
        """Return the first problem that is of one of these kinds."""
        return next((problem for problem in self.problems if problem.kind in kinds), None)

    @property
    def totals(self) -> Counter[str]:
        return Counter(result.outcome for result in self.tests.values())

    @property
    def clean(self) -> bool:
        return not self.problems and not any(result.outcome in BAD_OUTCOMES for result in self.tests.values())


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def unfinished_run(torch: str, python: str, problem: Problem, *, device: str = "cpu", platform: str = PLATFORM) -> Run:
    """Describe a run that never reached pytest, such as one whose torch did not install. ``problem`` says why."""
    return Run(Build(torch), python, platform, machine(), device, None, now(), [problem], {})


def is_own_file(path: Path, suffixes: tuple[str, ...] = (".json", ".md", ".html")) -> bool:
    """Tell by its first bytes whether a file holds results or a page that this package wrote."""
    with contextlib.suppress(OSError):
        if path.name.endswith(suffixes) and path.is_file():
            with path.open("rb") as file:
                return bool(_OWN_START.match(file.read(1024).removeprefix(b"\xef\xbb\xbf")))
    return False


def is_replaceable(path: Path) -> bool:
    """Tell whether writing to a path loses nothing of the user's: it is free, empty, or a file that we wrote."""
    return not path.exists() or (path.is_file() and (not path.stat().st_size or is_own_file(path, ("",))))


def write_run(run: Run, path: Path) -> None:
    document = {"kind": KIND, "format": FORMAT, "clean": run.clean, **_members(run)}
    if run.problems:
        document["problems"] = list(map(without_secrets, run.problems))
        document["problem_kinds"] = [[each.kind.value, without_secrets(each.subject)] for each in run.problems]
    write_atomically(path, json.dumps(document, indent=1, default=_members) + "\n")


def result_to_json(result: Result) -> str:
    return json.dumps(result, default=_members)


def result_from_json(text: str) -> Result:
    result: Result = _typed(json.loads(text), Result, "a result")
    return result


def _members(record: Any) -> dict[str, Any]:
    values = {name: getattr(record, name) for name in _FIELDS[type(record)]}
    return {name: value for name, value in values.items() if value is not None or name not in _OPTIONAL_FIELDS}


def read_run(path: Path, shared: dict[str, Result] | None = None) -> Run:
    """Read a results file. Raise ValueError, or its subclass NotResults, if `write_run` did not write it.

    Most results are equal to many others, and those become one object, which the caller must not change. Pass the
    same ``shared`` dictionary to several calls to share the objects between files too.
    """
    try:
        document = read_json(path, MAX_BYTES)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is empty, cut short or not JSON ({error}); run the tests again or remove it") from error
    if not isinstance(document, dict) or document.get("kind") != KIND:
        raise NotResults("it was not written by pytest --torch-results")
    version = _typed(document.get("format"), int, "format")
    if version > FORMAT:
        raise ValueError(f"it has format {version}, newer than {FORMAT}: upgrade torch-test-utils")
    run: Run = _typed(document | {"tests": {}, "problems": []}, Run, "")
    texts = _typed(document.get("problems"), list[str], "problems")
    kinds = _typed(document.get("problem_kinds", []), list[list[str]], "problem_kinds")
    if list(map(len, kinds)) != [2] * len(texts):
        kinds = [[Kind.OTHER.value, ""]] * len(texts)
    run.problems = [Problem(text, Kind(kind), subject) for text, (kind, subject) in zip(texts, kinds, strict=True)]
    shared = {} if shared is None else shared
    for name, members in _typed(document.get("tests"), dict, "tests").items():
        key = repr(members)
        if (result := shared.get(key)) is None:
            result = _typed(members, Result, f"tests[{name!r}]")
            if result.outcome not in OUTCOMES:
                raise ValueError(f"{name} has the unknown outcome {result.outcome!r}")
            if result.outcome in ("passed", "skipped"):
                shared[key] = result
        run.tests[sys.intern(name)] = result
    return run


def _typed(value: object, kind: Any, where: str) -> Any:
    """Build a value of type ``kind`` from JSON data. Keys that a later release may add are ignored."""
    if type(value) is kind:
        return value
    if kind in _FIELDS and isinstance(value, dict):
        return kind(*[_typed(value.get(key), hint, f"{where}.{key}") for key, hint in _FIELDS[kind].items()])
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _typed(value, arguments[0], where)
    if origin is list and isinstance(value, list):
        return [_typed(element, arguments[0], where) for element in value]
    if origin is dict and isinstance(value, dict):
        return {key: _typed(element, arguments[1], f"{where}[{key!r}]") for key, element in value.items()}
    raise ValueError(f"{where.lstrip('.')} is " + ("missing" if value is None else f"malformed: {value!r:.60}"))


_FIELDS: dict[type, dict[str, Any]] = {
    kind: typing.get_type_hints(kind) for kind in (Build, GateRecord, WarningRecord, LibraryUse, Selected, Result, Run)
}
_OPTIONAL_FIELDS = {
    *("error_class", "phase", "parameters", "missing_module", "library_use", "repeats", "via"),
    *("warnings", "registry", "selected", "sources"),
}
