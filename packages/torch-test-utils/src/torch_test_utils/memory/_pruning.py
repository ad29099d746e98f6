"""Removes stale baselines. An entry is stale only if this run has shown that nothing uses it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

from ._baseline_file import Baselines


@dataclass
class Evidence:
    """What a pytest run has learned about the project's tests."""

    members: dict[str, set[str]] = field(default_factory=dict)
    """For each file and class that was collected without an error or a skip: the ids of all that it holds."""
    passed: set[str] = field(default_factory=set)
    """The ids of the tests whose test function passed."""
    incomplete: set[str] = field(default_factory=set)
    """The ids of the tests of which a phase or a subtest failed or was skipped."""
    measured: set[str] = field(default_factory=set)
    """The names of the entries that were compared or recorded."""
    devices: set[str] = field(default_factory=lambda: {"cpu"})
    """The devices that this run could use, by the names that the file gives them."""


def prune(baselines: Baselines, evidence: Evidence, root: Path, minor: str) -> list[str]:
    """Remove what is stale from `baselines`, and return a line for each removal.

    An entry whose file, class or test function is gone is removed whole. A parameter or a named block, however, may
    exist only on some torch minors or devices. So if one is missing, it loses only its figures for this torch minor and
    for the devices of this run.
    """
    pruner = _Pruner(evidence, root)
    removed = []
    for name in sorted(baselines.keys() - evidence.measured):
        by_minor = baselines[name]
        if pruner.test_is_gone(name):
            del baselines[name]
            removed.append(name)
        elif minor in by_minor and pruner.is_unused_here(name):
            for device in sorted(evidence.devices & by_minor[minor].keys()):
                del by_minor[minor][device]
                removed.append(f"{name} (torch {minor}, {device})")
            if not by_minor[minor]:
                del by_minor[minor]
            if not by_minor:
                del baselines[name]
    return removed


class _Pruner:
    def __init__(self, evidence: Evidence, root: Path) -> None:
        self._evidence = evidence
        self._root = root
        self._ran_fully = evidence.passed - evidence.incomplete
        self._functions = {
            parent: {_next_name(parent, member) for member in members} for parent, members in evidence.members.items()
        }

    def test_is_gone(self, name: str) -> bool:
        file = name.partition("::")[0]
        if file not in self._functions:
            return not (self._root / file).exists()
        return any(_next_name(parent, name) not in self._functions[parent] for parent in self._collected_parents(name))

    def is_unused_here(self, name: str) -> bool:
        """Tell whether the entry's parameter was not collected, or its test passed without measuring that block."""
        prefixes = set(_prefixes(name))
        return not prefixes.isdisjoint(self._ran_fully) or any(
            prefixes.isdisjoint(self._evidence.members[parent]) for parent in self._collected_parents(name)
        )

    def _collected_parents(self, name: str) -> Iterator[str]:
        return (prefix for prefix in _prefixes(name) if prefix != name and prefix in self._functions)


def _prefixes(name: str) -> Iterator[str]:
    """Yield the ids that an entry may belong to.

    >>> list(_prefixes("a.py::test_b::forward"))
    ['a.py', 'a.py::test_b', 'a.py::test_b::forward']
    """
    return accumulate(name.split("::"), lambda head, part: f"{head}::{part}")


def _next_name(parent: str, name: str) -> str:
    """Return the class or function that follows `parent` in `name`.

    >>> _next_name("a.py", "a.py::test_b[1]::forward")
    'test_b'
    """
    return name.removeprefix(f"{parent}::").partition("::")[0].partition("[")[0]
