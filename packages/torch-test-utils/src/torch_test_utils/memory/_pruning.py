"""Removes stale memory baselines. A baseline is removed only if this pytest session proves that no test uses it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

from ._baseline_file import Baselines


@dataclass
class Evidence:
    """The facts from one pytest session that decide which memory baselines are still in use."""

    members: dict[str, set[str]] = field(default_factory=dict)
    """Maps each file and class that was collected without an error or skip to the ids of its direct children."""
    passed: set[str] = field(default_factory=set)
    """The ids of the tests whose test function passed."""
    incomplete: set[str] = field(default_factory=set)
    """The ids of the tests in which any phase or subtest failed or was skipped."""
    measured: set[str] = field(default_factory=set)
    """The names of the baselines that a test compared with or recorded."""
    devices: set[str] = field(default_factory=lambda: {"cpu"})
    """The devices that this session was able to use, named as in the baselines file."""


def prune(baselines: Baselines, evidence: Evidence, root: Path, minor: str) -> list[str]:
    """Remove the stale entries from ``baselines`` in place, and return a description of each removal.

    If a test's file, class or function no longer exists, its whole entry is removed. A parametrized case or a named
    block, however, may exist only on some torch versions or devices. If one of those is missing, we remove only its
    numbers for the torch version ``minor`` and for the devices that this session used.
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
        """Tell whether the baseline ``name`` went unused in this session, although its test function still exists.

        Either its parametrized case was not collected, or the test passed without measuring that block.
        """
        prefixes = set(_prefixes(name))
        return not prefixes.isdisjoint(self._ran_fully) or any(
            prefixes.isdisjoint(self._evidence.members[parent]) for parent in self._collected_parents(name)
        )

    def _collected_parents(self, name: str) -> Iterator[str]:
        return (prefix for prefix in _prefixes(name) if prefix != name and prefix in self._functions)


def _prefixes(name: str) -> Iterator[str]:
    """Yield each ``::``-separated prefix of the baseline ``name``. One of them is the id of its test.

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
