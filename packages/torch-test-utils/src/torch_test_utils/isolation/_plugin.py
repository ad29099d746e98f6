"""The pytest plugin behind `@pytest.mark.isolated`.

For each isolated test this process, the *parent*, starts a *child*: a whole pytest run with the same arguments that
runs only that test. The child makes the test's reports, so fixtures, markers and `raises=` see the real objects. The
parent passes those reports on, and makes one itself only if the child crashes or hangs.
"""

from __future__ import annotations

import os
from collections.abc import Generator
from typing import Any

import pytest

from ._channel import CHILD_PLUGIN, COLLECTED_NAMES
from ._errors import IsolationError
from ._marker import DEFAULT_TIMEOUT, TIMEOUT_OPTION, USAGE, default_timeout


def pytest_addoption(parser: pytest.Parser) -> None:
    # Recent pytest refuses a TOML number for an option of type "string", and before 8.4 it has no type "float".
    number: Any = "float" if pytest.version_tuple >= (8, 4) else "string"
    parser.addini(
        TIMEOUT_OPTION,
        f"seconds after which an isolated test counts as hung; 0 for no limit (default: {DEFAULT_TIMEOUT})",
        type=number,
        default=DEFAULT_TIMEOUT,
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{USAGE}: run the test in a fresh interpreter; a crash or hang is a failure")


def pytest_sessionstart(session: pytest.Session) -> None:
    try:
        default_timeout(session.config)
    except IsolationError as error:
        raise pytest.UsageError(str(error)) from None
    if not session.config.pluginmanager.has_plugin(CHILD_PLUGIN):
        # Among hooks marked tryfirst, the last to be registered runs first. So this comes before pytest-forked's.
        session.config.pluginmanager.register(_Parent(), "torch-test-utils-isolation")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    collector.stash[COLLECTED_NAMES] = [node.name for node in report.result]
    return report


class _Parent:
    def __init__(self) -> None:
        # Children start from this copy, so that what earlier tests do to the environment does not reach them.
        self._environment = dict(os.environ)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        if not _is_isolated(item):
            return None
        from ._relay import run_isolated  # imports psutil, which a run without isolated tests does not need

        run_isolated(item, nextitem, self._environment)
        return True

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> bool | None:
        """Keeps pytest-timeout from timing the parent. The child takes that limit over."""
        return True if _is_isolated(item) else None


def _is_isolated(item: pytest.Item) -> bool:
    # --setup-plan runs neither fixtures nor tests, so it needs no child.
    return item.get_closest_marker("isolated") is not None and not item.config.getoption("setupplan", False)
