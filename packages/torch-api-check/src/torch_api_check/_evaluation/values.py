"""The types of values in an evaluation, apart from Python's own strings, numbers and containers."""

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
    """True if the value depends on torch's version or features, in a way that could not be evaluated."""
    truth: bool | None = None
    """The result of ``bool(value)``, if that is known. For example, ``x and False`` is false whatever `x` is."""


UNKNOWN = Unknown()
UNSURE = Unknown(unsure=True)


class TorchValue(TorchName):
    """A setting in torch that may be None or false, such as ``torch.version.hip``."""


@dataclass(eq=False, repr=False)
class Frame:
    """The variables and other state of one run through a module, class body or function."""

    scope: Scope
    position: tuple[int, int] | None = None
    """The line and column at which to look up a variable that is not in `variables`. None means the scope's end."""
    only: str | None = None
    """If this is set, only the statements that bind the variable of this name run."""
    outer: "Frame | None" = None
    variables: dict[str, tuple[Any, int]] = field(default_factory=dict)
    """Each variable's value, and the `Evaluation.traits` bits from when it was stored, such as `READ_VERSION`."""
    is_call: bool = False
    """True if the whole function is being run, so that `variables` holds all of its local variables."""
    depth_of_try: int = 0
    import_depth: int = 0
    """How many imports were followed to get to this module, in a search for an import that fails."""
    returned: list[Any] = field(default_factory=list)
    """The return value of each path through the function that has returned so far."""
    returns_unsure: bool = False


@dataclass(frozen=True)
class OwnFunction:
    scope: Scope
    lambda_: ast.Lambda | None = None
    """If this is set, the function is this lambda, and `scope` is the scope that contains it."""
    outer: Frame | None = None
    arguments: tuple[Any, ...] = ()
    """The leading arguments that are already bound, such as ``self`` or those given to ``functools.partial``."""


@dataclass(frozen=True)
class Method:
    """A bound method of a fully known value, such as ``"2.4".split``."""

    owner: Any
    name: str


@dataclass(frozen=True)
class SkipMarker:
    """A decorator that skips a test if `condition` is true."""

    condition: Any


class Raised(Exception):
    """Signals that the evaluated code raises an exception. `name` is the name of that exception's class."""

    def __init__(self, name: str, on_purpose: bool = False) -> None:
        """`on_purpose` is true for a ``raise``, an ``assert`` or an exit, and false for an operation that failed."""
        super().__init__(name, on_purpose)
        self.name, self.on_purpose = name, on_purpose


NOT_KNOWN = object()
"""The result of a lookup that finds nothing, such as that of a variable that no statement has set."""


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
    """Estimate how many items and characters `value` holds. Counting stops soon after `limit`."""
    if isinstance(value, (*CONTAINERS, dict)):
        total = 1
        for item in value.items() if isinstance(value, dict) else value:
            if total > limit:
                break
            total += size(item, limit - total)
        return total
    return 1 + (len(value) if isinstance(value, str) else value.bit_length() // 8 if isinstance(value, int) else 0)


def bounded(value: Any) -> Any:
    """Return `value`, or `UNKNOWN` if it is so large that computing with it could be slow."""
    return value if size(value) <= _MAX_SIZE else UNKNOWN


def is_plain(value: object) -> bool:
    """Return whether `value` is fully known, and consists only of types from Python or the `packaging` library."""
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
    """Return what is known about a value that is either `first` or `second`.

    `unsure` says that torch's version decides which of the two it is.
    """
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
