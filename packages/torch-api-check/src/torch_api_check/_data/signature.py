"""Reading the signatures that `_recorder.signatures` writes."""

import functools
from typing import NamedTuple


class Signature(NamedTuple):
    positional: tuple[str, ...] | None
    """The parameters that can be given by position, in order. None for a C++ function, whose overloads differ."""
    keywords: frozenset[str]
    defaults: dict[str, str]
    """The defaults that are literals."""
    takes_any_keyword: bool
    is_limited: bool
    """Whether it certainly takes no positional argument beyond `positional`."""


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
