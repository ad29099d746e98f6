"""How long a process is given to react to each signal."""

from __future__ import annotations

import math
from dataclasses import dataclass

SIGINT_COUNT = 3


@dataclass(frozen=True, kw_only=True)
class ShutdownWaits:
    """The longest wait, in seconds, after each signal that is sent to end a child.

    A child gets SIGINT three times, then SIGTERM, then SIGKILL. Every wait stops as soon as the child and its
    descendants are gone.

    Raises:
        ValueError: if a wait is not a finite number of seconds, zero or more.
    """

    sigint: float = 2.0
    sigterm: float = 2.0
    sigkill: float = 5.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise ValueError(f"The {name} wait must be a finite number of seconds, zero or more, not {value!r}.")


def total_wait(waits: ShutdownWaits) -> float:
    return SIGINT_COUNT * waits.sigint + waits.sigterm + waits.sigkill
