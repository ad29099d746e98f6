"""Reads and writes the results file, which holds the outcome of each test in one pytest run on one torch build.

A field in `_OPTIONAL_FIELDS` is not written when it is None. Older versions of this package ignore these fields and
read the rest of the file correctly, so adding such a field does not require a new `FORMAT`.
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
"""Recorded as the exception class when pytest rejects a test as wrongly written.

Such an error is never treated as an expected failure.
"""


_OWN_START = re.compile(
    rb'\s*\{\s*"kind":\s*"torch-test-utils res'
    rb"|(<!-- Written by `torch-compat run`[^\n]*\s*)?# PyTorch compatibility\s+\*\*"
    rb"(No failure and no unexpected pass|(The run|[0-9]+ of [0-9,]+ runs) failed or did not finish)\.\*\*"
    rb'|<!doctype html>\s*<html lang="en">.*Content-Security-Policy.*<title>PyTorch compatibility</title>',
    re.DOTALL,
)


class NotResults(ValueError):
    """The file is valid JSON, but it is not one of our results files."""


@dataclass(frozen=True)
class GateRecord:
    """The stored description of a `Gate` (a version-dependent skip or xfail) that applied to a test, for reports."""

    action: str
    issue: str | None
    url: str | None
    scope: str
    reason: str
    via: str | None = None
    """How a registry entry was attached to the test: by a ``marker`` on the test, or by the ``selector`` patterns in
    the entry.

    It is None if the gate does not come from the registry.
    """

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
    """A line of the project's non-test code that uses a name or keyword argument that the installed torch lacks."""

    place: str
    name: str


@dataclass(frozen=True)
class Selected:
    """Records which of the project's tests pytest was asked to run."""

    paths: list[str]
    """The ids of the folders, modules or tests that pytest collected from. ``*`` means pytest's root directory."""
    filters: list[str]
    """The options, such as ``-k``, that filtered the tests in `paths`. They are only used in messages."""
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
    """The name of the exception class, as ``raises=`` would spell it.

    It is stored only if `message` does not start with that name.
    """
    phase: str | None = None
    """When the failure happened, in the cases where that matters, and otherwise None.

    The values are ``collect`` (a module or class could not be collected), ``teardown``, ``crash``, and ``interrupted``
    (the test was running when pytest was stopped or died).
    """
    parameters: dict[str, str] | None = None
    missing_module: str | None = None
    """The module that could not be imported, if that was the error."""
    library_use: LibraryUse | None = None
    repeats: list[Result] | None = None
    """The differing results that the test gave when it was repeated. It is None if the test ran only once."""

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
        """True if the test was repeated, and passed in some attempts but failed in others."""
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
    """The reasons why the test run is incomplete, such as an interruption or a module that failed to import."""
    tests: dict[str, Result]
    warnings: list[WarningRecord] | None = None
    """The warnings that the tests issued. It is None if warnings were not recorded."""
    registry: str | None = None
    """The path of the registry file, relative to the folder in which pytest started.

    It is None for the default path.
    """
    selected: Selected | None = None
    sources: dict[str, str | None] | None = None
    """A fingerprint of each project file at the time of the tests, by path. See `sources.snapshot`."""

    def problem(self, *kinds: Kind) -> Problem | None:
        """Return the first of `problems` whose kind is in ``kinds``, or None."""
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
    """Return a `Run` without tests, for when pytest never started (torch did not install, say).

    ``problem`` says why.
    """
    return Run(Build(torch), python, platform, machine(), device, None, now(), [problem], {})


def is_own_file(path: Path, suffixes: tuple[str, ...] = (".json", ".md", ".html")) -> bool:
    """Tell from its first bytes whether ``path`` is a results file or a report that this package wrote."""
    with contextlib.suppress(OSError):
        if path.name.endswith(suffixes) and path.is_file():
            with path.open("rb") as file:
                return bool(_OWN_START.match(file.read(1024).removeprefix(b"\xef\xbb\xbf")))
    return False


def is_replaceable(path: Path) -> bool:
    """Tell whether ``path`` is safe to overwrite: it does not exist, is empty, or is a file that this package wrote."""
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
    """Read a results file. Raise ValueError, or its subclass NotResults, if the file is not one that `write_run` wrote.

    To save memory, equal results of passed or skipped tests share one `Result` object, so the caller must not modify
    them. Pass the same ``shared`` dictionary to several calls to share those objects between files too.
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
    """Convert the JSON ``value`` to the type ``kind``, or raise a ValueError that names ``where``.

    Unknown keys are ignored, because a later version of this package may add some.
    """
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
