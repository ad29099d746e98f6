"""Operations on fully known values, both as Python performs them and as their author meant them.

A few operations go wrong on version strings: ``"2.10" < "2.5"`` is true, and ``"2.10.0"[:3]`` is ``"2.1"``. Each has a
function ``*_as_meant`` here that treats the parts as numbers. A version check is wrong on the releases where that
function and Python give different answers.
"""

import ast
import operator
import re
from collections.abc import Callable
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from .._data.releases import numbers
from .values import CONTAINERS, UNKNOWN, UNSURE, Method, Raised, TorchVersion, bounded, is_plain

COMPARISONS: dict[type, str] = {
    ast.Lt: "lt", ast.LtE: "le", ast.Eq: "eq", ast.NotEq: "ne", ast.GtE: "ge", ast.Gt: "gt",
}  # fmt: skip
ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.BitAnd: operator.and_, ast.BitOr: operator.or_,
}  # fmt: skip
_METHODS: dict[type, str] = {
    str: "split rsplit partition rpartition strip lstrip rstrip lower upper replace startswith endswith join isdigit "
    "isnumeric isdecimal removeprefix removesuffix find index count",
    dict: "get keys values items",
    re.Match: "group groups groupdict",
    re.Pattern: "match search fullmatch findall split",
    SpecifierSet: "contains",
}
_VERSION_FIELDS = {"release", "major", "minor", "micro", "base_version", "public"}
# Only final torch releases are checked, never nightlies, so for torch's version these fields are false or None.
_VERSION_FIELDS |= {"is_prerelease", "is_postrelease", "is_devrelease", "pre", "post", "dev"}
_STARTS_WITH_NUMBERS = re.compile(r"\d+(\.\d+)*")
# A regular expression can take exponential time, so one from the checked code runs only if it is simple and the
# searched text is short.
_MAX_SEARCHED = 16
_MAX_REPEATS = 8
# Matches any repeated group except (\.\d+)*, which is common in version patterns.
_REPEATED_GROUP = re.compile(r"(?<!\(\\\.\\d\+)(?<!:\\\.\\d\+)\)[*+{]")


class DottedNumber(tuple[int, ...]):
    """The intended value of ``float("2.10")``: the numbers (2, 10), and not the float 2.1."""


def run(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Call `function`, which must be safe to run. Its errors become exceptions of the evaluated code (`Raised`)."""
    try:
        result = function(*arguments, **keywords)
    except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError, re.error) as error:
        raise Raised(type(error).__name__) from None
    is_view = isinstance(result, (type({}.keys()), type({}.values()), type({}.items()), zip, enumerate, reversed))
    return bounded(list(result) if is_view else result)


def arithmetic(sign: ast.operator, left: Any, right: Any) -> Any:
    both_numbers = isinstance(left, (int, float)) and isinstance(right, (int, float))
    joins = isinstance(sign, ast.Add) and all(isinstance(side, (str, tuple, list)) for side in (left, right))
    pads = isinstance(sign, ast.Mult) and isinstance(left, (tuple, list)) and isinstance(right, int) and right < 10
    if type(sign) not in ARITHMETIC or not (both_numbers or joins or pads):
        return UNKNOWN
    return run(ARITHMETIC[type(sign)], left, right)


def attribute(owner: Any, name: str) -> Any:
    if isinstance(owner, Version) and name in _VERSION_FIELDS:
        return getattr(owner, name)
    if any(isinstance(owner, kind) and name in names.split() for kind, names in _METHODS.items()):
        return Method(owner, name)
    return UNKNOWN


def call_method(method: Method, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    if isinstance(method.owner, re.Pattern):
        pattern = method.owner.pattern
        is_simple = sum(map(pattern.count, "*+{")) <= _MAX_REPEATS and not _REPEATED_GROUP.search(pattern)
        if not is_simple or any(len(str(text)) > _MAX_SEARCHED for text in [*arguments, *keywords.values()]):
            return UNSURE
    return run(getattr(method.owner, method.name), *arguments, **keywords)


def _is_version_text(value: object) -> bool:
    return isinstance(value, str) and bool(_STARTS_WITH_NUMBERS.match(value)) and len(value) < 40


def _as_numbers(value: Any) -> tuple[int, ...] | None:
    if _is_version_text(value) and not isinstance(value, TorchVersion):
        return numbers(value)
    if isinstance(value, (tuple, list)) and value and all(map(_is_version_text, value)):
        return tuple(number for part in value for number in numbers(part))
    return None


def compare_as_meant(sign: str, left: Any, right: Any) -> bool | None:
    """Compare two versions by their numbers. Returns None if Python's own comparison cannot go wrong on them."""
    if isinstance(left, DottedNumber) or isinstance(right, DottedNumber):
        sides = [side if isinstance(side, DottedNumber) else (*numbers(str(side)), 0)[:2] for side in (left, right)]
        return bool(getattr(operator, sign)(*sides))
    first, second = _as_numbers(left), _as_numbers(right)
    if first is None or second is None or sign in ("eq", "ne"):
        return None
    return bool(getattr(operator, sign)(first, second))


def float_as_meant(text: Any) -> DottedNumber | None:
    return DottedNumber(numbers(text)) if _is_version_text(text) and re.fullmatch(r"\d+\.\d+", text) else None


def starts_with_as_meant(text: Any, prefixes: Any) -> bool | None:
    """Evaluate ``text.startswith(prefixes)`` on whole numbers, so that "2.10" does not start with "2.1".

    ``"2.1" in version`` is evaluated in the same way. Returns None unless `text` and all `prefixes` are versions.
    """
    prefixes = prefixes if isinstance(prefixes, tuple) else (prefixes,)
    if not (_is_version_text(text) and all(_is_version_text(prefix) and "." in prefix for prefix in prefixes)):
        return None
    return any(re.match(rf"{re.escape(prefix)}(?:(?<=\D)|(?!\d))", text) for prefix in prefixes)


def subscript_as_meant(text: Any, index: Any) -> str | None:
    """Return ``text[index]`` for a version string without cutting a number, so ``"2.10.0"[:3]`` gives "2.10"."""
    if not _is_version_text(text):
        return None
    if isinstance(index, int) and 0 <= index < len(text):
        index = slice(index, index + 1)
    if not (isinstance(index, slice) and index.step is None and isinstance(index.stop, int) and index.stop > 0):
        return None
    part: str = text[index]
    rest = re.match(r"\d*", text[index.stop :])
    return part + rest[0] if rest and part[-1:].isdigit() else part


def changed(container: Any, method: str, arguments: list[Any]) -> Any:
    """Call the mutating `method` on a copy of `container`, a list, set or dict, and return the copy."""
    if not isinstance(container, (list, set, dict)) or not is_plain(arguments[:1]):
        return UNKNOWN
    copy = container.copy()
    if not hasattr(copy, method):
        return UNKNOWN
    run(getattr(copy, method), *arguments)
    return bounded(copy)


def items(value: Any) -> list[Any] | None:
    """Return the items that a loop over `value` yields, or None if they are not known."""
    return list(value) if isinstance(value, (*CONTAINERS, dict, str)) else None
