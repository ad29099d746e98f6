import contextlib
import gc

import pytest

from checkpoint_scope._history import history_of
from tests.checkpoint_scope.oracle import hooks_are_on


@pytest.fixture(autouse=True)
def no_earlier_results():
    """pytest keeps the traceback of an expected failure, and with it a scope's results and hooks."""
    if hooks_are_on():
        gc.collect()


@pytest.fixture(autouse=True)
def no_earlier_runs():
    """The cases of a test share their `with` lines, and must not share what those have learned."""
    history_of.cache_clear()


@pytest.fixture
def on_each_device(torch_device):
    """Makes `torch_device` the default, for programs that name no device."""
    with contextlib.nullcontext() if torch_device.type == "cpu" else torch_device:
        yield
