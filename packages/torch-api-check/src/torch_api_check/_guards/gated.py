"""The tests that torch-test-utils' registry gates by their pytest id, with no marker in their source."""

import ast
import re
from functools import cached_property
from pathlib import Path

from .._data.releases import Timeline, matches
from .._source.scopes import Scope
from .._source.settings import registry_entries


class GatedTests:
    def __init__(self, root: Path, timeline: Timeline) -> None:
        self._root, self._timeline = root, timeline

    @cached_property
    def _gates(self) -> list[tuple[re.Pattern[str], int]]:
        """A pattern of ids, and the points at which those tests are skipped or must fail."""
        gates = []
        for entry in registry_entries(self._root):
            if patterns := _strings(entry.get("tests")):
                # The source does not tell a test's parameters apart, so a gate on some of them counts for all.
                written = (re.escape(pattern.partition("[")[0].rstrip("/")) for pattern in patterns)
                ids = "|".join(re.sub(r"(\\\*)+", ".*", pattern) for pattern in written)
                gates.append((re.compile(f"(?:{ids})(?:$|/|::)"), self._points(_strings(entry.get("torch")))))
        return gates

    def _points(self, specs: list[str]) -> int:
        points = self._timeline.points
        try:
            return sum(1 << i for i, point in enumerate(points) if any(matches(spec, point.version) for spec in specs))
        except ValueError:  # pytest names the mistake when it reads the registry.
            return 0

    def at(self, scope: Scope) -> int:
        """The points at which the test, class or module that holds a scope is gated."""
        if not self._gates or not scope.module.path.is_relative_to(self._root):
            return 0
        names: list[str] = []
        while scope.parent is not None:
            assert not isinstance(scope.node, ast.Module)
            names.insert(0, scope.node.name)
            scope = scope.parent
        test = "::".join([scope.module.path.relative_to(self._root).as_posix(), *names])
        points = 0
        for pattern, gated in self._gates:
            points |= gated if pattern.match(test) else 0
        return points


def _strings(value: object) -> list[str]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]
