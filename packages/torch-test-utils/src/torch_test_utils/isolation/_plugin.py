"""The pytest plugin that implements `@pytest.mark.isolated`.

For each isolated test, this process (the *parent*) starts a *child*: a new pytest process with the same arguments,
which runs only that test. The child creates the test's reports, so fixtures, markers and `raises=` work with real
objects and not pickled copies. The parent forwards those reports, and creates one itself only if the child crashes or
hangs.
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
    # Recent pytest rejects a TOML number for an ini option of type "string", but the type "float" exists only from 8.4.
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
        # Register late, because among tryfirst hooks the last one registered runs first. Our pytest_runtest_protocol
        # must run before that of pytest-forked.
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
        # Each subprocess gets this copy of the environment, so that changes made by earlier tests do not affect it.
        self._environment = dict(os.environ)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        if not _is_isolated(item):
            return None
        # Imported late because it loads psutil, which is needed only if there are isolated tests.
        from ._relay import run_isolated

        run_isolated(item, nextitem, self._environment)
        return True

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> bool | None:
        """Stop pytest-timeout from timing an isolated test in this process. The test's subprocess tracks that limit."""
        return True if _is_isolated(item) else None


def _is_isolated(item: pytest.Item) -> bool:
    # --setup-plan runs neither fixtures nor tests, so no subprocess is needed.
    return item.get_closest_marker("isolated") is not None and not item.config.getoption("setupplan", False)
