"""The pytest plugin behind `@pytest.mark.isolated`.

The child is a whole pytest run of the one test, with this run's arguments. It makes the reports itself, so that
fixtures, markers and `raises=` see the real objects, and this process relays them. Only when the child dies or hangs is
a report made here.
"""

from __future__ import annotations

import os
from collections.abc import Generator
from typing import Any

import pytest

from ._channel import CHILD_PLUGIN, COLLECTED_NAMES
from ._errors import IsolationError
from ._marker import DEFAULT_TIMEOUT, TIMEOUT_OPTION, USAGE, default_timeout

_ENVIRONMENT = pytest.StashKey[dict[str, str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    # A TOML number is refused for a string option, and pytest knows no other type for it before 8.4.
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
    # What earlier tests and their fixtures do to the environment is not to reach an isolated test.
    session.config.stash[_ENVIRONMENT] = dict(os.environ)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    collector.stash[COLLECTED_NAMES] = [node.name for node in report.result]
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    config = item.config
    if item.get_closest_marker("isolated") is None or config.pluginmanager.has_plugin(CHILD_PLUGIN):
        return None
    if config.getoption("setupplan", False):  # runs nothing
        return None
    from ._relay import run_isolated  # needs psutil

    run_isolated(item, nextitem, config.stash[_ENVIRONMENT])
    return True
