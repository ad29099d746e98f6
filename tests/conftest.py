import gc
import importlib

import pytest

STAND_IN = "standin"


def pytest_configure(config):
    config.addinivalue_line("markers", "on_device: uses the fixture torch_device. Added automatically")
    if config.getoption("torch_device") == STAND_IN:
        importlib.import_module("tests.stand_in_device")


def pytest_itemcollected(item):
    if "torch_device" in getattr(item, "fixturenames", ()):
        item.add_marker("on_device")


@pytest.fixture
def stand_in(torch_device):
    """The package `tests.stand_in_device`, for a test that needs its switches or counters."""
    if torch_device.type != STAND_IN:
        pytest.skip(f"needs --torch-device={STAND_IN}")
    return importlib.import_module("tests.stand_in_device")


@pytest.fixture(scope="module")
def few_objects():
    """Hide the objects that exist so far from the collector, for a module whose tests search or collect all objects."""
    gc.collect()  # garbage that is frozen could not be freed, and may hold saved-tensor hooks
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _same_plugins_in_nested_runs(request, monkeypatch):
    """The plugins that pyproject.toml switches off stay off in a pytest that a test starts."""
    if "pytester" in request.fixturenames:
        request.getfixturevalue("pytester")  # first, as it clears the variable
    switched_off = [option for option in request.config.getini("addopts") if option.startswith("-pno:")]
    monkeypatch.setenv("PYTEST_ADDOPTS", " ".join(switched_off))
