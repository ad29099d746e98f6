"""Turns requirement lines into limits on the version of torch."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote, urlsplit
from urllib.request import url2pathname

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from .poetry import Either
from .requirement_lines import TORCH_PACKAGES, flattened, leading_name, option_of, requirement_of
from .secrets import excerpt
from .versions import Ranges, Release, Specifier, dotted

# Most releases of torchvision and torchaudio pin one torch release. torchvision 0.29.1 and torchaudio 2.11 are the
# first that also accept later ones. Each value is a pair: those releases, converted to torch's numbering by
# `_to_torch`, and the torch versions that they accept.
_UNPINNED = {
    "torchvision": (Specifier.parse("~=2.14.1"), Specifier.parse(">=2.14")),
    "torchaudio": (Specifier.parse("==2.11"), Specifier.parse(">=2.11")),
}


@dataclass(frozen=True)
class Limit:
    """The limit that one requirement line puts on torch, directly or through torchvision or torchaudio."""

    package: str
    ranges: Ranges
    marker: Marker | None
    written: str
    is_constraint: bool = False
    """True if the line comes from a constraints file (``-c``), and so applies only if the package is also required."""

    @property
    def is_narrow(self) -> bool:
        return all(specifier.clauses for specifier in self.ranges.specifiers)


def limits_in(lines: Iterable[str], root: Path) -> list[Limit]:
    """Return the limits that the requirement ``lines`` put on torch. Any ``-r FILE`` must already be expanded.

    Raise ValueError if a line requires torch but its versions cannot be determined.
    """
    limits, files = _limits_and_files(lines)
    if not limits:
        return []
    asked = {"torch", *(limit.package for limit in limits)}
    for file in files:  # the list grows during the loop, since a constraints file may name others
        if not file.startswith("file:"):
            raise _unreadable(file)
        constraints, others = _limits_and_files(flattened([f"-r {url2pathname(urlsplit(file).path)}"], root))
        limits += [replace(limit, is_constraint=True) for limit in constraints if limit.package in asked]
        files += [other for other in others if other not in files]
    return limits


def _limits_and_files(lines: Iterable[str]) -> tuple[list[Limit], list[str]]:
    """Return the limits on torch in ``lines``, and the URLs of the constraints files (``-c``) that the lines name."""
    limits, files = [], []
    for line in lines:
        letter, value = option_of(line)
        if letter == "c":
            files.append(value)
        elif letter == "r":
            raise _unreadable(value)
        elif letter != "f" and (limit := _limit(line)):
            limits.append(limit)
    return limits, files


def _unreadable(address: str) -> ValueError:
    return ValueError(f"{excerpt(address)} is not a file of the project, so it cannot be read; copy its lines in")


def _limit(line: str) -> Limit | None:
    requirements = [_requirement(each) for each in (line.alternatives if isinstance(line, Either) else [line])]
    if (first := requirements[0]) is None:
        return None
    specifiers, words = [], []
    for requirement in filter(None, requirements):
        clauses = tuple(_to_torch(first.name, *clause) for clause in pip_range(requirement.specifier).clauses)
        specifiers.append(Specifier(clauses))
        if first.name in _UNPINNED and not (Specifier(clauses) & _UNPINNED[first.name][0]).is_empty():
            specifiers.append(_UNPINNED[first.name][1])
        words.append(first.name + ",".join(sorted(map(str, requirement.specifier), reverse=True)))
    written = " or ".join(words) + (f" where {first.marker}" if first.marker else "")
    return Limit(first.name, Ranges(tuple(specifiers)), first.marker, written)


def _requirement(line: str) -> Requirement | None:
    """Parse ``line`` if it requires one of `TORCH_PACKAGES`, and return None otherwise.

    The URL or path of a wheel is converted to ``name==version``, using the version in the wheel's file name.
    """
    requirement = requirement_of(line)
    if requirement is not None and (requirement.name not in TORCH_PACKAGES or not requirement.url):
        return requirement if requirement.name in TORCH_PACKAGES else None
    without_options = re.sub(r"\s+--.*", "", option_of(line)[1])
    address, _, marker = ((requirement and requirement.url) or without_options).partition(";")
    # Take the file name from the URL, without any trailing ?query, #fragment or [extras].
    file = re.split(r"[/\\]", re.sub(r"[?#].*|\[[^/]*\]$", "", address.strip()))[-1]
    try:
        name, version, _, _ = parse_wheel_filename(unquote(file))
    except (InvalidWheelFilename, ValueError):
        if requirement is None and leading_name(line) in TORCH_PACKAGES:
            raise ValueError(f"{excerpt(line)} is not a requirement that pip accepts; correct it") from None
        egg = re.search(r"[#&]egg=([^&]*)", address)
        if (requirement.name if requirement else egg and leading_name(egg[1])) == "torch":
            raise ValueError(f"{excerpt(line)} does not tell which version it installs; name one") from None
        return None
    if name not in TORCH_PACKAGES:
        return None
    marker = str(requirement.marker or "") if requirement else marker
    return Requirement(f"{name}=={version}" + f";{marker}" * bool(marker))


def pip_range(specifiers: SpecifierSet) -> Specifier:
    """Convert pip's specifiers to a `Specifier`, in which a version such as 2.7 means every patch of 2.7.

    >>> [str(pip_range(SpecifierSet(text))) for text in (">2.4,<2.9", "==2.4", "~=2.4.1", ">2.5.0rc1", "!=2.4.1+cpu")]
    ['>2.4.0,<2.9', '==2.4.0', '>=2.4.1,==2.4', '>=2.5.0', '*']
    """
    return Specifier(
        tuple(clause for each in sorted(specifiers, key=str, reverse=True) for clause in _clauses(str(each)))
    )


def _clauses(text: str) -> Iterator[tuple[str, Release]]:
    (clause,) = SpecifierSet(text)
    sign, spelled = clause.operator[:2], Version(clause.version.removesuffix(".*")).release
    short, exact = spelled[:3], (*spelled, 0, 0)[:3]
    # Let `packaging` decide whether the boundary release itself is included, because a suffix can change that: >2.5.0
    # excludes 2.5.0, but >2.5.0rc1 includes it.
    is_in = clause.contains(dotted(exact))
    if clause.version.endswith(".*"):
        yield sign, short
    elif sign == "==":
        yield sign, exact  # A pin such as ==2.5.0.dev1 or ==2.5.0+cpu is treated as ==2.5.0.
    elif sign == "!=":
        yield from [] if is_in else [(sign, exact)]
    elif sign[0] == "<":
        yield ("<=", exact) if is_in else ("<", short)
    else:
        yield (">=", short) if is_in else (">", exact)
        if sign == "~=":
            yield "==", spelled[:-1][:3]


def _to_torch(package: str, sign: str, release: Release) -> tuple[str, Release]:
    """Turn a limit on a package into one on torch. torchvision 0.14 goes with torch 1.13, 0.15 with 2.0, and so on.

    >>> _to_torch("torchvision", "==", (0, 19, 1)), _to_torch("torchvision", "<", (1,))
    (('==', (2, 4, 1)), ('<', (3,)))
    >>> _to_torch("torchaudio", ">=", (0, 13)), _to_torch("torchaudio", ">=", (2, 2))
    (('>=', (1, 13)), ('>=', (2, 2)))
    """
    if package == "torch":
        return sign, release
    if release == (0,) and (sign == ">=" or package == "torchvision"):
        return ("<", (0,)) if sign == "<" else (">=", (0,))
    if package == "torchaudio":
        return sign, release if release[0] >= 2 else (2,) if release[0] else (1, *release[1:])
    if release[0] > 0:
        return sign, (3,)
    if release[:2] == (0, 15) and len(release) == 3:  # 0.15.1 goes with 2.0.0, and 0.15.2 with 2.0.1
        return sign, (2, 0, max(release[2] - 1, 0))
    return sign, (2, release[1] - 15, *release[2:]) if release[1] >= 15 else (1, max(release[1] - 1, 0), *release[2:])
