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
    """The time limits for an isolated test's subprocess. Timeouts are in seconds, and None means no limit."""

    timeout: float | None
    startup_timeout: float | None
    waits: ShutdownWaits


def _signature(timeout: float | None = None, *, waits: ShutdownWaits | None = None) -> None: ...


def limits_of(item: pytest.Item) -> Limits:
    """Return the time limits of the test ``item``.

    If several `isolated` markers apply, each argument is taken from the closest marker that gives it.
    """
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
    # Importing torch can take longer than a short test timeout, so start-up has a separate, longer limit.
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
