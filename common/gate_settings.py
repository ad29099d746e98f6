"""Validates the arguments of a version marker or the keys of a registry entry, and converts them to `Gate` fields."""

from __future__ import annotations

import builtins
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from .gate import DEVICES, PLATFORMS, GateError
from .selector import Parameters, parameter_text
from .text import suggestion
from .versions import Ranges

_T = TypeVar("_T")


def read_settings(settings: Mapping[str, object], allowed: Iterable[str]) -> dict[str, Any]:
    """Validate and convert each value in ``settings``.

    Raise GateError for an invalid value or a key not in ``allowed``.
    """
    allowed = list(allowed)
    values = {}
    for key, value in settings.items():
        if key not in allowed:
            raise GateError(f"unknown key {key!r}{suggestion(key, allowed)}; expected {', '.join(allowed)}", key)
        try:
            values[key] = _READERS.get(key, _text)(value)
        except (TypeError, ValueError, OverflowError, RecursionError, re.error) as error:
            raise GateError(f"{key}: {error}", key) from error
    return values


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"expected a string that is not empty, got {value!r}")
    return value.strip()


def _issue(value: object) -> str:
    if isinstance(value, int):
        raise ValueError(f'name the repository too, as in "pytorch/pytorch#{value}"')
    return _text(value)


def _url(value: object) -> str:
    if not _text(value).startswith(("https://", "http://")):
        raise ValueError(f"expected an address that starts with https://, got {value!r}")
    return _text(value)


def _ranges(subject: str) -> Callable[[object], Ranges]:
    def read(value: object) -> Ranges:
        ranges = Ranges.parse(value, subject)
        for specifier in ranges.specifiers:
            if specifier.is_empty():
                raise ValueError(
                    f'no version matches {str(specifier)!r}: a comma means "and". '
                    'For separate ranges give a list, as in ["<2.4", ">=2.7"]'
                )
        return ranges

    return read


def _boolean(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"expected true or false, without quotes, got {value!r}")
    return value


def _test_pattern(value: object) -> str:
    # Normalise the path as pytest does in a test id: forward slashes, even on Windows, and no leading `./`.
    path, separator, rest = _text(value).partition("::")
    return re.sub(r"\\(?!\*)", "/", path).removeprefix("./").rstrip("/") + separator + rest


def _parameters(value: object) -> Parameters:
    if not isinstance(value, dict):
        return Parameters(id_parts=_one_or_more(_parameter)(value))
    if not value:
        raise ValueError("the table is empty")
    named = {name: _one_or_more(_parameter)(values) for name, values in value.items()}
    return Parameters(named=tuple((name, tuple(map(parameter_text, texts))) for name, texts in named.items()))


def _parameter(value: object) -> str:
    if not isinstance(value, str | int | float):
        raise ValueError(f'expected a value such as "float16", or a table such as {{ dtype = "float16" }}: {value!r}')
    return str(float(value) if isinstance(value, float) else value)


def _exception(value: object) -> type[BaseException] | str:
    if isinstance(value, str) and re.fullmatch(r"\w+(\.\w+)+", value):
        return value
    kind = getattr(builtins, value, None) if isinstance(value, str) else value
    if not (isinstance(kind, type) and issubclass(kind, BaseException)):
        raise ValueError(
            f"{value!r} is not an exception class, the name of a built-in one, "
            'or a full name such as "torch_test_utils.Crashed"'
        )
    return kind


def _pattern(value: object) -> re.Pattern[str]:
    if isinstance(value, re.Pattern):
        return value
    _text(value)
    # Compile the unstripped value, since a space at either end is part of the regular expression.
    return re.compile(str(value))


def _choice(meanings: Mapping[str, str]) -> Callable[[object], str]:
    def read(value: object) -> str:
        if _text(value).lower() not in meanings:
            raise ValueError(f"expected one of {', '.join(dict.fromkeys(meanings.values()))}, got {value!r}")
        return meanings[_text(value).lower()]

    return read


def _one_or_more(read: Callable[[object], _T]) -> Callable[[object], tuple[_T, ...]]:
    def read_all(value: object) -> tuple[_T, ...]:
        values = tuple(value) if isinstance(value, list | tuple) else (value,)
        if not values:
            raise ValueError("the list is empty")
        return tuple(map(read, values))

    return read_all


_READERS: dict[str, Callable[[object], object]] = {
    "action": _choice({"xfail": "xfail", "skip": "skip"}),
    "device": _one_or_more(_choice({name: name for name in DEVICES})),
    "fixed_by": _one_or_more(_issue),
    "issue": _issue,
    "match": _pattern,
    "parameters": _parameters,
    "platform": _one_or_more(_choice(PLATFORMS)),
    "python": _ranges("Python"),
    "raises": _one_or_more(_exception),
    "related": _one_or_more(_issue),
    "spec": _ranges("torch"),
    "strict": _boolean,
    "tests": _one_or_more(_test_pattern),
    "torch": _ranges("torch"),
    "untested": _ranges("torch"),
    "url": _url,
}
