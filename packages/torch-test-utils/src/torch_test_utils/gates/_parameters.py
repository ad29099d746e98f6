"""Converts a test's parameters to text, for the results file and for matching the registry's ``parameters`` key."""

from __future__ import annotations

import enum
import inspect

import pytest

from .._common.selector import parameter_text

_LENGTH_LIMIT = 60
_PARAMETERS = pytest.StashKey[dict[str, str]]()


def parameters_of(item: pytest.Item) -> dict[str, str]:
    """Map each parameter of the test ``item`` to its value as text.

    Values such as tensors, with no short and stable text, are left out.
    """
    # Cache the text, so that it stays the same even if the test modifies one of its parameters.
    if _PARAMETERS not in item.stash:
        values = getattr(getattr(item, "callspec", None), "params", {})
        texts = {name: _spelling(value) for name, value in values.items()}
        item.stash[_PARAMETERS] = {name: text for name, text in texts.items() if text and len(text) <= _LENGTH_LIMIT}
    return item.stash[_PARAMETERS]


def _spelling(value: object) -> str | None:
    kind = type(value)
    if issubclass(kind, enum.Enum) or issubclass(kind, type) or inspect.isfunction(value):
        return str(getattr(value, "name" if issubclass(kind, enum.Enum) else "__name__"))
    if kind is int and abs(value) >= 10**_LENGTH_LIMIT:  # type: ignore[arg-type]
        return None  # str() raises ValueError for an integer with thousands of digits.
    if value is None or kind in (str, int, float, bool):
        return parameter_text(value) if str(value).isprintable() else None
    if kind.__module__ == "torch" and kind.__name__ in ("dtype", "device", "layout", "memory_format"):
        return parameter_text(value)
    return None
