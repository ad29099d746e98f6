"""Translates Poetry's tables of dependencies, which neither uv nor pip reads, into requirement lines."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any


def poetry_lines(table: Mapping[str, Any], *, optional: bool = False) -> list[str]:
    """Translate a table. The dependencies that only an extra brings are left out, unless ``optional`` is true."""
    lines = []
    for name, value in table.items():
        for choice in value if isinstance(value, list) else [value]:
            details = choice if isinstance(choice, dict) else {"version": choice}
            if name != "python" and (optional or not details.get("optional")):
                lines.append(_line(name, details))
    return lines


def _line(name: str, details: Mapping[str, Any]) -> str:
    extras = f"[{','.join(details['extras'])}]" if details.get("extras") else ""
    if "path" in details:
        return f"{'-e ' if details.get('develop') else ''}./{details['path']}{extras}"
    if "git" in details:
        revision = next((f"@{details[key]}" for key in ("rev", "tag", "branch") if key in details), "")
        folder = f"#subdirectory={details['subdirectory']}" if "subdirectory" in details else ""
        url = re.sub(r"^(\w+@[\w.-]+):", r"ssh://\1/", details["git"])
        source = f" @ git+{url}{revision}{folder}"
    else:
        source = f" @ {details['url']}" if "url" in details else pep_440(str(details.get("version", "*")))
    markers = [f"({details['markers']})"] if "markers" in details else []
    markers += [f"sys_platform == '{details['platform']}'"] if "platform" in details else []
    for sign, version in re.findall(r"([<>=!~]+)([^,]+)", pep_440(details.get("python", "*"))):
        markers.append(f"python_{'full_' * (version.count('.') > 1)}version {sign} '{version}'")
    return name + extras + source + (f" ; {' and '.join(markers)}" if markers else "")


def pep_440(constraint: str) -> str:
    """Translate a version constraint. PEP 440 has no alternatives, so ``a || b`` runs from the start of a to b's end.

    >>> pep_440("^2.1"), pep_440("~2.1.1"), pep_440("^0.17"), pep_440("2.4.1"), pep_440("*")
    ('>=2.1,<3', '>=2.1.1,<2.2', '>=0.17,<0.18', '==2.4.1', '')
    >>> pep_440(">= 2.0 < 2.5"), pep_440("^1.13 || ^2.0")
    ('>=2.0,<2.5', '>=1.13,<3')
    """
    first, *others = map(_clauses, re.split(r"\|\|?", constraint))
    if others:
        starts = [(">=" if sign == "==" else sign, at.removesuffix(".*")) for sign, at in first if sign[0] in ">="]
        first = starts + [(sign, at) for sign, at in others[-1] if sign[0] == "<"]
    return ",".join(sign + version for sign, version in first)


def _clauses(constraint: str) -> list[tuple[str, str]]:
    clauses = []
    for sign, version in re.findall(r"([<>=!~^]*)\s*v?([0-9][\w.*+!-]*)", constraint):
        if sign in ("^", "~"):
            numbers = [int(number) for number in re.findall(r"(?:^|\.)([0-9]+)", version)][:3]
            first_nonzero = next((index for index, number in enumerate(numbers) if number), len(numbers) - 1)
            raised = first_nonzero if sign == "^" else min(1, len(numbers) - 1)
            clauses += [(">=", version), ("<", ".".join(map(str, [*numbers[:raised], numbers[raised] + 1])))]
        else:
            clauses.append(("==" if sign in ("", "=") else sign, version))
    return clauses
