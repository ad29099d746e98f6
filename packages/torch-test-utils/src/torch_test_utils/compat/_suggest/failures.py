"""Decides whether a registry entry would expect a recorded failure, using only the text in the results file."""

from __future__ import annotations

import builtins
import re

from ..._common.gate import Gate
from ..._core.causes import Cause, is_exception_text, split_message
from ..._core.results import MISUSE, GateRecord, Result

CRASH = Cause("", ("the test ends its process",))
"""The `Cause` of any failure that killed the pytest process or an xdist worker. Such a test has to be skipped."""
NO_TEXT = ("",)
"""The `Cause.literals` of an exception with an empty message. A message with no fixed parts has ``()`` instead."""


def cause_to_gate(result: Result) -> Cause:
    if result.phase == "crash" or re.match(r"worker '\w+' crashed", result.message):
        return CRASH
    cause = result.cause
    if cause.error_class and result.message.strip().removesuffix(":") == cause.error_class:
        return Cause(cause.error_class, NO_TEXT)
    # If the message is pytest's own report, as for a failed doctest, keep only the class. A `match` pattern is searched
    # for in the exception's text, where it would not find that report.
    return cause if is_exception_text(result.message) else Cause(cause.error_class, ())


def obstacle(test: str, result: Result) -> str | None:
    """Return the reason why no registry entry can handle the failure ``result`` of ``test``, or None if one can."""
    cause = cause_to_gate(result)
    if cause is CRASH:
        return None
    if result.phase == "teardown":
        return "the error is in a fixture's teardown"
    if cause.error_class in (MISUSE, "pytest.FixtureLookupError") or test in ("", "."):
        return "pytest cannot run the test as it is written"
    return None if cause.error_class else "the test did not end in an exception"


def identity_of(gate: Gate | GateRecord) -> tuple[str | None, str]:
    """Return the key that matches a gate recorded in a run to the same gate in the registry.

    The key leaves out the torch versions, since those may have been edited after the run.
    """
    return gate.name if isinstance(gate, Gate) else gate.issue, gate.reason


def expects(gate: Gate, result: Result) -> bool:
    """Tell whether ``gate`` would skip the test or accept the failure ``result``, assuming that its versions match."""
    if gate.action == "skip":
        return True
    if result.outcome == "xfailed" and identity_of(gate) in map(identity_of, result.gates):
        return True
    name, text = split_message(result.message, result.error_class)
    builtin = getattr(builtins, name, None)
    # Results files have only the name of the exception class. Unless it is a builtin, we cannot look up its base
    # classes.
    bases = [base.__name__ for base in builtin.__mro__] if isinstance(builtin, type) else [name, "Exception"]
    if result.phase == "teardown" or not name or set(bases).isdisjoint(gate.raised_names):
        return False
    return not gate.match or bool(gate.match.search(text))
