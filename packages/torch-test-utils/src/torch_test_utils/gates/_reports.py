"""Extracts plain data, such as outcomes and messages, from pytest's reports and from exceptions."""

from __future__ import annotations

import inspect
import sys
import traceback
from dataclasses import asdict
from typing import Any

import pytest

from .._common.secrets import without_secrets
from .._common.text import clipped
from .._core.results import MISUSE
from ._library import library_use

_MESSAGE_LIMIT = 500


def outcome_of(report: pytest.TestReport) -> str | None:
    if getattr(report, "torch_unexpected_pass", False):
        return "xpassed"
    if report.failed:
        if isinstance(report.longrepr, str) and report.longrepr.startswith("[XPASS(strict)]"):
            return "xpassed"
        return "error" if report.when in ("setup", "teardown") else "failed"
    if report.skipped:
        return "xfailed" if hasattr(report, "wasxfail") else "skipped"
    return "passed" if report.passed and report.when == "call" else None


def message_of(report: pytest.TestReport | pytest.CollectReport) -> str:
    if report.passed:
        return ""
    if message := getattr(report, "torch_message", None):
        return str(message)
    if crash := getattr(report.longrepr, "reprcrash", None):
        text = str(crash.message)
    elif isinstance(report.longrepr, tuple | list):
        text = report.longrepr[2].removeprefix("Skipped: ")
    else:
        # A collection error has only the text of a traceback, in which pytest prefixes the error's lines with "E".
        lines = report.longreprtext.splitlines()
        text = "\n".join([line[1:].strip() for line in lines if line.startswith("E  ")] or lines)
    return shortened(text)


def shortened(text: str) -> str:
    return clipped(without_secrets(text), _MESSAGE_LIMIT)


def error_of(item: pytest.Item | pytest.Collector, error: BaseException) -> dict[str, Any]:
    """Describe an exception for the results file, as plain data that xdist can send to the controller."""
    use = library_use(error, item.config)
    return {
        "kind": MISUSE if is_misuse(error) else _importable_name(type(error), item),
        "missing_module": error.name if isinstance(error, ModuleNotFoundError) else None,
        "library_use": use and asdict(use),
    }


def is_misuse(error: BaseException) -> bool:
    """Tell whether ``error`` is pytest rejecting a wrongly written test, such as one with a fixture scope mismatch.

    pytest raises the same exception class for that as for a `pytest.raises` block in which nothing was raised. We
    recognise a rejection because pytest's own code raises it with ``pytrace=False``.
    """
    if not isinstance(error, pytest.fail.Exception) or error.pytrace:
        return False
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    callers = [module for module in modules if module != pytest.fail.__module__]
    return bool(callers) and callers[-1].startswith("_pytest.")


def _importable_name(kind: type[BaseException], item: pytest.Item | pytest.Collector) -> str:
    if issubclass(kind, pytest.fail.Exception):
        return "AssertionError"
    if issubclass(kind, pytest.FixtureLookupError):
        return "pytest.FixtureLookupError"
    # The name must be importable for `raises=`, so skip classes that are defined in the test's own module. Look up that
    # module only for an Item, because reading `.module` on a collector would retry a failed import.
    test_module = getattr(getattr(item, "module", None), "__name__", None) if isinstance(item, pytest.Item) else None
    for base in kind.__mro__:
        # Prefer `torch.X` to `torch._private.X`, because the top-level name is more likely to exist in other releases.
        for module in (base.__module__.partition(".")[0], base.__module__):
            # Use getattr_static, because a module's __getattr__ may import, warn or raise, and an exception here would
            # abort the whole pytest session.
            if module != test_module and inspect.getattr_static(sys.modules.get(module), base.__name__, None) is base:
                return f"{module}.{base.__name__}".removeprefix("builtins.")
    raise AssertionError("BaseException is built in")
