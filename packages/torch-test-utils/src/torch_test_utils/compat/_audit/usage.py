"""Decides whether a gate (a skip or xfail rule) in the registry is still used by some test.

pytest may not have collected every test: path arguments, ``--ignore``, a module that skips itself, and a project's own
options (such as ``--dtype``) all leave tests out. A gate is reported as unused only if it cannot apply to any of those
tests either.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property

from ..._common.gate import Gate
from ..._common.selector import Selector, function_of, lineage, literal_id
from .inventory import Inventory, read_source, source_files


class Usage:
    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory

    def is_marked(self, gate: Gate) -> bool:
        """Tell whether a marker for ``gate`` is on a collected test, or may be on a test that was not collected."""
        tests = self.inventory.tests
        # A registry entry without torch versions only describes an issue. It counts as used if any torch_xfail or
        # torch_skip marker names that issue.
        if gate.torch is None and gate.case is None and any(other.issue == gate.issue for other in tests):
            return True
        return gate.portable() in tests or self._is_quoted(gate)

    def is_out_of_sight(self, gate: Gate) -> bool:
        """Tell whether ``gate`` applies to none of the collected tests, but may apply to a test that pytest left
        out.
        """
        if gate.torch is None or gate.portable() in self.inventory.tests:
            return False
        return any(map(self._may_match, gate.selector.patterns)) if gate.selector else self._is_quoted(gate)

    def stale_patterns(self, gate: Gate) -> Iterator[str]:
        """Yield a message for each pattern in the ``tests`` key of ``gate`` that matches no test."""
        if gate.selector is None:
            return
        tests = self.inventory.tests.get(gate.portable(), [])
        holders = {name for test in tests for name in lineage(test)}
        condition = f" with {gate.selector.parameters}" if gate.selector.parameters else ""
        for pattern in gate.selector.patterns:
            literal = literal_id(pattern)
            matches = literal in holders if literal else any(map(Selector((pattern,)).selects, tests))
            if not matches and not self._may_match(pattern):
                yield f"{pattern} matches no test{condition}"

    def _may_match(self, pattern: str) -> bool:
        """Tell whether ``pattern``, a test id with wildcards, may match a test that pytest did not collect."""
        inventory = self.inventory
        path = pattern.partition("::")[0]
        literal = literal_id(path)
        if literal and literal not in inventory.collected and (inventory.root / literal).is_file():
            return True
        if not literal and path == pattern and not path.endswith(".py"):
            # A pattern such as `tests/*_slow` can match the end of a test's name as well as a path. So compare only the
            # part before the first wildcard with the names of modules.
            path = path.partition("*")[0] + "*"
        if any(map(Selector((path,)).selects, self._uncollected)):
            return True
        return inventory.has_options and any(map(Selector((function_of(pattern),)).selects, inventory.generated))

    def _is_quoted(self, gate: Gate) -> bool:
        """Tell whether the issue and case names of ``gate`` appear as string literals in one of `_unseen_sources`.

        pytest may not have seen all the markers in those files, so we fall back on a text search.
        """
        names = [re.compile(f"""["']{re.escape(name)}["']""") for name in (gate.issue, gate.case) if name]
        return any(all(name.search(source) for name in names) for source in self._unseen_sources)

    @cached_property
    def _files(self) -> list[str]:
        """The project's test modules and conftest files."""
        root, patterns = self.inventory.root, [*self.inventory.test_files, "conftest.py"]
        found = (path for path in source_files(root) if any(map(path.match, patterns)) and path.is_file())
        return [path.relative_to(root).as_posix() for path in found]

    @cached_property
    def _uncollected(self) -> list[str]:
        modules = [name for name in self._files if not name.endswith("conftest.py")]
        return [name for name in (*modules, *self.inventory.skipped_modules) if name not in self.inventory.collected]

    @cached_property
    def _unseen_sources(self) -> list[str]:
        names = {*self._uncollected, *(self._files if self.inventory.has_options else ())}
        return [read_source(path) for name in names if (path := self.inventory.root / name).is_file()]
