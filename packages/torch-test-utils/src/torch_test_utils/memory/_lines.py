"""Records which line of the user's code is running, so that each allocation can be attributed to a line.

Whenever the user's code reaches a new line, a trace function (`sys.settrace`) inserts a *marker* into the profile. A
marker is a dummy op whose name identifies that line. Each allocation is attributed to the last marker before it.

The profiler's own `with_stack` option is not enough, because it records only calls, and so has no line for `a + b` or
`x @ w`. A dispatch mode would see those operators, but it changes what torch allocates. If another trace function is
already installed, such as a coverage tool's, it keeps receiving its events.

This module imports torch, so other modules import it inside the functions that need it.
"""

from __future__ import annotations

import inspect
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from .._torch_compat import hidden_from_compiler, marker
from ._events import Location
from ._user_code import is_test_runner

# Each line that runs adds a profiler event of about a kilobyte. To keep a long Python loop from using up memory, we
# stop recording a line after this many visits.
MAX_VISITS_PER_LINE = 20_000

_PREFIX = "torch_test_utils line "


@dataclass(slots=True, eq=False)
class _Site:
    """A line of the user's code, together with the lines that called it."""

    stack: tuple[Location, ...]
    marker: Any


class LineTracer:
    """Between `start` and `stop`, adds a profiler event for each line of the user's code that runs on this thread."""

    def __init__(self, is_user: Callable[[str], bool]) -> None:
        self.stacks: dict[str, tuple[Location, ...]] = {}  # The call stack that each marker's name stands for.
        # True if a debugger replaced our trace function. Lines that ran after that were not recorded.
        self.displaced = False
        self.active = False
        self.importing = 0  # The number of imports in progress.
        self._is_user = is_user
        self._sites: dict[tuple[_Site, str, int, str], _Site] = {}
        self._visits: Counter[tuple[str, int]] = Counter()
        self._previous: Any = None
        self.current = self._unknown = self._new_site(())

    def start(self) -> None:
        self._previous = sys.gettrace()
        frames = []
        frame: FrameType | None = sys._getframe()
        while frame is not None and not is_test_runner(frame.f_code.co_filename):
            frames.append(frame)
            frame = frame.f_back
        for frame in reversed(frames):
            if self._is_user(frame.f_code.co_filename):
                frame.f_trace = _UserFrame(self, frame.f_trace)
                self.reach_line(self.current, frame)
        self.active = True
        sys.settrace(self._on_call)

    def stop(self) -> None:
        self.active = False
        self.displaced = sys.gettrace() != self._on_call
        if not self.displaced or sys.gettrace() is None:
            sys.settrace(self._previous)
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if isinstance(frame.f_trace, _UserFrame):
                frame.f_trace = frame.f_trace.inner
                _drop_copied_locals(frame)
            frame = frame.f_back

    def reach_line(self, caller: _Site, frame: FrameType) -> None:
        code = frame.f_code
        file, line = code.co_filename, frame.f_lineno or code.co_firstlineno  # Generated code may have no line number.
        key = (caller, file, line, code.co_name)
        site = self._sites.get(key)
        if site is self.current:  # We are still on the same line, as in a one-line loop, so there is nothing to record.
            return
        if self._visit_is_one_too_many(file, line):
            self._move_to(self._unknown)
            return
        if site is None:
            site = self._sites[key] = self._new_site((*caller.stack, Location(*key[1:])))
        self._move_to(site)

    def return_to(self, caller: _Site) -> None:
        too_many = caller.stack and self._visit_is_one_too_many(*caller.stack[-1][:2])
        self._move_to(self._unknown if too_many else caller)

    def _visit_is_one_too_many(self, file: str, line: int) -> bool:
        self._visits[file, line] += 1
        return self._visits[file, line] > MAX_VISITS_PER_LINE

    def _move_to(self, site: _Site) -> None:
        if site is not self.current:
            self.current = site
            with site.marker:
                pass

    def _new_site(self, stack: tuple[Location, ...]) -> _Site:
        name = f"{_PREFIX}{len(self.stacks)}"
        self.stacks[name] = stack
        return _Site(stack, marker(name))

    @hidden_from_compiler
    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        inner = None
        if self._previous is not None:
            inner = self._previous(frame, event, arg)
            # coverage.py's tracer reinstalls itself whenever it is called, so put ours back.
            if sys.gettrace() is self._previous:
                sys.settrace(self._on_call)
        if self.importing:
            return inner
        code = frame.f_code
        if code.co_name == "_find_and_load":
            return _ImportFrame(self, inner)
        return _UserFrame(self, inner) if self._is_user(code.co_filename) else inner


def _drop_copied_locals(frame: FrameType) -> None:
    """Clear ``frame.f_locals``, the copy of the local variables that Python 3.10 updates at every traced line.

    Otherwise the last copy would keep the function's tensors alive after we stop tracing.
    """
    code = frame.f_code
    if sys.version_info < (3, 11) and code.co_flags & inspect.CO_OPTIMIZED:
        copied = frame.f_locals
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            copied.pop(name, None)


class _UserFrame:
    """The trace function for one call of a user's function. `inner` is the trace function that it replaced."""

    __slots__ = ("caller", "inner", "tracer")

    def __init__(self, tracer: LineTracer, inner: Any) -> None:
        self.tracer = tracer
        self.caller = tracer.current
        self.inner = inner

    @hidden_from_compiler
    def __call__(self, frame: FrameType, event: str, arg: Any) -> Any:
        if self.inner is not None:
            self.inner = self.inner(frame, event, arg) or self.inner
        if self.tracer.active:
            if event == "line":
                self.tracer.reach_line(self.caller, frame)
            elif event == "return":
                self.tracer.return_to(self.caller)
        return self


class _ImportFrame:
    """The trace function for an import. It suspends line tracing, so allocations are attributed to the importing line.

    torch imports parts of itself on first use, and tracing those imports would mean recording millions of lines.
    """

    def __init__(self, tracer: LineTracer, inner: Any) -> None:
        self.tracer = tracer
        self.inner = inner
        tracer.importing += 1

    @hidden_from_compiler
    def __call__(self, frame: FrameType, event: str, arg: Any) -> Any:
        if self.inner is not None:
            self.inner = self.inner(frame, event, arg) or self.inner
        if event == "return":
            self.tracer.importing -= 1
        return self
