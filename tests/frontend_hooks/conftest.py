import gc

import pytest

from tests.frontend_hooks.samples import new_class


@pytest.fixture
def cls():
    return new_class()


@pytest.fixture
def no_gc():
    """Switch the cycle collector off, so that only reference counting frees anything."""
    gc.disable()
    yield
    gc.enable()
