"""The results file: the outcome of each test in one pytest run on one torch build.

The fields in `_OPTIONAL_FIELDS` are left out where they are None. A reader that does not know them ignores them
and still reads the rest correctly, so they need no format number of their own.
"""

from __future__ import annotations

import contextlib
import json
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
from .build import PLATFORM, Build
from .causes import Cause, cause_of

FORMAT = 1
KIND = "torch-test-utils results"
MAX_BYTES = 256 * MIB
OUTCOMES = ("not run", "skipped", "passed", "xfailed", "xpassed", "error", "failed")
"""From best to worst. A test's outcome is the worst among its setup, call, teardown and subtests."""
FAILURES = ("failed", "error")
BAD_OUTCOMES = (*FAILURES, "xpassed", "not run")
MISUSE = "pytest.UsageError"
"""Stands for the exception class when pytest refuses a test as it is written. No gate can expect that."""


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
    """``collect`` for a module or class that could not be collected, ``teardown``, or ``crash``. Otherwise None."""
    parameters: dict[str, str] | None = None

    @property
    def cause(self) -> Cause:
        return cause_of(self.message, self.error_class)


@dataclass
class Run:
    torch: Build | None
    python: str
    platform: str
    machine: str
    device: str
    gpu: str | None
    started: str
    problems: list[str]
    """Why the run is incomplete: it was interrupted, say, or a module did not import."""
    tests: dict[str, Result]
    warnings: list[WarningRecord] | None = None
    """None if the run did not record any, as opposed to having none."""
    registry: str | None = None
    """The registry's path as seen from the folder in which pytest was started, unless it is the default one."""

    @property
    def totals(self) -> Counter[str]:
        return Counter(result.outcome for result in self.tests.values())

    @property
    def clean(self) -> bool:
        return not self.problems and not any(result.outcome in BAD_OUTCOMES for result in self.tests.values())


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def unfinished_run(torch: str, python: str, problem: str, *, device: str = "cpu", platform: str = PLATFORM) -> Run:
    """Describe a run that never reached pytest, such as one whose torch did not install. ``problem`` says why."""
    return Run(Build(torch), python, platform, machine(), device, None, now(), [problem], {})


def is_replaceable(path: Path) -> bool:
    """Guard against `pytest --torch-results tests/test_model.py`, where the option's value was forgotten."""
    if not path.is_file():
        return not path.exists()
    with contextlib.suppress(OSError), path.open("rb") as file:
        start = file.read(100)
        return path.suffix == ".json" or not start or KIND.encode() in start
    return False


def write_run(run: Run, path: Path) -> None:
    document = {"kind": KIND, "format": FORMAT, "clean": run.clean, **_members(run)}
    write_atomically(path, json.dumps(document, indent=1, default=_members) + "\n")


def _members(record: Any) -> dict[str, Any]:
    values = {name: getattr(record, name) for name in _FIELDS[type(record)]}
    return {name: value for name, value in values.items() if value is not None or name not in _OPTIONAL_FIELDS}


def read_run(path: Path, shared: dict[str, Result] | None = None) -> Run:
    """Raise ValueError, or its subclass NotResults, if the file is not what `write_run` writes.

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
    run: Run = _typed(document | {"tests": {}}, Run, "")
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
    kind: typing.get_type_hints(kind) for kind in (Build, GateRecord, WarningRecord, Result, Run)
}
_OPTIONAL_FIELDS = ("error_class", "phase", "parameters", "warnings", "registry", "via")
