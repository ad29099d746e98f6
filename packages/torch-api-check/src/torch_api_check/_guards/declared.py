"""Reads a minimum torch version from a class attribute, such as ``min_torch = "2.5"``.

A base class or a registry may enforce such a minimum. The result is a `Doubt`: a possible guard that is not proved.
"""

import ast
import re
from collections.abc import Iterator

from .._data.releases import Timeline
from .._source.scopes import Scope
from .doubts import Doubt, Lack

_STATES_A_MINIMUM = re.compile(r"(?<![a-z])(min|minimum|requires?|requirements?)(?![a-z])", re.IGNORECASE)
_VERSION = r"(\d{1,9}(?:\.\d{1,9}){1,2})"


def stated_minimum(ancestry: list[Scope], timeline: Timeline) -> Doubt | None:
    """Return a `Doubt` for the torch versions below the minimum that a class states, or None if it states none.

    `ancestry` lists the class and then its base classes. The versions are not excluded outright, because nothing shows
    that the minimum is enforced.
    """
    cache, key = ancestry[0].module.cache, ("minimum", ancestry[0])
    if key not in cache:
        stated: list[Doubt] = []
        seen: set[str] = set()  # A subclass's attribute hides a base class's attribute of the same name.
        for cls in ancestry:
            for name in filter(_STATES_A_MINIMUM.search, cls.binders.keys() - seen):
                seen.add(name)
                value = getattr(cls.binders[name][-1], "value", None)
                for minimum in _minimums(name, value) if value else ():
                    reason = f"the class states torch>={minimum} in `{name}`, which may be enforced elsewhere"
                    stated.append(Doubt(timeline.matching(f"<{minimum}"), Lack.TOO_OLD, reason))
        cache[key] = max(stated, default=None)
    doubt: Doubt | None = cache[key]
    return doubt


def _minimums(name: str, value: ast.expr) -> Iterator[str]:
    """Yield the minimum torch versions that a class attribute with this `name` and `value` states.

    Examples are ``min_versions = {"torch": "2.5"}``, ``min_torch = "2.5"`` and ``requires = ["torch>=2.5"]``.
    """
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
