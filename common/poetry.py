"""Translates Poetry's tables of dependencies, which neither uv nor pip reads, into requirement lines."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from packaging.version import Version

from .secrets import excerpt

_CLAUSE = re.compile(r"(~=|===?|!=|<>|[<>]=?|[=~^]|)\s*v?([0-9*xX][\w.*+!-]*)")
Clause = tuple[str, str]


class Either(str):
    """A requirement line made from a Poetry constraint with ``||``, such as ``2.4.1 || 2.6.0``.

    PEP 440 has no "or", so the string itself is one range that covers all the alternatives (``>=2.4.1,<=2.6.0``).
    """

    alternatives: list[str]
    """A separate requirement line for each side of the ``||``."""


def poetry_lines(table: Mapping[str, Any], *, optional: bool = False) -> list[str]:
    """Convert a Poetry table of dependencies to pip requirement lines.

    Dependencies that Poetry marks as optional (installed only by an extra) are left out unless ``optional`` is true.
    """
    lines = []
    for name, value in table.items():
        for choice in value if isinstance(value, list) else [value]:
            details = choice if isinstance(choice, dict) else {"version": choice}
            if name.lower() != "python" and (optional or not details.get("optional")):
                lines.append(_line(name, details))
    return lines


def _line(name: str, details: Mapping[str, Any]) -> str:
    extras = f"[{','.join(details['extras'])}]" if details.get("extras") else ""
    marker = _marker(details)
    if path := details.get("path") or details.get("file"):
        return f"{'-e ' if details.get('develop') else ''}./{path}{extras}"
    if "git" in details:
        revision = next((f"@{details[key]}" for key in ("rev", "tag", "branch") if key in details), "")
        folder = f"#subdirectory={details['subdirectory']}" if "subdirectory" in details else ""
        url = re.sub(r"^(\w+@[\w.-]+):", r"ssh://\1/", details["git"])
        return f"{name}{extras} @ git+{url}{revision}{folder}{marker}"
    if "url" in details:
        return f"{name}{extras} @ {details['url']}{marker}"
    constraint = details.get("version", "*")
    line = Either(name + extras + pep_440(constraint) + marker)
    line.alternatives = [name + extras + _joined(clauses) + marker for clauses in _alternatives(constraint)]
    return line if len(line.alternatives) > 1 else str(line)


def _marker(details: Mapping[str, Any]) -> str:
    markers = [f"({details['markers']})"] if "markers" in details else []
    if details.get("platform", "*") != "*":
        markers.append(f"sys_platform == '{details['platform']}'")
    pythons = [" and ".join(map(_python_marker, clauses)) for clauses in _alternatives(details.get("python", "*"))]
    if all(pythons):
        markers.append(f"({' or '.join(pythons)})" if len(pythons) > 1 else pythons[0])
    return f" ; {' and '.join(markers)}" if markers else ""


def _python_marker(clause: Clause) -> str:
    sign, version = clause
    return f"python_{'full_' * (version.count('.') > 1)}version {sign} '{version}'"


def pep_440(constraint: str) -> str:
    """Convert a Poetry version constraint to PEP 440.

    PEP 440 has no "or", so ``a || b`` becomes the smallest single range that covers both.

    >>> pep_440("^2.1"), pep_440("~2.1.1"), pep_440("^0.17"), pep_440("2.4.1"), pep_440("*")
    ('>=2.1,<3', '>=2.1.1,<2.2', '>=0.17,<0.18', '==2.4.1', '')
    >>> pep_440(">= 2.0 < 2.5"), pep_440("^2.0 || ^1.13"), pep_440("2.4.1 || 2.6.*")
    ('>=2.0,<2.5', '>=1.13,<3', '>=2.4.1,<2.7')
    """
    alternatives = _alternatives(constraint)
    if len(alternatives) == 1:
        return _joined(alternatives[0])
    limits = [[limit for clause in clauses for limit in _limits(*clause)] for clauses in alternatives]
    span = []
    for side, widest in ((">", min), ("<", max)):
        ends = [[limit for limit in each if limit[0][0] == side] for each in limits]
        if all(ends):
            span.append(widest((end[0] for end in ends), key=lambda limit: Version(limit[1])))
    return _joined(span)


def _joined(clauses: list[Clause]) -> str:
    return ",".join(sign + version for sign, version in clauses)


def _limits(sign: str, version: str) -> list[Clause]:
    """Rewrite a clause as lower and upper bounds. For example, ``==2.4.*`` becomes ``>=2.4`` and ``<2.5``."""
    start = version.removesuffix(".*").partition("+")[0]
    if sign == "==" and not version.endswith(".*"):
        return [(">=", start), ("<=", start)]
    if sign in ("==", "~="):
        return [(">=", start), ("<", _raised(start, len(Version(start).release) - 1 - (sign == "~=")))]
    return [(sign, version)]


def _raised(version: str, index: int) -> str:
    numbers = Version(version).release
    return ".".join(map(str, [*numbers[:index], numbers[index] + 1]))


def _alternatives(constraint: object) -> list[list[Clause]]:
    if not isinstance(constraint, str):
        raise TypeError(f"{excerpt(constraint, 60)} is not a version in quotes")
    if _CLAUSE.sub("", constraint).strip(" ,|"):
        raise ValueError(f'{excerpt(constraint, 60)} is not a version constraint such as "^2.4"')
    return [
        [clause for found in _CLAUSE.findall(text) for clause in _translated(*found)]
        for text in re.split(r"\|\|?", constraint)
    ]


def _translated(sign: str, version: str) -> list[Clause]:
    if re.fullmatch(r"[*xX](\.[*xX])*", version):
        return []
    version = re.sub(r"(\.[*xX])+$", ".*", version)
    sign = {"": "==", "=": "==", "===": "==", "<>": "!="}.get(sign, sign)
    if sign in ("==", "!="):
        return [(sign, version)]
    # Poetry allows a wildcard (2.4.*) or a local version (2.4+cpu) after any operator. PEP 440 allows them only after
    # == and !=, so remove them here.
    version = version.removesuffix(".*").partition("+")[0]
    if sign not in ("^", "~") and (sign != "~=" or "." in version):
        return [(sign, version)]
    numbers = Version(version).release[:3]
    first_nonzero = next((index for index, number in enumerate(numbers) if number), len(numbers) - 1)
    return [(">=", version), ("<", _raised(version, first_nonzero if sign == "^" else min(1, len(numbers) - 1)))]
