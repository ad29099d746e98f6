"""Parses and formats sizes such as "64MiB"."""

from __future__ import annotations

import math
import re
from fractions import Fraction
from numbers import Real

_BINARY = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
_UNITS = {"B": 1, "kB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12, **_BINARY}
_FACTORS = {"": 1} | {unit.lower(): factor for unit, factor in _UNITS.items()}
_SIZE = re.compile(r"\s*(\d[\d_]*(?:\.\d*)?|\.\d+)\s*([a-z]*)\s*", re.IGNORECASE)


def parse_size(size: object, name: str) -> int:
    """Convert ``size``, a number or text such as "1.5 GiB", to whole bytes.

    ``name`` is the argument's name for errors.
    """
    # Reject a number between 0 and 1, since the user must have meant a fraction of something and not bytes.
    if isinstance(size, Real) and not isinstance(size, bool) and (size == 0 or 1 <= float(size) < math.inf):
        return int(math.floor(size))  # noqa: RUF046  numpy's numbers floor to numpy's own types
    match = _SIZE.fullmatch(size) if isinstance(size, str) else None
    if match and match[2].lower() in _FACTORS:
        count = Fraction(match[1].replace("_", ""))
        factor = _FACTORS[match[2].lower()]
        if match[2] or count.denominator == 1:
            return int(count * factor)
    raise ValueError(
        f"{name}={size!r} is not a size. Give a number of bytes, 0 or more, or text such as '64MiB' or '1.5 GB' "
        f"(units: {', '.join(_UNITS)})."
    )


def format_size(size: int) -> str:
    """Format a number of bytes for reading, such as "1.50 MiB"."""
    for unit, factor in reversed(_BINARY.items()):
        if abs(size) >= factor:
            return f"{size / factor:.2f} {unit}"
    return f"{size} B"


def format_exact(size: int) -> str:
    """Format a size with its exact bytes, such as "1.50 MiB (1,572,864 B)", so that close sizes can be told apart."""
    return format_size(size) if abs(size) < _BINARY["KiB"] else f"{format_size(size)} ({size:,} B)"
