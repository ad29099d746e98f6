"""The `torch_memory` marker, the `torch_memory_baseline` fixture and their settings."""

from __future__ import annotations

import unittest
from collections.abc import Generator
from contextlib import AbstractContextManager
from dataclasses import dataclass

import pytest

from ._baseline_run import FILE_SETTING, PRUNE_FLAG, TOLERANCE_SETTING, BaselineRun
from ._baselines import FALLBACK_SETTING, UPDATE_FLAG, MemoryBaseline, Tolerance
from ._budget import budget_problems, parse_limits
from ._errors import MeasurementError, MemoryCheckError, require_torch, unknown_name
from ._measure import MemoryMeasurement, measure_memory
from ._user_code import user_code_filter

_ARGUMENTS = ("peak", "retained", "baseline", "tolerance", "device", "user_code", "warmup")
_DEFAULT_FILE = "torch-memory-baselines.json"
_DEFAULT_TOLERANCE = "2%"


@dataclass
class _Check:
    block: AbstractContextManager[MemoryMeasurement]
    limits: dict[str, int]
    warmup: int


class _CutShort(Exception):
    """Raised internally when a test failed or skipped partway, so that its measurement is neither checked nor
    recorded.
    """


_RUN = pytest.StashKey[BaselineRun]()
_CHECK = pytest.StashKey[_Check]()
_TEST_RETURNED = pytest.StashKey[bool]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("torch-test-utils")
    group.addoption(
        UPDATE_FLAG, action="store_true", help="record the memory baselines of the tests that run, for this torch minor"
    )
    group.addoption(PRUNE_FLAG, action="store_true", help="remove the memory baselines that no test uses any more")
    parser.addini(
        FALLBACK_SETTING,
        "where a test has no memory baseline for this torch minor, use that of another minor (default: false)",
        type="bool",
        default=False,
    )
    parser.addini(
        FILE_SETTING,
        f"file of memory baselines, relative to the rootdir (default: {_DEFAULT_FILE})",
        default=_DEFAULT_FILE,
    )
    parser.addini(
        TOLERANCE_SETTING,
        "how far memory may be from its baseline: a percentage or a size (default: 2 percent)",
        default=_DEFAULT_TOLERANCE,
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "torch_memory(*, peak=None, retained=None, baseline=False, tolerance=None, device=None, user_code=None, "
        "warmup=0): fail if the test's tensors exceed a limit such as '64MiB', or their stored baseline",
    )
    config.stash[_RUN] = BaselineRun(config)
    config.pluginmanager.register(config.stash[_RUN], "torch-test-utils-baselines")


@pytest.fixture
def torch_memory_baseline(request: pytest.FixtureRequest) -> MemoryBaseline:
    """`with torch_memory_baseline():` compares a block's memory use with the baseline stored for this test."""
    return request.config.stash[_RUN].baseline_of(request.node)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if mark := item.get_closest_marker("torch_memory"):
        try:
            require_torch()
            item.stash[_CHECK] = _parse(mark, item)
        except (MeasurementError, TypeError, ValueError) as error:
            raise pytest.fail.Exception(f"torch_memory: {error}", pytrace=False) from None


# trylast makes this the innermost wrapper around the test. The work of other plugins is then not measured, and they see
# a failed memory check as an ordinary failure of the test.
@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    check = item.stash.get(_CHECK, None)
    if check is None:
        return (yield)
    del item.stash[_CHECK]  # Otherwise the item would keep the measurement alive until the session ends.
    for _ in range(check.warmup):
        item.runtest()
    try:
        with check.block as measurement:
            yield
            # A unittest.TestCase does not raise here when it fails or skips. pytest stores the exception in _excinfo.
            if getattr(item, "_excinfo", None):
                raise _CutShort
            item.stash[_TEST_RETURNED] = True
    except _CutShort:
        return None
    if problems := budget_problems(measurement, check.limits):
        raise MemoryCheckError("\n".join(problems))


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    is_verdict = call.when == "call" and item.stash.get(_TEST_RETURNED, False)
    if is_verdict and call.excinfo and call.excinfo.errisinstance((MemoryCheckError, MeasurementError)):
        # Show only the message, since the traceback would contain nothing but plugin frames.
        report.longrepr = call.excinfo.getrepr(style="value", chain=False)
    return report


def _parse(mark: pytest.Mark, item: pytest.Item) -> _Check:
    if mark.args:
        raise ValueError(f"arguments need names, as in peak={mark.args[0]!r}.")
    for name in mark.kwargs:
        if name not in _ARGUMENTS:
            raise ValueError(unknown_name("argument", name, _ARGUMENTS))
    peak, retained, baseline, tolerance, device, user_code, warmup = (mark.kwargs.get(name) for name in _ARGUMENTS)
    limits = parse_limits(peak, retained)
    user_code_filter(user_code)
    warmup = 0 if warmup is None else warmup
    if type(warmup) is not int or warmup < 0:
        raise ValueError(f"warmup={warmup!r} must be the number of unmeasured runs, 0 or more.")
    if warmup and isinstance(getattr(item, "instance", None), unittest.TestCase):
        raise ValueError("warmup cannot repeat a unittest.TestCase. Run the code once, then again in memory_budget().")
    if baseline:
        if tolerance is not None:
            Tolerance(tolerance)
        compare = item.config.stash[_RUN].baseline_of(item)
        return _Check(compare(tolerance=tolerance, device=device, user_code=user_code), limits, warmup)
    if tolerance is not None:
        raise ValueError("tolerance applies only to a baseline. Add baseline=True, or raise the limit.")
    if not limits:
        raise ValueError("there is nothing to check. Give peak='64MiB', retained=0 or baseline=True.")
    return _Check(measure_memory(device=device, user_code=user_code), limits, warmup)
