"""Collects warnings for the results file, each with the line of the project that caused it.

A warning's own file and line often point inside torch. The project's line can be found only on the call stack at the
moment of the warning. So we replace `warnings.showwarning` during collection and during each test.
"""

from __future__ import annotations

import contextlib
import sys
import traceback
import warnings
from collections.abc import Generator, Iterator
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import pytest

from .._core.causes import first_line, literals_of
from .._core.results import WarningRecord
from ._reports import shortened

_RECORD_LIMIT = 5000
_WORKER_OUTPUT = "torch_warnings"
_PACKAGE = Path(__file__).parent.parent


class WarningCollector:
    """Collects the warnings of one process. Under xdist, the workers send theirs to the controller at the end."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._records: dict[object, WarningRecord] = {}
        self._traced: dict[int, object] = {}
        """The warnings of the current test that `_tracing` has already counted, keyed by their `id`."""
        self._project_files: dict[str, str | None] = {}

    @property
    def records(self) -> list[WarningRecord]:
        return sorted(self._records.values(), key=astuple)

    # trylast makes these two wrappers run inside pytest's own catch_warnings block, which would otherwise replace our
    # `showwarning`.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        with self._tracing():
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        with self._tracing():
            return (yield)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, nodeid: str) -> None:
        """Count a warning that did not pass through `_tracing`, such as one relayed from an isolated test's
        subprocess.
        """
        if id(warning_message.message) in self._traced or self._config.pluginmanager.has_plugin("dsession"):
            return
        place = self._place([(warning_message.filename, warning_message.lineno)]) or nodeid.partition("::")[0]
        self._add(WarningRecord(warning_message.category.__name__, str(warning_message.message), place, 1))

    def pytest_sessionfinish(self) -> None:
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput[_WORKER_OUTPUT] = [astuple(record) for record in self.records]

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        for fields in getattr(node, "workeroutput", {}).get(_WORKER_OUTPUT, []):
            self._add(WarningRecord(*fields))

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        show = warnings.showwarning

        def trace(message: Any, category: type[Warning], filename: str, lineno: int, *rest: Any, **more: Any) -> None:
            stack = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe())]
            self._traced[id(message)] = message
            self._add(WarningRecord(category.__name__, str(message), self._place([(filename, lineno), *stack]), 1))
            show(message, category, filename, lineno, *rest, **more)

        self._traced.clear()
        warnings.showwarning = trace
        try:
            yield
        finally:
            if warnings.showwarning is trace:
                warnings.showwarning = show

    def _place(self, lines: list[tuple[str, int]]) -> str:
        """Return ``file:line`` for the first of ``lines`` that is in the project, or an empty string if none is."""
        for filename, line in lines:
            if filename not in self._project_files:
                self._project_files[filename] = self._name_in_project(Path(filename))
            if name := self._project_files[filename]:
                return f"{name}:{line}"
        return ""

    def _name_in_project(self, path: Path) -> str | None:
        root = self._config.rootpath
        # A virtual environment may be inside the project's folder, but its files are not the project's.
        environments = [Path(prefix) for prefix in (sys.prefix, sys.base_prefix) if not root.is_relative_to(prefix)]
        if not path.is_relative_to(root) or any(map(path.is_relative_to, [_PACKAGE, *environments])):
            return None
        inside = path.relative_to(root)
        return None if "site-packages" in inside.parts else inside.as_posix()

    def _add(self, record: WarningRecord) -> None:
        # Escape lone surrogates, which xdist cannot send between processes.
        message = shortened(record.message).encode("utf-8", "backslashreplace").decode()
        key = (record.category, literals_of(first_line(message)), record.place)
        if known := self._records.get(key):
            self._records[key] = replace(known, count=known.count + record.count)
        elif len(self._records) < _RECORD_LIMIT:
            self._records[key] = replace(record, message=message)
