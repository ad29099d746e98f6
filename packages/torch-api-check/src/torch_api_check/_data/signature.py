"""Parses the function signatures that `_recorder.signatures` writes into the database."""

import functools
from typing import NamedTuple


class Signature(NamedTuple):
    positional: tuple[str, ...] | None
    """The parameters that can be given by position, in order. None for a C++ function, whose overloads differ."""
    keywords: frozenset[str]
    defaults: dict[str, str]
    """Maps each parameter whose default is a literal to the text of that literal."""
    takes_any_keyword: bool
    is_limited: bool
    """True if the function certainly accepts no more positional arguments than those in `positional`."""


@functools.cache
def parse(text: str) -> Signature | None:
    """Parse a recorded signature. Returns None if the signature is not known."""
    if text == "?":
        return None
    words = [word.partition("=") for word in text.removeprefix("~").split(",") if word]
    names = [name for name, _, _ in words]
    positional = names[: names.index("*")] if "*" in names else names
    keywords = names[names.index("/") :] if "/" in names else names
    return Signature(
        None if text.startswith("~") else tuple(filter(str.isidentifier, positional)),
        frozenset(filter(str.isidentifier, keywords)),
        {name: default for name, _, default in words if default not in ("", "...")},
        "**" in names,
        "!" in names,
    )
