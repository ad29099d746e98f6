r"""Matches tests by their pytest id and parameters, so that the registry of known bugs can apply to unmarked tests.

A *pattern* is a pytest id in which ``*`` matches any text. Brackets have no special meaning, and ``\*`` matches a
literal star. A pattern selects a test if it matches the test's id, or the id of the function, class, module or folder
that contains the test.
"""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

ROOT = "*"
"""The id that we use for pytest's root directory, since pytest gives it none. As a pattern, it matches every test."""
_WILDCARD = re.compile(r"(?<!\\)\*")
_SEPARATOR = re.compile(r"/|::")
_XDIST_GROUP = re.compile(r"@[^\]:/]*$")


@dataclass(frozen=True)
class Parameters:
    """A condition on a test's parameters. The empty condition holds for every test."""

    id_parts: tuple[str, ...] = ()
    """A test matches if one of these strings is a dash-separated part of the brackets in its id.

    For example, "cpu" matches ``test_x[cpu-float16]``.
    """
    named: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """Pairs of a parameter name and its allowed values. A test matches if each named parameter has an allowed value."""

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
    """Selects the tests whose id matches one of ``patterns`` and whose parameters satisfy ``parameters``.

    >>> selector = Selector(("tests/test_a.py", "tests/*::test_b"), Parameters(id_parts=("float16",)))
    >>> selector.selects("tests/test_a.py::test_x[cpu-float16]"), selector.selects("tests/test_a.py::test_x[bfloat16]")
    (True, False)
    """

    patterns: tuple[str, ...] = ("*",)
    parameters: Parameters = Parameters()

    def selects(self, test: str, values: Mapping[str, str] | None = None) -> bool:
        """Tell whether the test with the id ``test`` is selected.

        ``values`` maps its parameter names to values, as text.
        """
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
    """List the ids of the folders, module, class and function that contain ``test``, outermost first, then its own id.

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
    """Return the text between the brackets at the end of a test id, such as ``cpu-float16``."""
    return _without_group(test).partition("::")[2].partition("[")[2].removesuffix("]")


def parameter_text(value: object) -> str:
    """Convert a test parameter to the text used in registry and results files: ``torch.float16`` becomes
    ``float16``.
    """
    return str(value).removeprefix("torch.")


def pattern_for(test: str) -> str:
    """Escape each ``*`` in the id ``test``, so that it can be used as a pattern without wildcards."""
    return test.replace("*", "\\*")


def literal_id(pattern: str) -> str | None:
    r"""Return the test id that ``pattern`` spells, with ``\*`` unescaped. Return None if the pattern has a wildcard."""
    return None if _WILDCARD.search(pattern) else pattern.replace("\\*", "*")


def _without_group(test: str) -> str:
    """Drop the ``@group`` that xdist adds to an id under ``--dist loadgroup``."""
    return _XDIST_GROUP.sub("", test) if "@" in test and "::" in test else test


def _expression(pattern: str) -> str:
    # Use fnmatch.translate, because its regular expressions stay fast with any number of wildcards. The characters *, ?
    # and [ are special to fnmatch, so escape the literal ones by putting them in brackets.
    pieces = (re.sub(r"[*?\[]", r"[\g<0>]", piece.replace("\\*", "*")) for piece in _WILDCARD.split(pattern))
    return fnmatch.translate("*".join(pieces))
