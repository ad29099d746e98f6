"""Works out whether an isolated test's subprocess crashed, hung or never ran the test, and builds the error for it."""

from __future__ import annotations

import re

from ..processes._crashes import name_crash
from ._channel import Channel, read_text
from ._errors import Crashed, Hung, IsolationError
from ._launch import ChildRun

_PLACES = {
    "start": "while it was starting",
    "setup": "while the test's fixtures were set up",
    "call": "during the test",
    "teardown": "while the test's fixtures were torn down",
    "exit": "at its exit, after the test",
}
_HOW_TO_RAISE = {
    "isolated": "If it is only slow, raise the limit with @pytest.mark.isolated(timeout=SECONDS).",
    "pytest-timeout": "Timeout from pytest-timeout. If it is only slow, raise it with @pytest.mark.timeout(SECONDS).",
}
_HARNESS_FRAME = re.compile(r'\s+File ".*[\\/](_pytest|pluggy|torch_test_utils[\\/](isolation|gates))[\\/].*", line')
_PREAMBLE = re.compile(r"Fatal Python error: |Timeout \(|Extension modules: ")


def diagnose(run: ChildRun, channel: Channel) -> Exception | None:
    """Return the exception to report for the subprocess ``run``, or None if it ended normally."""
    place = _PLACES[run.phase]
    if run.exceeded is not None and run.phase == "start":
        return _not_run(f"It did not reach the test within {run.exceeded.seconds:g} s.", channel)
    if run.exceeded is not None:
        return Hung(
            f"the interpreter ran past the timeout of {run.exceeded.seconds:g} s {place}, and was ended.\n"
            f"{_HOW_TO_RAISE[run.exceeded.source]}\n\n{_stack(read_text(channel.hang_stack))}"
        )
    dump = read_text(channel.crash_stack)
    stack = _stack(dump)
    if crash := name_crash(run.returncode, dump):
        # The crash came before the test started, so it must not count as the crash that `raises=Crashed` expects.
        if run.phase == "start":
            return _not_run(f"It was killed by {crash} {place}.\n\n{stack}\n\n", channel)
        hint = "\nThe system sends that when memory runs out." if crash.name == "SIGKILL" else ""
        return Crashed(f"the interpreter was killed by {crash} {place}.{hint}\n\n{stack}")
    if errors := "\n".join(event.data for event in run.events if event.kind == "error") + read_text(channel.error):
        return IsolationError(f"pytest failed in the isolated interpreter:\n\n{errors}")
    if run.phase == "start":
        return _not_run("It must be possible to collect the test from its file alone, with the same name.", channel)
    if any(event.kind == "stop" for event in run.events):
        return None
    if run.returncode != 0 or run.phase != "exit":
        return Crashed(f"the interpreter ended abruptly with exit status {run.returncode} {place}.")
    return None


def _not_run(reason: str, channel: Channel) -> IsolationError:
    output = "".join(read_text(path) for path in (channel.terminal, *channel.streams))
    return IsolationError(f"The isolated interpreter did not run the test. {reason} Its output:\n\n{output}")


def _stack(dump: str) -> str:
    """Return the faulthandler ``dump`` without the stack frames of pytest and its plugins."""
    lines = [line for line in dump.splitlines() if not _HARNESS_FRAME.match(line) and not _PREAMBLE.match(line)]
    return "\n".join(lines).strip() or "No Python stack was recorded."
