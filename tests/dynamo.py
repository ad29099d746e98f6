"""torch.compile comes to a new Python later than the rest of torch does."""

import importlib

import pytest


def require_dynamo():
    """Skip the test where the compiler refuses this Python. The registry's "dynamo-lags-python" says where that is."""
    if not importlib.import_module("torch._dynamo").is_dynamo_supported():
        pytest.skip("torch.compile does not support this Python")
