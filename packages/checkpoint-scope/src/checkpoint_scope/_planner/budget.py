"""Parsing a memory budget such as "6GiB", and the error for a budget that cannot be met.

Users' pickles refer to `BudgetError` by this module's path, so the class must stay importable from here.
"""

import math
import numbers
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

_SIZE = re.compile(r"\s*(\d[\d_]{0,30}(?:\.\d{0,30})?|\.\d{1,30})\s*(?:(?:([kmgt])(i?))?(b))?\s*", re.IGNORECASE)


class BudgetError(RuntimeError):
    """Raised by `fit` when no choice of ops to recompute keeps the step within the budget.

    The model is left unchanged.

    Attributes:
        budget: The budget that was passed to `fit`, in bytes.
        floor: The lowest budget that `fit` can meet for this step, in bytes.
        occupants: What fills the memory at that lowest peak, as a dict from a description to bytes, largest first. The
            values add up to `floor`.
    """

    def __init__(self, message: str, budget: int, floor: int, occupants: Mapping[str, int]) -> None:
        super().__init__(message)
        self.budget, self.floor, self.occupants = budget, floor, dict(occupants)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.budget, self.floor, self.occupants)


def bytes_in(peak: object) -> int:
    """Convert the `peak` argument of `fit`, a number or text with a unit, to a number of bytes.

    >>> bytes_in("1.5 GiB"), bytes_in("500MB"), bytes_in(4096)
    (1610612736, 500000000, 4096)
    """
    advice = 'Give a number of bytes, or text such as "6GiB" or "500 MB"'
    if isinstance(peak, str):
        if found := _SIZE.fullmatch(peak):
            digits, prefix, binary, has_unit = found.groups()
            number = Fraction(digits.replace("_", ""))
            if has_unit or number.denominator == 1:
                return int(number * (1024 if binary else 1000) ** (" kmgt".index(prefix.lower()) if prefix else 0))
        raise ValueError(f"peak={peak[:40]!r} is not a size. {advice}")
    if isinstance(peak, bool) or not isinstance(peak, numbers.Real):
        raise TypeError(f"peak={peak!r} is not a size. {advice}")
    if not math.isfinite(peak) or peak < 0:
        raise ValueError(f"peak={peak!r} is not a size. {advice}")
    if 0 < float(peak) < 1:
        raise ValueError(f"peak={peak!r} looks like a share of something, but it is a size. {advice}")
    return int(math.floor(peak))  # noqa: RUF046  Another kind of number may floor to its own kind of integer.
