"""A torch requirement that a class states as data, for a base class or a registry to enforce."""

import ast
import re
from collections.abc import Iterable, Iterator

from .._data.releases import Timeline, numbers
from .._source.scopes import Scope

_STATES_A_MINIMUM = re.compile(r"(?<![a-z])(min|minimum|requires?|requirements?)(?![a-z])", re.IGNORECASE)
_VERSION = r"(\d{1,9}(?:\.\d{1,9})+)"


def admitted(ancestry: Iterable[Scope], timeline: Timeline) -> int:
    """The points that meet what a class or its ancestors state. An attribute hides an ancestor's of the same name."""
    minimum: tuple[int, ...] = ()
    seen: set[str] = set()
    for cls in ancestry:
        for name in filter(_STATES_A_MINIMUM.search, cls.binders.keys() - seen):
            seen.add(name)
            if value := getattr(cls.binders[name][-1], "value", None):
                minimum = max([minimum, *map(numbers, _minimums(name, value))])
    return sum(1 << index for index, point in enumerate(timeline.points) if numbers(point.version) >= minimum)


def _minimums(name: str, value: ast.expr) -> Iterator[str]:
    """The versions in ``min_versions = {"torch": "2.5"}``, ``min_torch = "2.5"`` and ``requires = ["torch>=2.5"]``."""
    if isinstance(value, ast.Dict):
        for key, item in zip(value.keys, value.values, strict=True):
            if isinstance(key, ast.Constant) and key.value == "torch":
                yield from _minimums("torch", item)
    elif isinstance(value, (ast.List, ast.Tuple, ast.Set)):
        for item in value.elts:
            yield from _minimums("", item)
    elif isinstance(value, ast.Constant) and isinstance(value.value, str):
        prefix = r"(?:torch\s*)?(?:>=)?" if "torch" in name.lower().split("_") else r"torch\s*>="
        if match := re.match(rf"{prefix}\s*{_VERSION}", value.value):
            yield match[1]
