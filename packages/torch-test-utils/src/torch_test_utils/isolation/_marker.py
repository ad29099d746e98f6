"""Reads the `isolated` marker and its ini option."""

from __future__ import annotations

import inspect
import threading
from dataclasses import dataclass
from typing import Any

import pytest

from ..processes import ShutdownWaits
from ._errors import IsolationError

TIMEOUT_OPTION = "torch_isolated_timeout"
DEFAULT_TIMEOUT = 300
USAGE = "isolated(timeout=None, *, waits=None)"


@dataclass(frozen=True)
class Limits:
    """How long a child may take to run its test, to start, and to end. Timeouts are seconds, or None for no limit."""

    timeout: float | None
    startup_timeout: float | None
    waits: ShutdownWaits


def _signature(timeout: float | None = None, *, waits: ShutdownWaits | None = None) -> None: ...


def limits_of(item: pytest.Item) -> Limits:
    """Returns the test's limits. If it has several markers, each argument comes from the closest that gives it."""
    given: dict[str, Any] = {}
    for mark in item.iter_markers("isolated"):
        try:
            arguments = inspect.signature(_signature).bind(*mark.args, **mark.kwargs).arguments
        except TypeError as error:
            raise IsolationError(f"@pytest.mark.isolated: {error}. It takes {USAGE}.") from None
        given = {name: value for name, value in arguments.items() if value is not None} | given

    default = default_timeout(item.config)
    timeout = _seconds(given["timeout"], "The timeout of @pytest.mark.isolated") if "timeout" in given else default
    waits = given.get("waits", ShutdownWaits())
    if not isinstance(waits, ShutdownWaits):
        raise IsolationError(f"The waits of @pytest.mark.isolated must be a ShutdownWaits, not {waits!r}.")
    # Importing torch can take longer than a test is allowed to, so a short timeout does not apply to the start.
    startup_timeout = max(timeout, default, DEFAULT_TIMEOUT) if timeout and default else None
    return Limits(timeout, startup_timeout, waits)


def default_timeout(config: pytest.Config) -> float | None:
    try:
        value = config.getini(TIMEOUT_OPTION)
        number = float(value)
    except (TypeError, ValueError, pytest.UsageError) as error:
        raise IsolationError(f"{TIMEOUT_OPTION} must be a number of seconds, or 0 for no limit: {error}") from None
    return _seconds(number, TIMEOUT_OPTION)


def _seconds(value: object, subject: str) -> float | None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
        raise IsolationError(f"{subject} must be a number of seconds, or 0 for no limit, not {value!r}.")
    return value if 0 < value < threading.TIMEOUT_MAX else None
