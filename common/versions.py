"""Parses and compares ranges of torch versions, such as ``<=2.7``.

We do not use PEP 440's rules, because they are unsuitable for saying which releases have a bug. Under PEP 440, the
nightly ``2.5.0.dev20240801`` is neither ``<2.5`` nor ``>=2.5``, some vendor builds are not valid versions, and
``<=2.7`` excludes 2.7.1. Here, a comparison uses only as many numbers as it was written with. So ``<=2.7`` compares the
major and minor version, and includes every patch of 2.7.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass

Release = tuple[int, ...]
"""A version as a tuple of one to three numbers, such as (2, 7) or (2, 7, 1)."""

_COMPARISONS: dict[str, Callable[[Release, Release], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
}
_CLAUSE = re.compile(r"(==|!=|<=|>=|<|>|~=)\s*([0-9]+(?:\.[0-9]+){0,2})(\.\*)?")
_RELEASE = re.compile(r"\s*v?([0-9]+\.[0-9]+(?:\.[0-9]+)?)")
_TYPED = re.compile(r"^(===|[=!<>~]=|[<>]|)\s*v?([0-9][0-9.*]*?)(?:[-.]?(?:a|b|rc|dev|post|nv)[\w.+]*|\+[\w.]+)?$")
NUMBER_TRAP = "as a number, 2.10 would be read as 2.1"


def release_of(version: object) -> Release:
    """Return the major, minor and patch numbers that a version starts with."""
    if isinstance(version, int | float):
        raise TypeError(f"the torch version must be a string, not {version!r}: {NUMBER_TRAP}")
    found = _RELEASE.match(str(version))
    if found is None:
        raise ValueError(f"{version!r} is not a torch version: it must start with numbers such as 2.7 or 2.7.1")
    return _padded(_numbers(found[1]))


def parse_release(text: str) -> Release:
    """Parse a release that a user typed. ``2.7`` means the whole minor version, and ``2.7.1`` means one patch.

    >>> parse_release("2.10"), parse_release("2.7.1")
    ((2, 10), (2, 7, 1))
    """
    if not re.fullmatch(r"[0-9]+\.[0-9]+(\.[0-9]+)?", text):
        raise ValueError(f"expected a release such as 2.7 or 2.7.1, got {text!r}")
    return _numbers(text)


def dotted(release: Release) -> str:
    return ".".join(map(str, release))


def _numbers(text: str) -> Release:
    return tuple(map(int, text.split(".")))


def _padded(prefix: Release) -> Release:
    return (*prefix, 0, 0, 0)[:3]


@dataclass(frozen=True)
class Specifier:
    """A range of versions, as comparisons that must all hold, such as ``>=2.4,<2.8``."""

    clauses: tuple[tuple[str, Release], ...] = ()

    @classmethod
    def parse(cls, spec: object, subject: str = "torch") -> Specifier:
        if not isinstance(spec, str):
            trap = f": {NUMBER_TRAP}" if isinstance(spec, int | float) else ""
            raise TypeError(f'a {subject} specifier must be a string such as "<=2.10", not {spec!r}{trap}')
        if spec.strip() == "*":
            return cls()
        clauses: list[tuple[str, Release]] = []
        for text in map(str.strip, spec.split(",")):
            found = _CLAUSE.fullmatch(text)
            if found is None or (found[1] == "~=" and (found[3] or "." not in found[2])):
                raise ValueError(f"bad {subject} specifier {spec!r}: {_advice(text)}")
            prefix = _numbers(found[2])
            clauses += [(">=", prefix), ("==", prefix[:-1])] if found[1] == "~=" else [(found[1], prefix)]
        return cls(tuple(clauses))

    def __str__(self) -> str:
        return ",".join(sign + dotted(prefix) for sign, prefix in self.clauses) or "*"

    def __and__(self, other: Specifier) -> Specifier:
        return Specifier(self.clauses + other.clauses)

    def matches(self, release: Release) -> bool:
        return all(_COMPARISONS[sign](release[: len(prefix)], prefix) for sign, prefix in self.clauses)

    def is_empty(self) -> bool:
        """Tell whether no release at all, present or future, can match."""
        return not any(map(self.matches, self._edges()))

    def includes(self, other: Specifier) -> bool:
        """Tell whether every release that matches ``other`` also matches ``self``."""
        return all(self.matches(edge) for edge in (self & other)._edges() if other.matches(edge))

    def _edges(self) -> list[Release]:
        """List the versions at which the result of some clause can change, such as 2.4.0 and 2.5.0 for ``==2.4``.

        All versions from one of these up to the next match alike, so testing these few is as good as testing all.
        """
        edges: list[Release] = [(0,)]
        for _, prefix in self.clauses:
            edges += [prefix, (*prefix[:-1], prefix[-1] + 1)]
        return list(map(_padded, edges))

    def narrowed(self, sign: str, prefix: Release) -> Specifier | None:
        """Return a copy with the clause ``(sign, prefix)`` added, and without the clauses that this makes redundant.

        Return None if no version would match the result.
        """
        bound = Specifier(((sign, prefix),))
        if (self & bound).is_empty():
            return None
        opposite = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}
        kept = [(old, at) for old, at in self.clauses if not (bound & Specifier(((opposite[old], at),))).is_empty()]
        return Specifier(tuple(sorted([*kept, (sign, prefix)], key=lambda clause: clause[1])))


@dataclass(frozen=True)
class Ranges:
    """A union of ranges: a version matches if any one of the specifiers does.

    >>> ranges = Ranges.parse(["<2.4", "==2.7"])
    >>> str(ranges), ranges.matches((2, 7, 1)), ranges.matches((2, 5, 0))
    ('<2.4 or ==2.7', True, False)
    """

    specifiers: tuple[Specifier, ...]

    @classmethod
    def parse(cls, spec: object, subject: str = "torch") -> Ranges:
        """Parse ``spec``, which is a string such as ``"<2.4"`` or a list of such strings."""
        specs = spec if isinstance(spec, list | tuple) else [spec]
        if not specs:
            raise ValueError('the list of versions is empty; write "*" for every version')
        return cls(tuple(Specifier.parse(text, subject) for text in specs))

    def __str__(self) -> str:
        return " or ".join(map(str, self.specifiers))

    @property
    def spelling(self) -> str | list[str]:
        """The ranges as a user would write them in a marker or a TOML file: one string, or a list of strings."""
        return str(self) if len(self.specifiers) == 1 else list(map(str, self.specifiers))

    def matches(self, release: Release) -> bool:
        return any(specifier.matches(release) for specifier in self.specifiers)

    def overlaps(self, other: Specifier) -> bool:
        return any(not (specifier & other).is_empty() for specifier in self.specifiers)


def typed_range(text: str) -> Specifier:
    """Parse a range that a user typed for ``--torch``.

    A version without an operator means ``==``. A leading "torch" and suffixes such as ``+cpu`` are ignored.

    >>> [str(typed_range(text)) for text in ("2.4", "torch>=2.4,<2.7", "==2.4.1+cpu")]
    ['==2.4', '>=2.4,<2.7', '==2.4.1']
    """
    clauses = filter(None, map(str.strip, text.strip().removeprefix("torch").split(",")))
    plain = (_TYPED.sub(lambda found: (found[1] or "==")[:2] + found[2], each) for each in clauses if each != "*")
    return Specifier.parse(",".join(plain) or "*")


def _advice(clause: str) -> str:
    if not clause:
        return 'a clause is empty; write "*" for every version'
    if re.fullmatch(r"[0-9]+(\.[0-9]+)*(\.\*)?", clause):
        return f'say how to compare, as in "=={clause}" or "<={clause}"'
    if re.fullmatch(r"[=!<>]=?\s*[0-9][0-9.]*[a-z+][\w.+]*", clause):
        return "give release numbers only, such as 2.7 or 2.7.1; a nightly or vendor build counts as its release"
    return 'expected comparisons (==, !=, <, <=, >, >=, ~=) joined by commas, such as ">=2.4,<2.7"'
