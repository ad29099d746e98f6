"""Communication between the main pytest process (the *parent*) and the subprocess of an isolated test (the *child*).

Everything goes through files in one temporary folder. Pipes would be worse: a full pipe blocks its writer, a grandchild
process can keep a pipe open, and pipes behave differently on Windows.
"""

from __future__ import annotations

import os
import pickle
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import pytest

CHILD_PLUGIN = "torch_test_utils.isolation._child"
FOLDER_VARIABLE = "TORCH_TEST_UTILS_ISOLATION"
STREAMS = ("stdout", "stderr")
_HEADER_SIZE = 8
_NUMBER = re.compile(r"[0-9a-fA-F]{4,}|\d+")
# The stash of each module and class holds the names of all its tests, including those that are deselected later.
COLLECTED_NAMES = pytest.StashKey[list[str]]()

EventKind = Literal["phase", "report", "subtest", "xfail marks", "warning", "clock", "stop", "error"]


@dataclass(frozen=True)
class Address:
    """Identifies a test within its file, so that the subprocess can find it.

    We cannot use the node id, because plugins such as xdist rewrite node ids.
    """

    kind: str
    names: tuple[str, ...]
    # A parameter id can differ between processes, as in `test_it[<Model at 0x7f3a>]`. The next three fields let us find
    # such a test anyway. They hold the function's name, the index of each parameter in its list of values, and the
    # names of all the function's parametrized cases.
    function: str
    indices: dict[str, int]
    variants: tuple[str, ...]

    @classmethod
    def of(cls, item: pytest.Item) -> Address:
        chain = [node for node in item.listchain() if not isinstance(node, pytest.Session | pytest.Directory)]
        callspec = getattr(item, "callspec", None)
        function = getattr(item, "originalname", item.name)
        collected = item.parent.stash.get(COLLECTED_NAMES, []) if item.parent else []
        return cls(
            kind=type(item).__name__,
            names=tuple(node.name for node in chain[1:]),
            function=function,
            indices=dict(callspec.indices) if callspec else {},
            variants=tuple(name for name in collected if name.startswith(f"{function}[")),
        )

    def find(self, items: list[pytest.Item]) -> pytest.Item | None:
        addresses = {item: Address.of(item) for item in items}
        siblings = {
            item: other
            for item, other in addresses.items()
            if (other.kind, other.names[:-1], other.function) == (self.kind, self.names[:-1], self.function)
        }
        by_name = [item for item, other in siblings.items() if other.names == self.names]
        by_position = [item for item, other in siblings.items() if self._was_renamed_to(other)]
        return next(iter(by_name + by_position), None)

    def _was_renamed_to(self, other: Address) -> bool:
        """Tell whether ``other`` is this same test under a parameter id that differs only in numbers, such as an
        address.

        The parameters must have the same indices. That alone is not enough, because the subprocess may have collected a
        different list of parameters.
        """
        return (
            self.indices == other.indices
            and len(self.variants) == len(other.variants)
            and other.names[-1] not in self.variants
            and _NUMBER.sub("0", self.names[-1]) == _NUMBER.sub("0", other.names[-1])
        )


@dataclass(frozen=True)
class Job:
    """The instructions that the main pytest process gives to the subprocess of an isolated test."""

    path: str
    address: Address
    timeout: float | None
    basetemp: str
    # True if the subprocess writes its output to the `Channel` files, and false if it writes to the terminal.
    captured: bool
    # Values that the subprocess forces on these pytest options, regardless of its command line.
    options: dict[str, object]
    # The parent's `config.workerinput`, if the parent is a worker of pytest-xdist.
    workerinput: dict[str, Any] | None
    # The number of this attempt, starting from 1, if pytest-rerunfailures is running the test.
    attempt: int | None
    # A random number that the subprocess and its descendants inherit, so that we can find and kill them. See
    # processes/_family.py.
    mark: int
    parent_pid: int


@dataclass(frozen=True)
class Event:
    kind: EventKind
    data: Any
    # How many bytes the child had written to stdout and stderr when it sent this event. The parent uses these counts to
    # tell which output belongs to setup, call and teardown.
    offsets: tuple[int, ...]


class Channel:
    """The files through which an isolated test's subprocess and its parent communicate."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.job = folder / "job"
        self.crash_stack = folder / "crash"
        self.hang_stack = folder / "hang"
        self.error = folder / "error"
        self.log = folder / "log"
        self.terminal = folder / "terminal"
        self.streams = [folder / name for name in STREAMS]
        self.events = folder / "events"
        self._position = 0

    def create(self, job: Job) -> None:
        self.job.write_bytes(pickle.dumps(job))
        for path in (
            self.crash_stack,
            self.hang_stack,
            self.error,
            self.log,
            self.terminal,
            self.events,
            *self.streams,
        ):
            path.touch()

    def offsets(self) -> tuple[int, ...]:
        return tuple(path.stat().st_size for path in self.streams)

    def receive(self) -> list[Event]:
        """Return the events that the subprocess has finished writing since the last call."""
        events = []
        with self.events.open("rb") as file:
            file.seek(self._position)
            while len(header := file.read(_HEADER_SIZE)) == _HEADER_SIZE:
                size = int.from_bytes(header, "big")
                if len(body := file.read(size)) < size:
                    break
                events.append(pickle.loads(body))
                self._position = file.tell()
        return events


class Sender:
    """Sends events from the subprocess to its parent.

    The files are opened before the test starts, because the test may monkeypatch functions such as ``open``.
    """

    def __init__(self, channel: Channel) -> None:
        self._events = os.open(channel.events, os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0))
        self._streams = [os.open(path, os.O_RDONLY) for path in channel.streams]

    def send(self, kind: EventKind, data: object = None) -> None:
        body = pickle.dumps(Event(kind, data, tuple(os.fstat(stream).st_size for stream in self._streams)))
        os.write(self._events, len(body).to_bytes(_HEADER_SIZE, "big") + body)


def read_text(path: Path, start: int = 0, stop: int | None = None) -> str:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(-1 if stop is None else max(stop - start, 0)).decode(errors="replace").replace("\r\n", "\n")
