"""What an evaluation computes with, besides Python's own strings, numbers and containers.

*Traits* are facts about an evaluation, such as that it read the version.
"""

import ast
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from .._names.meanings import Foreign, OwnClass, TorchName
from .._names.other_packages import tells_of_torch
from .._source.scopes import Scope


@dataclass(frozen=True)
class Unknown:
    unsure: bool = False
    """Whether it depends on torch's version or features, in a way that could not be worked out."""
    truth: bool | None = None
    """Known for a value such as ``x and False``, which is false whatever x is."""


UNKNOWN = Unknown()
UNSURE = Unknown(unsure=True)


class TorchValue(TorchName):
    """A value of torch's that may be None or false, such as ``torch.version.hip``."""


@dataclass(eq=False, repr=False)
class Frame:
    """The state of one run through a scope."""

    scope: Scope
    position: tuple[int, int] | None = None
    """The place in the source at which to look up a variable that the frame lacks. None means the scope's end."""
    only: str | None = None
    """If set, only the statements that bind this name run."""
    outer: "Frame | None" = None
    variables: dict[str, tuple[Any, int]] = field(default_factory=dict)
    """Each value with the evaluation's traits at the time that it was stored."""
    is_call: bool = False
    """Whether the whole function is running, so that `variables` has all of its variables."""
    depth_of_try: int = 0
    returned: list[Any] = field(default_factory=list)
    """What each path that has returned gave."""
    returns_unsure: bool = False


@dataclass(frozen=True)
class OwnFunction:
    scope: Scope
    lambda_: ast.Lambda | None = None
    """If set, the function is this lambda, written in `scope`."""
    outer: Frame | None = None
    arguments: tuple[Any, ...] = ()
    """Already supplied, by binding a method or by ``functools.partial``."""


@dataclass(frozen=True)
class Method:
    """A method of a plain value, such as ``"2.4".split``."""

    owner: Any
    name: str


@dataclass(frozen=True)
class SkipMarker:
    """A decorator that skips a test if `condition` is true."""

    condition: Any


class Raised(Exception):
    """The evaluated code raises an exception of this name."""

    def __init__(self, name: str, on_purpose: bool = False) -> None:
        """`on_purpose` is true for a ``raise``, an ``assert`` or an exit, and false for an operation that failed."""
        super().__init__(name, on_purpose)
        self.name, self.on_purpose = name, on_purpose


NOT_KNOWN = object()
"""What a search gives if it finds nothing, such as for a variable that no statement has set."""


class TorchVersion(str):
    """A string that compares as ``torch.__version__`` does: by version, with strings, tuples and version objects."""

    __hash__ = str.__hash__

    def _order(self, other: object) -> int:
        ours = Version(self)
        theirs = Version(".".join(map(str, other)) if isinstance(other, (tuple, list)) else str(other))
        return (ours > theirs) - (ours < theirs)

    def __eq__(self, other: object) -> bool:
        try:
            return self._order(other) == 0
        except ValueError:
            return str.__eq__(self, other) is True

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __lt__(self, other: object) -> bool:
        return self._order(other) < 0

    def __le__(self, other: object) -> bool:
        return self._order(other) <= 0

    def __gt__(self, other: object) -> bool:
        return self._order(other) > 0

    def __ge__(self, other: object) -> bool:
        return self._order(other) >= 0


CONTAINERS = (tuple, list, set, frozenset)
_SCALARS = (type(None), int, float, str, slice, Version, SpecifierSet, re.Pattern, re.Match)
_MAX_SIZE = 2000


def size(value: object, limit: int = _MAX_SIZE) -> int:
    """About how many items and characters a value holds. Counting stops soon after `limit`."""
    if isinstance(value, (*CONTAINERS, dict)):
        total = 1
        for item in value.items() if isinstance(value, dict) else value:
            if total > limit:
                break
            total += size(item, limit - total)
        return total
    return 1 + (len(value) if isinstance(value, str) else value.bit_length() // 8 if isinstance(value, int) else 0)


def bounded(value: Any) -> Any:
    """The value, unless it is so large that computing with it could take long."""
    return value if size(value) <= _MAX_SIZE else UNKNOWN


def is_plain(value: object) -> bool:
    """Whether the value is fully known and of one of Python's or packaging's own types."""
    if isinstance(value, dict):
        return all(map(is_plain, value.items()))
    return all(map(is_plain, value)) if isinstance(value, CONTAINERS) else isinstance(value, _SCALARS)


def is_unsure(value: object) -> bool:
    if isinstance(value, CONTAINERS):
        return any(map(is_unsure, value))
    return value.unsure if isinstance(value, Unknown) else isinstance(value, Foreign) and tells_of_torch(value.name)


def truth(value: object) -> bool | None:
    if isinstance(value, Unknown):
        return value.truth
    if isinstance(value, (Foreign, TorchValue)) or (isinstance(value, OwnClass) and value.is_instance):
        return None
    return bool(value)


def negated(value: object) -> Any:
    known = truth(value)
    return Unknown(is_unsure(value)) if known is None else not known


def join(first: Any, second: Any, unsure: bool = False) -> Any:
    """What is known of a value that is one of the two. `unsure` says that torch's version decides which."""
    if type(first) is type(second):
        if first == second:
            return first
        if isinstance(first, tuple) and len(first) == len(second):
            return tuple(join(a, b, unsure) for a, b in zip(first, second, strict=True))
        if isinstance(first, dict) and first.keys() == second.keys():
            return {key: join(first[key], second[key], unsure) for key in first}
    agreed = truth(first) if truth(first) == truth(second) else None
    return Unknown(unsure or is_unsure(first) or is_unsure(second), agreed)


def join_all(values: Sequence[Any], unsure: bool = False) -> Any:
    return functools.reduce(lambda first, second: join(first, second, unsure), values)
