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
    """Return the simulated accelerator's package, `tests.stand_in_device`. Skip the test on any other device."""
    if torch_device.type != STAND_IN:
        pytest.skip(f"needs --torch-device={STAND_IN}")
    return importlib.import_module("tests.stand_in_device")


@pytest.fixture(scope="module")
def few_objects():
    """Hide all existing objects from the garbage collector, to speed up tests that scan or collect all objects."""
    gc.collect()  # collect first: frozen garbage is never freed, and it may hold saved-tensor hooks
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _same_plugins_in_nested_runs(request, monkeypatch):
    """Keep the plugins that pyproject.toml disables switched off in any pytest run that a test starts."""
    if "pytester" in request.fixturenames:
        request.getfixturevalue("pytester")  # set up pytester first, because it clears PYTEST_ADDOPTS
    switched_off = [option for option in request.config.getini("addopts") if option.startswith("-pno:")]
    monkeypatch.setenv("PYTEST_ADDOPTS", " ".join(switched_off))
