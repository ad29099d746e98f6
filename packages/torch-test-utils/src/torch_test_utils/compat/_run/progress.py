"""The files through which ``torch-compat run`` and its pytest plugin communicate, in a temporary folder.

The command writes a `Selection` of tests. The plugin appends one line of JSON for each event, such as the start of a
test, and `Progress` reads those lines as they arrive. Each pytest process also saves its `Notes` before it exits.
"""

from __future__ import annotations

import codecs
import contextlib
import json
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path

from ..._common.secrets import without_secrets
from ..._core.results import Result, result_from_json

JOB_VARIABLE = "TORCH_COMPAT_JOB"
EVENTS_FILE = "events.jsonl"
_SELECTION_FILE = "selection.json"
_SECONDS_BETWEEN_LINES = 15


@dataclass(frozen=True)
class Selection:
    """Which of the collected tests to run, and how."""

    shard: Sequence[int] = (1, 1)
    """The pair (shard number, number of shards). Shards are numbered from 1."""
    tests: Sequence[str] | None = None
    """The ids of the tests, classes or modules to run. None means that all tests run."""
    isolated: Sequence[str] = ()
    """The ids of tests or test functions that crashed pytest earlier. Each of these tests now runs in a subprocess."""
    start: str | None = None
    """A pytest id to collect, in place of the paths in the project's settings."""

    def save(self, folder: Path) -> None:
        (folder / _SELECTION_FILE).write_text(json.dumps(asdict(self)), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> Selection:
        return cls(**json.loads((folder / _SELECTION_FILE).read_bytes()))

    @cached_property
    def files(self) -> set[str] | None:
        return None if self.tests is None else {test.partition("::")[0] for test in self.tests}

    def isolates(self, test: str) -> bool:
        return test in self.isolated or _function(test) in self.isolated

    def after_crash(self, test: str) -> Selection:
        """Return a selection that also isolates ``test``, which has crashed pytest.

        If another case of the same function has crashed before, the whole function is isolated.
        """
        is_second = _function(test) in map(_function, self.isolated)
        return replace(self, isolated=[*self.isolated, _function(test) if is_second else test])

    def choose(self, ids: Sequence[str]) -> set[str]:
        """Return those of the collected test ``ids`` that this job should run.

        Test functions are sorted by name and assigned to the shards in turn, each with all its parametrized cases. So
        every shard computes the same split, even if tests are collected in random order or a parameter's id contains a
        memory address.

        >>> sorted(Selection(shard=(2, 2)).choose(["a.py::c", "a.py::b[1]", "a.py::a", "a.py::b[2]"]))
        ['a.py::b[1]', 'a.py::b[2]']
        """
        if self.tests is not None:
            wanted = set(self.tests)
            ids = [test for test in ids if test in wanted or not wanted.isdisjoint(_parents(test))]
        number, count = self.shard
        functions = set(sorted({_function(test) for test in ids})[number - 1 :: count])
        return {test for test in ids if _function(test) in functions}


def _function(test: str) -> str:
    path, separator, name = test.partition("::")
    return path + separator + name.partition("[")[0]


def _parents(test: str) -> list[str]:
    parts = _function(test).split("::")
    return ["::".join(parts[:length]) for length in range(1, len(parts) + 1)]


@dataclass
class Notes:
    """What the command needs to know about a pytest run, beyond its results."""

    modules: dict[str, str] = field(default_factory=dict)
    """Maps the name of each module that was imported from outside the virtual environment to its file."""
    gates: dict[str, tuple[str, str | None]] = field(default_factory=dict)
    """Maps a test id to the issue that its marker names, and to that issue's TOML heading if it is in the registry."""

    def save(self, folder: Path) -> None:
        (folder / f"notes-{os.getpid()}.json").write_text(json.dumps(asdict(self)), encoding="utf-8")

    def gather(self, folder: Path) -> None:
        """Merge the notes that each pytest process saved in ``folder`` into this object.

        With xdist there are several.
        """
        for path in folder.glob("notes-*.json"):
            with contextlib.suppress(ValueError):  # The process was killed while writing the file.
                saved = json.loads(path.read_bytes())
                self.modules |= saved["modules"]
                self.gates |= saved["gates"]


class Progress:
    """Reads the events that a running pytest logs in ``folder``, and prints a progress line.

    If ``echoed`` is the path of pytest's log, the new lines of that log are printed instead.
    """

    def __init__(self, folder: Path, echoed: Path | None = None) -> None:
        self.running: list[str] = []
        """The tests that have started and not finished."""
        self.collecting = ""
        """The module that pytest is importing, if it is still collecting the tests."""
        self._finished: dict[str, str] = {}
        self._events = _Tail(folder / EVENTS_FILE)
        self._output = _Tail(echoed) if echoed else None
        self._total, self._done = 0, 0
        self._failed: set[str] = set()
        self._started = self._shown_at = time.monotonic()
        self._width = 0

    @property
    def results(self) -> dict[str, Result]:
        """The outcome of each test that has finished."""
        return {test: result_from_json(text) for test, text in self._finished.items()}

    def update(self) -> None:
        self._read()
        now = time.monotonic()
        state = f"{self._done:,} of {self._total:,} tests" if self._total else "collecting"
        line = f"  {state}{f', {len(self._failed):,} failed' if self._failed else ''} ({now - self._started:.0f} s)"
        if self._output is None and sys.stderr.isatty():
            self._overwrite(line)
        elif self._output is None and now - self._shown_at >= _SECONDS_BETWEEN_LINES:
            print(line, file=sys.stderr, flush=True)
            self._shown_at = now

    def finish(self) -> None:
        if self._output is not None:
            print(without_secrets(self._output.rest), end="", file=sys.stderr, flush=True)
        if self._width:
            self._overwrite("")

    def _overwrite(self, line: str) -> None:
        print(f"\r{line:{self._width}}\r", end="", file=sys.stderr, flush=True)
        self._width = len(line)

    def _read(self) -> None:
        if self._output is not None:
            print(without_secrets(self._output.read()), end="", file=sys.stderr, flush=True)
        for event, value, *details in map(json.loads, self._events.read().splitlines()):
            if event == "total":
                self._total, self.collecting = value, ""
            elif event == "collect":
                self.collecting = value
            elif event == "start" and value not in self.running:
                self.running.append(value)
            elif event == "failed":
                self._failed.add(value)
            elif event == "finish" and value in self.running:
                self.running.remove(value)
                self._done += 1
                self._finished[value] = details[0]


class _Tail:
    """Follows a growing file, like ``tail -f``. Each `read` returns the complete lines added since the last call."""

    def __init__(self, path: Path) -> None:
        path.touch()
        self.rest = ""
        """The start of a line that has not ended yet."""
        self._path, self._offset = path, path.stat().st_size
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def read(self) -> str:
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                data = file.read()
        except FileNotFoundError:  # A test has deleted the file.
            return ""
        self._offset += len(data)
        lines, end, self.rest = (self.rest + self._decoder.decode(data)).rpartition("\n")
        return lines + end
