"""Budgets: reading one, and the error for one that cannot be met. Users' pickles name `BudgetError` in this module."""

import math
import numbers
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

_SIZE = re.compile(r"\s*(\d[\d_]{0,30}(?:\.\d{0,30})?|\.\d{1,30})\s*(?:(?:([kmgt])(i?))?(b))?\s*", re.IGNORECASE)


class BudgetError(RuntimeError):
    """No plan keeps the step within the budget. The model is as it was before `fit`.

    Attributes:
        budget: The bytes that were asked for.
        floor: The lowest budget that `fit` can meet for this step, in bytes.
        occupants: What is in memory at that peak: bytes by description, largest first. They add up to `floor`.
    """

    def __init__(self, message: str, budget: int, floor: int, occupants: Mapping[str, int]) -> None:
        super().__init__(message)
        self.budget, self.floor, self.occupants = budget, floor, dict(occupants)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.budget, self.floor, self.occupants)


def bytes_in(peak: object) -> int:
    """The bytes of a budget.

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
