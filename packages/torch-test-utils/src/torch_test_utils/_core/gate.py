"""A gate: what is expected of a test on some torch releases, whether a marker or the registry says so."""

from __future__ import annotations

import builtins
import pkgutil
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from .build import PLATFORM, PLATFORMS, installed_build
from .results import GateRecord
from .text import suggestion
from .versions import Specifier, installed_release

DEVICES = ("cpu", "cuda")
GITHUB_ISSUE = re.compile(r"([\w.-]+/[\w.-]+)#([0-9]+)", re.ASCII)


class GateError(ValueError):
    """A gate or the registry is malformed. ``key`` is the setting at fault, if one is."""

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key


@dataclass(frozen=True)
class Gate:
    place: str
    """File and line, for whoever has to edit it."""
    action: str
    """``xfail``, ``skip``, or ``track`` for a registry entry that names no versions."""
    issue: str | None = None
    url: str | None = None
    reason: str = ""
    case: str | None = None
    registered: bool = False
    torch: Specifier | None = None
    # Wrong results and torch's own errors. An ImportError or a misspelt name must not pass for the bug.
    raises: tuple[type[BaseException] | str, ...] = (AssertionError, RuntimeError)
    match: re.Pattern[str] | None = None
    device: tuple[str, ...] = ()
    platform: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.issue} ({self.case})" if self.case else self.issue or "no issue"

    @property
    def scope(self) -> str:
        versions = f"torch {self.torch}" if self.torch and self.torch.clauses else "every torch"
        return versions + "".join(f" on {' or '.join(names)}" for names in (self.device, self.platform) if names)

    @property
    def expectation(self) -> str:
        kinds = " or ".join(map(_name_of, self.raises))
        return f"{kinds} matching {self.match.pattern!r}" if self.match else kinds

    def portable(self) -> Gate:
        """Return the gate with names in place of classes, for a process that cannot import them."""
        return replace(self, raises=tuple(map(_name_of, self.raises)))

    def record(self) -> GateRecord:
        return GateRecord(self.action, self.issue and self.name, self.url, self.scope, self.reason)

    def applies(self, device: str) -> bool:
        return (
            self.torch is not None
            and (not self.device or device in self.device)
            and (not self.platform or PLATFORM in self.platform)
            and installed_build() is not None
            and self.torch.matches(installed_release())
        )

    def exception_types(self) -> tuple[type[BaseException], ...]:
        """Import what ``raises`` names. Call it only where the gate applies: other releases may lack the class."""
        return tuple(self._imported(kind) if isinstance(kind, str) else kind for kind in self.raises)

    def _imported(self, name: str) -> type[BaseException]:
        try:
            kind = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise GateError(f"{self.place}: raises: cannot import {name}: {error}") from error
        if not (isinstance(kind, type) and issubclass(kind, BaseException)):
            raise GateError(f"{self.place}: raises: {name} is not an exception class")
        return kind


def _name_of(kind: type[BaseException] | str) -> str:
    return kind if isinstance(kind, str) else kind.__name__


def link_to(issue: str | None) -> str | None:
    if found := GITHUB_ISSUE.fullmatch(issue or ""):
        return f"https://github.com/{found[1]}/issues/{found[2]}"  # GitHub redirects for a pull request
    return issue if issue and issue.startswith(("https://", "http://")) else None


def read_settings(settings: Mapping[str, object], allowed: Iterable[str]) -> dict[str, Any]:
    """Check a marker's arguments or a registry table, and convert them to what `Gate` holds."""
    allowed = list(allowed)
    values = {}
    for key, value in settings.items():
        if key not in allowed:
            raise GateError(f"unknown key {key!r}{suggestion(key, allowed)}; expected {', '.join(allowed)}", key)
        try:
            values[key] = _READERS.get(key, _text)(value)
        except (TypeError, ValueError, re.error) as error:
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


def _range(value: object) -> Specifier:
    specifier = Specifier.parse(value)
    if specifier.is_empty():
        raise ValueError(f'no version matches {value!r}: a comma means "and". Use one gate for each range')
    return specifier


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
    return re.compile(str(value))


def _choice(meanings: Mapping[str, str]) -> Callable[[object], str]:
    def read(value: object) -> str:
        if _text(value).lower() not in meanings:
            raise ValueError(f"expected one of {', '.join(dict.fromkeys(meanings.values()))}, got {value!r}")
        return meanings[_text(value).lower()]

    return read


def _one_or_more(read: Callable[[object], object]) -> Callable[[object], tuple[object, ...]]:
    def read_all(value: object) -> tuple[object, ...]:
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
    "platform": _one_or_more(_choice(PLATFORMS)),
    "raises": _one_or_more(_exception),
    "related": _one_or_more(_issue),
    "spec": _range,
    "torch": _range,
    "url": _url,
}
