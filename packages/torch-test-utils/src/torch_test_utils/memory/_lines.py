"""Puts a marker into the profile whenever the user's code reaches another line.

A marker is a dummy op whose name stands for a line of source. Each allocation is blamed on the marker before it.

The lines come from a trace function (`sys.settrace`). The profiler's own `with_stack` would not do: it records only
calls, so it has no line for `a + b` or `x @ w`. A dispatch mode would see those, but it changes what torch allocates.
A trace function that is already installed, such as a coverage tool's, keeps receiving its events.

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

# Each marker costs the profiler about a kilobyte, so a long loop of plain Python must not go on making them.
MAX_VISITS_PER_LINE = 20_000

_PREFIX = "torch_test_utils line "


@dataclass(slots=True, eq=False)
class _Site:
    """A line of the user's code, together with the lines that called it."""

    stack: tuple[Location, ...]
    marker: Any


class LineTracer:
    """Follows the user's lines on this thread between `start` and `stop`."""

    def __init__(self, is_user: Callable[[str], bool]) -> None:
        self.stacks: dict[str, tuple[Location, ...]] = {}  # by marker name
        # Set if a debugger has replaced our trace function. Then the last marker is out of date.
        self.displaced = False
        self.active = False
        self.importing = 0  # how many imports are in progress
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
        file, line = code.co_filename, frame.f_lineno or code.co_firstlineno  # generated code may have no line
        key = (caller, file, line, code.co_name)
        site = self._sites.get(key)
        if site is self.current:  # a loop on one line, which needs no marker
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
            if sys.gettrace() is self._previous:  # coverage.py's tracer installs itself whenever it is called
                sys.settrace(self._on_call)
        if self.importing:
            return inner
        code = frame.f_code
        if code.co_name == "_find_and_load":
            return _ImportFrame(self, inner)
        return _UserFrame(self, inner) if self._is_user(code.co_filename) else inner


def _drop_copied_locals(frame: FrameType) -> None:
    """Clear the copy of a frame's variables that Python 3.10 makes at every traced line.

    The last copy would otherwise keep the function's tensors alive.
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
    """The trace function of an import. While it runs no line is followed, so the importing line gets the blame.

    torch imports parts of itself on first use, and following those would mean millions of lines.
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
