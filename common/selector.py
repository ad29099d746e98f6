"""Chooses tests by their pytest id and their parameters, so that a registry entry needs no marker.

A *pattern* is a pytest id in which ``*`` stands for any text. Brackets are ordinary characters, and a backslash
before a star makes it one too. A pattern selects a test if it matches the test's id, or the id of a function, class,
module or folder that holds the test.
"""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

ROOT = "*"
"""Stands for pytest's root directory, which has no id of its own. As a pattern, it selects every test."""
_WILDCARD = re.compile(r"(?<!\\)\*")
_SEPARATOR = re.compile(r"/|::")
_XDIST_GROUP = re.compile(r"@[^\]:/]*$")


@dataclass(frozen=True)
class Parameters:
    """A condition on a test's parameters. The empty condition holds for every test."""

    id_parts: tuple[str, ...] = ()
    """The brackets at the end of the id must hold one of these, between dashes."""
    named: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """Each of these parameters must have one of the values listed for it."""

    def __bool__(self) -> bool:
        return bool(self.id_parts or self.named)

    def __str__(self) -> str:
        named = [f"{name}={' or '.join(values)}" for name, values in self.named]
        return ", ".join(named) or " or ".join(self.id_parts)

    def hold(self, test: str, values: Mapping[str, str] | None) -> bool:
        if self.id_parts:
            brackets = f"-{parameter_id(test)}-"
            return any(f"-{part}-" in brackets for part in self.id_parts)
        return all(values and values.get(name) in allowed for name, allowed in self.named)


@dataclass(frozen=True)
class Selector:
    """The tests that match one of the patterns and whose parameters meet the condition.

    >>> selector = Selector(("tests/test_a.py", "tests/*::test_b"), Parameters(id_parts=("float16",)))
    >>> selector.selects("tests/test_a.py::test_x[cpu-float16]"), selector.selects("tests/test_a.py::test_x[bfloat16]")
    (True, False)
    """

    patterns: tuple[str, ...] = ("*",)
    parameters: Parameters = Parameters()

    def selects(self, test: str, values: Mapping[str, str] | None = None) -> bool:
        """Tell whether the id is selected. ``values`` are the test's parameters by name, as text."""
        if self.parameters and not self.parameters.hold(test, values):
            return False
        names = lineage(test)
        if not self._literals.isdisjoint(names):
            return True
        return self._wildcards is not None and any(map(self._wildcards.match, names))

    @cached_property
    def _literals(self) -> frozenset[str]:
        return frozenset(name for name in map(literal_id, self.patterns) if name is not None)

    @cached_property
    def _wildcards(self) -> re.Pattern[str] | None:
        expressions = [_expression(pattern) for pattern in self.patterns if literal_id(pattern) is None]
        return re.compile("|".join(expressions)) if expressions else None


def lineage(test: str) -> list[str]:
    """List the ids of the folders, module, class and function around a test, outermost first, and the test's.

    >>> lineage("tests/test_a.py::TestB::test_c[x/y]")[:-1]
    ['tests', 'tests/test_a.py', 'tests/test_a.py::TestB', 'tests/test_a.py::TestB::test_c']
    """
    function = function_of(test)
    names = [function[: found.start()] for found in _SEPARATOR.finditer(function)]
    test = _without_group(test)
    return [*names, function] if function == test else [*names, function, test]


def function_of(test: str) -> str:
    """Return a test's id without its parameters."""
    module, separator, rest = _without_group(test).partition("::")
    return module + separator + rest.partition("[")[0]


def parameter_id(test: str) -> str:
    """Return what is in the brackets at the end of a test's id."""
    return _without_group(test).partition("::")[2].partition("[")[2].removesuffix("]")


def parameter_text(value: object) -> str:
    """Spell a parameter's value as the registry and results do: ``torch.float16`` is ``float16``."""
    return str(value).removeprefix("torch.")


def pattern_for(test: str) -> str:
    """Return the pattern that matches just this id."""
    return test.replace("*", "\\*")


def literal_id(pattern: str) -> str | None:
    """Return the one id that a pattern matches, or None if the pattern has a wildcard."""
    return None if _WILDCARD.search(pattern) else pattern.replace("\\*", "*")


def _without_group(test: str) -> str:
    """Drop the ``@group`` that xdist adds to an id under ``--dist loadgroup``."""
    return _XDIST_GROUP.sub("", test) if "@" in test and "::" in test else test


def _expression(pattern: str) -> str:
    # fnmatch's expressions stay fast with any number of wildcards. In its syntax, `[x]` is the plain character x.
    pieces = (re.sub(r"[*?\[]", r"[\g<0>]", piece.replace("\\*", "*")) for piece in _WILDCARD.split(pattern))
    return fnmatch.translate("*".join(pieces))
