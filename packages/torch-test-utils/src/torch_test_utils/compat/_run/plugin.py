"""The pytest plugin of ``torch-compat run``. It selects a shard or a list of tests, and logs the run's progress."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Generator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

from ..._core.results import Result, result_to_json
from ...gates._recorder import RECORDER, Recorder
from .progress import EVENTS_FILE, JOB_VARIABLE, Notes, Selection

_WORKER_KEY = "torch_compat_job"
_SELECTION = pytest.StashKey[Selection]()
# Remove the variable from the environment. The pytest subprocess that runs an isolated test also loads this plugin, and
# must not apply the selection of tests a second time.
_JOB_FOLDER = os.environ.pop(JOB_VARIABLE, None)


def pytest_addoption(parser: pytest.Parser) -> None:
    # torch-compat always sets the ini option cache_dir. Declare it here, because it would be unknown to pytest in a
    # project that disables the cacheprovider plugin.
    parser.addini("cache_dir", "the folder of pytest's cache", default=".pytest_cache")


@pytest.hookimpl(trylast=True)  # Run last, so that the `Recorder` plugin is already registered.
def pytest_configure(config: pytest.Config) -> None:
    worker = getattr(config, "workerinput", None)
    folder = _JOB_FOLDER if worker is None else worker.get(_WORKER_KEY)
    if folder is None:
        return
    selection = config.stash[_SELECTION] = Selection.load(Path(folder))
    if selection.start is not None:
        config.args[:] = [selection.start]
    config.pluginmanager.register(_NoteTaker(Path(folder), with_gates=selection.start is not None))
    if isinstance(recorder := config.pluginmanager.get_plugin(RECORDER), Recorder):
        recorder.records_sources = False
        recorder.may_be_empty = selection.shard[0] > 1
        config.pluginmanager.register(_Logger(Path(folder), recorder), "torch-compat-progress")


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.workerinput[_WORKER_KEY] = _JOB_FOLDER


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """If only certain tests are wanted, skip the modules that contain none of them.

    This saves importing those modules.
    """
    files = config.stash.get(_SELECTION, Selection()).files
    if files is not None and collection_path.suffix == ".py" and collection_path.is_relative_to(config.rootpath):
        return collection_path.relative_to(config.rootpath).as_posix() not in files or None
    return None


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> Generator[None, None, None]:
    yield  # Let -k and -m deselect tests first, so that the shards divide only the remaining tests.
    selection = config.stash.get(_SELECTION, Selection())
    for item in items:
        if selection.isolates(item.nodeid):
            item.add_marker("isolated")
    chosen = selection.choose([item.nodeid for item in items])
    if left_out := [item for item in items if item.nodeid not in chosen]:
        items[:] = [item for item in items if item.nodeid in chosen]
        config.hook.pytest_deselected(items=left_out)


def pytest_sessionfinish(session: pytest.Session) -> None:
    # With more shards than tests, the later shards are empty, and that is not an error. An empty first shard still
    # fails, so that we notice a suite with no tests at all.
    shard = session.config.stash.get(_SELECTION, Selection()).shard
    if shard[0] > 1 and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
        session.exitstatus = pytest.ExitCode.OK


class _NoteTaker:
    """A pytest plugin that saves this process's `Notes`: the modules that it imported, and the issues that markers
    name.
    """

    def __init__(self, folder: Path, with_gates: bool) -> None:
        self._folder, self._with_gates, self._notes = folder, with_gates, Notes()

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        for mark in item.iter_markers() if self._with_gates else ():
            issue = mark.args[0] if mark.name == "upstream" and mark.args else mark.kwargs.get("issue")
            if mark.name in ("torch_xfail", "torch_skip", "upstream") and isinstance(issue, str):
                entry, case = (json.dumps(str(key), ensure_ascii=False) for key in (issue, mark.kwargs.get("case")))
                table = f"[{entry}]" if mark.kwargs.get("case") is None else f"[{entry}.cases.{case}]"
                self._notes.gates.setdefault(item.nodeid, (issue, table if mark.name == "upstream" else None))

    def pytest_collection_finish(self) -> None:
        self._save()  # Save now too, in case a test kills the process.

    def pytest_sessionfinish(self) -> None:
        self._save()

    def _save(self) -> None:
        installed = tuple(os.path.join(prefix, "") for prefix in (sys.prefix, os.path.dirname(os.__file__)))
        for name, module in list(sys.modules.items()):
            # Bypass the module's own attribute lookup, because a lazily loaded module would import itself on any
            # access.
            members = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
            file = members.get("__file__")
            if isinstance(file, str) and os.path.isabs(file) and not file.startswith(installed):
                self._notes.modules[name] = file
        self._notes.save(self._folder)


class _Logger:
    """A pytest plugin that logs each test's start and end for `Progress` to read.

    With xdist, it runs in the controller.
    """

    def __init__(self, folder: Path, recorder: Recorder) -> None:
        self._recorder = recorder
        self._file = (folder / EVENTS_FILE).open("a", encoding="utf-8", buffering=1)

    def _log(self, event: str, *values: str | int) -> None:
        self._file.write(json.dumps([event, *values]) + "\n")

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.File):
            self._log("collect", collector.nodeid)

    # trylast makes this run after `Recorder` has seen the collected tests. If pytest dies later, the results file
    # written here lists those tests as "not run".
    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._recorder.write_unfinished()
        self._log("total", len(session.items))

    @pytest.hookimpl(optionalhook=True, trylast=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._recorder.write_unfinished()
        self._log("total", len(ids))

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._log("start", nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._log("failed", report.nodeid)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._log("finish", nodeid, result_to_json(self._recorder.tests.get(nodeid, Result())))

    def pytest_unconfigure(self) -> None:
        self._file.close()
