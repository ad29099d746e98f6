"""Finds out which of a project's tests a run leaves out, for the results file."""

from __future__ import annotations

import os
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from .._common.secrets import without_secrets
from .._common.selector import ROOT, function_of
from .._core.results import Selected

_WORKER_OUTPUT = "torch_left_out"


class SelectionWatcher:
    """A pytest plugin that records which tests were ignored or deselected.

    Every pytest process has one instance. With xdist, the workers collect the tests and send their findings to the
    controller.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._collected: set[pytest.Item] = set()
        self._left_out: set[str] = set()
        self._has_worker_reported = False

    @property
    def selected(self) -> Selected:
        config = self._config
        values = {"-k": config.getoption("keyword", ""), "-m": config.getoption("markexpr", "")}
        filters = [f"{option} {value}" for option, value in values.items() if value]
        paths = [self._id_of(argument) for argument in config.args]
        # With --lf, pytest drops tests before any hook sees them. We cannot tell which, so mark the whole suite as
        # incomplete.
        if config.getoption("lf", False):
            return Selected(paths, [*filters, "--lf"], [ROOT])
        # An xdist worker reports its deselected tests only when it finishes. If no worker got that far, we do not know
        # them, and mark the whole suite as incomplete.
        is_unknown = config.pluginmanager.has_plugin("dsession") and not self._has_worker_reported
        return Selected(paths, list(map(without_secrets, filters)), [ROOT] if is_unknown else sorted(self._left_out))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> Generator[None, bool | None, bool | None]:
        is_ignored = yield
        may_hold_tests = collection_path.suffix in ("", ".py") and not collection_path.name.startswith((".", "__"))
        if is_ignored and may_hold_tests:
            self._left_out.add(self._id_of(str(collection_path)))
        return is_ignored

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._collected.add(item)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        # Compare the final list with the collected tests instead of using pytest_deselected, because many conftest
        # files remove tests without calling that hook.
        self._left_out.update(function_of(item.nodeid) for item in self._collected.difference(session.items))
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput[_WORKER_OUTPUT] = sorted(self._left_out)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if error is None and _WORKER_OUTPUT in node.workeroutput:
            self._has_worker_reported = True
            self._left_out.update(node.workeroutput[_WORKER_OUTPUT])

    def _id_of(self, argument: str) -> str:
        path, separator, rest = argument.partition("::")
        absolute = Path(os.path.abspath(self._config.invocation_params.dir / path))
        if self._config.rootpath.is_relative_to(absolute):
            return ROOT
        if not absolute.is_relative_to(self._config.rootpath):
            return argument
        return absolute.relative_to(self._config.rootpath).as_posix() + separator + rest
