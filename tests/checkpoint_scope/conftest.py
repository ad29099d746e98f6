import contextlib
import gc

import pytest

from checkpoint_scope._history import history_of
from tests.checkpoint_scope.oracle import hooks_are_on


@pytest.fixture(autouse=True)
def no_earlier_results():
    """Collect garbage if an earlier test left saved-tensor hooks installed.

    pytest keeps the traceback of an expected failure, which keeps a scope's tensors and hooks alive.
    """
    if hooks_are_on():
        gc.collect()


@pytest.fixture(autouse=True)
def no_earlier_runs():
    """Clear what scopes have learned in earlier tests.

    A scope's history is stored per `with` line, so the cases of a parametrized test would otherwise share it.
    """
    history_of.cache_clear()


@pytest.fixture
def on_each_device(torch_device):
    """Make `torch_device` the default device, for test programs that do not specify one."""
    with contextlib.nullcontext() if torch_device.type == "cpu" else torch_device:
        yield
