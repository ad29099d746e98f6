"""Finds the tests that torch-test-utils skips, or expects to fail, through its registry of gates.

A *gate* is an entry of that registry. It selects tests by their pytest id, so their source has no marker. A *point* is
one version of torch, and a set of points is an integer with one bit for each (see `_data.releases`).
"""

import ast
from functools import cached_property
from pathlib import Path

from .._common.pytest_config import project_registry
from .._common.selector import Selector, function_of
from .._common.versions import release_of
from .._data.releases import Timeline
from .._errors import reading
from .._source.scopes import Scope


class GatedTests:
    def __init__(self, root: Path, timeline: Timeline) -> None:
        self._root, self._timeline = root, timeline

    @cached_property
    def _gates(self) -> list[tuple[Selector, int]]:
        """Each gate's test selector, with the torch versions on which those tests are skipped or must fail."""
        with reading(self._root):
            registry = project_registry(self._root)
        releases = [release_of(point.version) for point in self._timeline.points]
        gates = []
        for gate in registry.selecting_gates:
            # Ignore a gate that is limited to a device, platform or Python version, since its tests still run
            # elsewhere.
            if gate.selector and gate.torch and not (gate.device or gate.platform or gate.python):
                # All cases of a parametrized test share one source, so a gate on some cases counts for the whole
                # function.
                tests = Selector(tuple(map(function_of, gate.selector.patterns)))
                gates.append((tests, sum(1 << i for i, each in enumerate(releases) if gate.torch.matches(each))))
        return gates

    def at(self, scope: Scope) -> int:
        """Return the torch versions on which a gate applies to the test, class or module that contains `scope`."""
        if not self._gates or not scope.module.path.is_relative_to(self._root):
            return 0
        names: list[str] = []
        while scope.parent is not None:
            assert not isinstance(scope.node, ast.Module)
            names.insert(0, scope.node.name)
            scope = scope.parent
        test = "::".join([scope.module.path.relative_to(self._root).as_posix(), *names])
        points = 0
        for tests, gated in self._gates:
            points |= gated if tests.selects(test) else 0
        return points
