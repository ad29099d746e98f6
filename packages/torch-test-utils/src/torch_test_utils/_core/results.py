"""The results file: what one pytest run on one torch build came to."""

from __future__ import annotations

import contextlib
import json
import types
import typing
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .build import Build
from .files import MIB, read_json, write_atomically

FORMAT = 1
KIND = "torch-test-utils results"
OUTCOMES = ("not run", "skipped", "passed", "xfailed", "xpassed", "error", "failed")
"""Of the outcomes of a test's phases and subtests, the last in this list is the test's."""
BAD_OUTCOMES = ("failed", "error", "xpassed", "not run")
MISUSE = "pytest.UsageError"
"""Stands for the exception class when pytest refuses a test as it is written. No gate can expect that."""
MAX_BYTES = 256 * MIB


class NotResults(ValueError):
    """The file is JSON, but some other program's."""


@dataclass(frozen=True)
class GateRecord:
    action: str
    issue: str | None
    url: str | None
    scope: str
    reason: str


@dataclass
class Result:
    outcome: str = "not run"
    message: str = ""
    device: str | None = None
    """The device that the test asked for and ran on."""
    gates: list[GateRecord] = field(default_factory=list)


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
    """Why the run proves less than its tests suggest: it was interrupted, say, or a module did not import."""
    tests: dict[str, Result]

    @property
    def totals(self) -> Counter[str]:
        return Counter(result.outcome for result in self.tests.values())

    @property
    def clean(self) -> bool:
        return not self.problems and not any(result.outcome in BAD_OUTCOMES for result in self.tests.values())


def is_replaceable(path: Path) -> bool:
    """Guard against `pytest --torch-results tests/test_model.py`, where the value was forgotten."""
    if not path.is_file():
        return not path.exists()
    with contextlib.suppress(OSError), path.open("rb") as file:
        start = file.read(100)
        return path.suffix == ".json" or not start or KIND.encode() in start
    return False


def write_run(run: Run, path: Path) -> None:
    document = {"kind": KIND, "format": FORMAT, "clean": run.clean, **asdict(run)}
    write_atomically(path, json.dumps(document, indent=1) + "\n")


def read_run(path: Path) -> Run:
    """Raise ValueError, or its subclass NotResults, if the file is not what `write_run` writes."""
    try:
        document = read_json(path, MAX_BYTES)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is empty, cut short or not JSON ({error}); run the tests again or remove it") from error
    if not isinstance(document, dict) or document.get("kind") != KIND:
        raise NotResults("it was not written by pytest --torch-results")
    version = _typed(document.get("format"), int, "format")
    if version > FORMAT:
        raise ValueError(f"it has format {version}, newer than {FORMAT}: upgrade torch-test-utils")
    run: Run = _typed(document, Run, "")
    for name, result in run.tests.items():
        if result.outcome not in OUTCOMES:
            raise ValueError(f"{name} has the unknown outcome {result.outcome!r}")
    return run


def _typed(value: object, kind: Any, where: str) -> Any:
    """Build a value of type ``kind`` from JSON data. Keys that a later release may add are ignored."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _typed(value, arguments[0], where)
    if origin is list and isinstance(value, list):
        return [_typed(element, arguments[0], where) for element in value]
    if origin is dict and isinstance(value, dict):
        return {key: _typed(element, arguments[1], f"{where}[{key!r}]") for key, element in value.items()}
    if kind in _FIELDS and isinstance(value, dict):
        return kind(*(_typed(value.get(key), hint, f"{where}.{key}") for key, hint in _FIELDS[kind].items()))
    if type(value) is kind:
        return value
    raise ValueError(f"{where.lstrip('.')} is " + ("missing" if value is None else f"malformed: {value!r:.60}"))


_FIELDS = {kind: typing.get_type_hints(kind) for kind in (Build, GateRecord, Result, Run)}
