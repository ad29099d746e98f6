"""The pytest plugin of ``torch-compat run``. It selects a shard or a list of tests, and logs the run's progress."""

from __future__ import annotations

import json
import os
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import pytest

from .progress import EVENTS_FILE, JOB_VARIABLE, Selection

_WORKER_KEY = "torch_compat_job"
_SELECTION = pytest.StashKey[Selection]()
# Taken out of the environment: the pytest that runs an isolated test loads this plugin too, and must not select again.
_JOB_FOLDER = os.environ.pop(JOB_VARIABLE, None)


def pytest_configure(config: pytest.Config) -> None:
    worker = getattr(config, "workerinput", None)
    folder = _JOB_FOLDER if worker is None else worker.get(_WORKER_KEY)
    if folder is not None:
        config.stash[_SELECTION] = Selection.load(Path(folder))
        if worker is None:
            config.pluginmanager.register(_Logger(Path(folder)), "torch-compat-progress")


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.workerinput[_WORKER_KEY] = _JOB_FOLDER


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """Save the time of importing modules that hold none of the listed tests."""
    files = config.stash.get(_SELECTION, Selection()).files
    if files is not None and collection_path.suffix == ".py" and collection_path.is_relative_to(config.rootpath):
        return collection_path.relative_to(config.rootpath).as_posix() not in files or None
    return None


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> Generator[None, None, None]:
    yield  # so that the shards divide what -k and -m have left
    selection = config.stash.get(_SELECTION, Selection())
    for item in items:
        if selection.isolates(item.nodeid):
            item.add_marker("isolated")
    chosen = selection.choose([item.nodeid for item in items])
    if left_out := [item for item in items if item.nodeid not in chosen]:
        items[:] = [item for item in items if item.nodeid in chosen]
        config.hook.pytest_deselected(items=left_out)


def pytest_sessionfinish(session: pytest.Session) -> None:
    # A later shard is empty if there are more shards than tests. A suite with no tests at all shows in the first.
    shard = session.config.stash.get(_SELECTION, Selection()).shard
    if shard[0] > 1 and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
        session.exitstatus = pytest.ExitCode.OK


class _Logger:
    """Writes the events that `Progress` reads. Under xdist, it runs in the controller."""

    def __init__(self, folder: Path) -> None:
        self._file = (folder / EVENTS_FILE).open("a", encoding="utf-8", buffering=1)

    def _log(self, event: str, value: str | int) -> None:
        self._file.write(json.dumps([event, value]) + "\n")

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._log("total", len(session.items))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._log("total", len(ids))

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._log("start", nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._log("failed", report.nodeid)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._log("finish", nodeid)

    def pytest_unconfigure(self) -> None:
        self._file.close()
