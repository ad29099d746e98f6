"""The pytest plugin that logs a trial as it goes, so that the log says how far a crashed run had come."""

from __future__ import annotations

import json
import os

import pytest

from ...gates._reports import message_of
from .trial import LOG_VARIABLE


def _log(event: str, test: str, **details: object) -> None:
    with open(os.environ[LOG_VARIABLE], "a", encoding="utf-8") as log:
        log.write(json.dumps({"event": event, "test": test, **details}) + "\n")


def pytest_itemcollected(item: pytest.Item) -> None:
    for mark in item.iter_markers():
        issue = mark.args[0] if mark.name == "upstream" and mark.args else mark.kwargs.get("issue")
        if mark.name in ("torch_xfail", "torch_skip", "upstream") and isinstance(issue, str):
            _log("gate", item.nodeid, issue=issue, table=_table(issue, mark) if mark.name == "upstream" else None)


def _table(issue: str, mark: pytest.Mark) -> str:
    entry, case = (json.dumps(str(key), ensure_ascii=False) for key in (issue, mark.kwargs.get("case")))
    return f"[{entry}]" if mark.kwargs.get("case") is None else f"[{entry}.cases.{case}]"


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if not report.passed:
        _log("uncollected", report.nodeid, failed=report.failed, message=message_of(report))


def pytest_runtest_logstart(nodeid: str) -> None:
    _log("start", nodeid)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    error = getattr(report, "torch_error", None)
    _log("report", report.nodeid, when=report.when, outcome=report.outcome, message=message_of(report), error=error)


def pytest_internalerror() -> None:
    _log("abandoned", "")


def pytest_keyboard_interrupt() -> None:
    _log("abandoned", "")
